"""The parts of llama.h and ggml-backend.h that we call, as ctypes."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_float,
    c_int,
    c_int8,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

LOG_ERROR = 4
LOG_CONTINUED = 5
DEVICE_GPU = 1
DEVICE_INTEGRATED_GPU = 2
VOCAB_NONE = 0
VOCAB_BPE = 2
ATTR_UNKNOWN = 1 << 0
ATTR_CONTROL = 1 << 3
ATTR_USER_DEFINED = 1 << 4
ATTR_LSTRIP = 1 << 7
NO_TOKEN = -1
PROCESS_DECODE = 1
ROPE_NONE = -1
ROPE_NORMAL = 0
ROPE_NEOX = 2
STATE_WINDOW_ONLY = 1
ROPE_SCALINGS = {"none": 0, "linear": 1, "yarn": 2}
LOAD_MODES = {"none": 0, "mmap": 1, "mlock": 2, "mmap_mlock": 3}
SPLIT_MODES = {"none": 0, "layer": 1, "row": 2}
GGML_TYPES = {
    "f32": 0, "f16": 1, "bf16": 30, "q8_0": 8, "q5_1": 7, "q5_0": 6, "q4_1": 3, "q4_0": 2,
    "iq4_nl": 20,
}  # fmt: skip
# llama_ftype, for the quantisations that need no importance matrix
FILE_TYPES = {
    "Q4_0": 2, "Q4_1": 3, "Q8_0": 7, "Q5_0": 8, "Q5_1": 9, "Q2_K": 10, "Q3_K_S": 11, "Q3_K_M": 12,
    "Q3_K_L": 13, "Q4_K_S": 14, "Q4_K_M": 15, "Q5_K_S": 16, "Q5_K_M": 17, "Q6_K": 18, "IQ4_NL": 25,
}  # fmt: skip


class ParamsBlock(Structure):
    """A buffer large enough for any build's parameter struct.

    Every 64-bit ABI passes and returns structs of this size through memory, so the callee touches
    only as much as its own struct covers.
    """

    _fields_ = (("words", c_uint64 * 64),)


class RawBatch(Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        ("embd", c_void_p),
        ("pos", POINTER(c_int32)),
        ("n_seq_id", POINTER(c_int32)),
        ("seq_id", POINTER(c_void_p)),
        ("logits", POINTER(c_int8)),
    )


class TensorOverride(Structure):
    _fields_ = (("pattern", c_char_p), ("buft", c_void_p))


class ChatMessage(Structure):
    _fields_ = (("role", c_char_p), ("content", c_char_p))


class GgufParams(Structure):
    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


class DeviceProps(Structure):
    """`ggml_backend_dev_props`, with room for fields that a newer build may add."""

    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("memory_free", c_size_t),
        ("memory_total", c_size_t),
        ("type", c_int),
        ("device_id", c_char_p),
        ("caps", c_bool * 256),
    )


class TensorHead(Structure):
    """The first fields of `ggml_tensor`."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_float * 16),
        ("flags", c_int32),
        ("src", c_void_p * 2),
    )


LogCallback = CFUNCTYPE(None, c_int, c_char_p, c_void_p)
EvalCallback = CFUNCTYPE(c_bool, c_void_p, c_bool, c_void_p)

# name: (result, *arguments)
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "llama_backend_init": (None,),
    "llama_log_set": (None, LogCallback, c_void_p),
    "llama_print_system_info": (c_char_p,),
    "llama_max_devices": (c_size_t,),
    "llama_model_default_params": (ParamsBlock,),
    "llama_model_load_from_file": (c_void_p, c_char_p, ParamsBlock),
    "llama_model_free": (None, c_void_p),
    "llama_model_quantize_default_params": (ParamsBlock,),
    "llama_model_quantize": (c_uint32, c_char_p, c_char_p, POINTER(ParamsBlock)),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_model_n_ctx_train": (c_int32, c_void_p),
    "llama_model_n_params": (c_uint64, c_void_p),
    "llama_model_n_embd": (c_int32, c_void_p),
    "llama_model_n_layer": (c_int32, c_void_p),
    "llama_model_meta_val_str": (c_int32, c_void_p, c_char_p, c_char_p, c_size_t),
    "llama_model_chat_template": (c_char_p, c_void_p, c_char_p),
    "llama_model_has_encoder": (c_bool, c_void_p),
    "llama_model_is_recurrent": (c_bool, c_void_p),
    "llama_model_is_hybrid": (c_bool, c_void_p),
    "llama_model_is_diffusion": (c_bool, c_void_p),
    "llama_model_n_swa": (c_int32, c_void_p),
    "llama_model_rope_type": (c_int, c_void_p),
    "llama_vocab_type": (c_int, c_void_p),
    "llama_vocab_n_tokens": (c_int32, c_void_p),
    "llama_vocab_bos": (c_int32, c_void_p),
    "llama_vocab_eos": (c_int32, c_void_p),
    "llama_vocab_fim_pre": (c_int32, c_void_p),
    "llama_vocab_fim_suf": (c_int32, c_void_p),
    "llama_vocab_fim_mid": (c_int32, c_void_p),
    "llama_vocab_fim_rep": (c_int32, c_void_p),
    "llama_vocab_fim_sep": (c_int32, c_void_p),
    "llama_vocab_get_add_bos": (c_bool, c_void_p),
    "llama_vocab_get_attr": (c_int, c_void_p, c_int32),
    "llama_vocab_get_text": (c_char_p, c_void_p, c_int32),
    "llama_vocab_is_eog": (c_bool, c_void_p, c_int32),
    "llama_tokenize": (c_int32, c_void_p, c_char_p, c_int32, c_void_p, c_int32, c_bool, c_bool),
    "llama_token_to_piece": (c_int32, c_void_p, c_int32, c_char_p, c_int32, c_int32, c_bool),
    "llama_context_default_params": (ParamsBlock,),
    "llama_init_from_model": (c_void_p, c_void_p, ParamsBlock),
    "llama_free": (None, c_void_p),
    "llama_n_ctx": (c_uint32, c_void_p),
    "llama_n_ctx_seq": (c_uint32, c_void_p),
    "llama_n_batch": (c_uint32, c_void_p),
    "llama_n_seq_max": (c_uint32, c_void_p),
    "llama_set_n_threads": (None, c_void_p, c_int32, c_int32),
    "llama_n_threads": (c_int32, c_void_p),
    "llama_n_threads_batch": (c_int32, c_void_p),
    "llama_synchronize": (None, c_void_p),
    "llama_get_logits_ith": (c_void_p, c_void_p, c_int32),
    "llama_get_memory": (c_void_p, c_void_p),
    "llama_memory_seq_cp": (None, c_void_p, c_int32, c_int32, c_int32, c_int32),
    "llama_memory_seq_rm": (c_bool, c_void_p, c_int32, c_int32, c_int32),
    "llama_memory_seq_add": (None, c_void_p, c_int32, c_int32, c_int32, c_int32),
    "llama_memory_can_shift": (c_bool, c_void_p),
    "llama_memory_seq_pos_min": (c_int32, c_void_p, c_int32),
    "llama_memory_seq_pos_max": (c_int32, c_void_p, c_int32),
    "llama_state_seq_get_size": (c_size_t, c_void_p, c_int32),
    "llama_state_seq_get_data": (c_size_t, c_void_p, c_void_p, c_size_t, c_int32),
    "llama_state_seq_set_data": (c_size_t, c_void_p, c_void_p, c_size_t, c_int32),
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "ggml_backend_reg_count": (c_size_t,),
    "ggml_backend_dev_count": (c_size_t,),
    "ggml_backend_dev_get": (c_void_p, c_size_t),
    "ggml_backend_dev_get_props": (None, c_void_p, POINTER(DeviceProps)),
    "ggml_commit": (c_char_p,),
}

# Only some features need these. The name of a missing one is bound to None.
OPTIONAL: dict[str, tuple[Any, ...]] = {
    "llama_vocab_get_suppress_tokens": (POINTER(c_int32), c_void_p, POINTER(c_int32)),
    "llama_adapter_lora_init": (c_void_p, c_void_p, c_char_p),
    "llama_set_adapters_lora": (c_int32, c_void_p, POINTER(c_void_p), c_size_t, POINTER(c_float)),
    "llama_set_adapter_lora": (c_int32, c_void_p, c_void_p, c_float),
    "llama_state_seq_get_size_ext": (c_size_t, c_void_p, c_int32, c_uint32),
    "llama_state_seq_get_data_ext": (c_size_t, c_void_p, c_void_p, c_size_t, c_int32, c_uint32),
    "llama_state_seq_set_data_ext": (c_size_t, c_void_p, c_void_p, c_size_t, c_int32, c_uint32),
    "llama_chat_apply_template": (
        c_int32, c_char_p, POINTER(ChatMessage), c_size_t, c_bool, c_char_p, c_int32,
    ),
    "llama_chat_builtin_templates": (c_int32, POINTER(c_char_p), c_size_t),
    "ggml_backend_dev_buffer_type": (c_void_p, c_void_p),
    "ggml_backend_buft_name": (c_char_p, c_void_p),
    "ggml_backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_get_name": (c_char_p, c_void_p),
    "gguf_init_from_file": (c_void_p, c_char_p, GgufParams),
    "gguf_free": (None, c_void_p),
    "gguf_get_n_kv": (c_int64, c_void_p),
    "gguf_get_key": (c_char_p, c_void_p, c_int64),
    "gguf_get_kv_type": (c_int, c_void_p, c_int64),
    "gguf_get_val_str": (c_char_p, c_void_p, c_int64),
    "gguf_get_val_data": (c_void_p, c_void_p, c_int64),
    "gguf_get_arr_type": (c_int, c_void_p, c_int64),
    "gguf_get_arr_n": (c_size_t, c_void_p, c_int64),
    "gguf_get_arr_data": (c_void_p, c_void_p, c_int64),
    "gguf_get_n_tensors": (c_int64, c_void_p),
    "gguf_get_tensor_name": (c_char_p, c_void_p, c_int64),
    "gguf_get_tensor_size": (c_size_t, c_void_p, c_int64),
}  # fmt: skip

# A library must have all of one of these two groups. A missing group is bound to None.
OLD_DECODING: dict[str, tuple[Any, ...]] = {"llama_decode": (c_int32, c_void_p, RawBatch)}
NEW_DECODING: dict[str, tuple[Any, ...]] = {
    "llama_process": (c_int32, c_void_p, c_int, c_void_p),
    "llama_batch_ext_init": (c_void_p, c_void_p),
    "llama_batch_ext_free": (None, c_void_p),
    "llama_batch_ext_clear": (None, c_void_p),
    "llama_batch_ext_add_token": (c_int32, c_void_p, c_int32, c_int32),
    "llama_batch_ext_set_pos": (c_bool, c_void_p, c_int32, POINTER(c_int32)),
    "llama_batch_ext_set_output_logits": (c_bool, c_void_p, c_int32, c_bool),
}
