"""Tiny random-weight GGUFs of other kinds than Llama, all with a SentencePiece vocabulary."""

import string

import gguf
import numpy as np

from support.tiny import finish_gguf

WINDOW = 8
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: <t>{% endif %}"  # An opening that history lacks.
)
_WIDTH, _INNER, _STATE, _RANK, _CONV = 64, 128, 16, 4, 4


def _add_vocabulary(writer):
    letters = string.ascii_lowercase
    pieces = ["▁", *letters, *(f"▁{letter}" for letter in letters), "he", "▁the"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    kind = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types(
        [kind.UNKNOWN, *[kind.CONTROL] * 2, *[kind.BYTE] * 256, *[kind.NORMAL] * len(pieces)]
    )
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(True)
    writer.add_chat_template(TEMPLATE)
    return len(tokens)


def _layer_shapes(architecture, attends):
    attention = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (_WIDTH, _WIDTH))
    forward = dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), (_WIDTH, _WIDTH))
    forward["ffn_norm"] = (_WIDTH,)
    state_space = {
        "ssm_in": (2 * _INNER, _WIDTH),
        "ssm_conv1d": (_INNER, _CONV),
        "ssm_conv1d.bias": (_INNER,),
        "ssm_x": (_RANK + 2 * _STATE, _INNER),
        "ssm_dt": (_INNER, _RANK),
        "ssm_dt.bias": (_INNER,),
        "ssm_a": (_INNER, _STATE),
        "ssm_d": (_INNER,),
        "ssm_out": (_WIDTH, _INNER),
    }
    if architecture == "mamba":
        return state_space
    if architecture == "jamba":
        norms = {"ssm_dt_norm": (_RANK,), "ssm_b_norm": (_STATE,), "ssm_c_norm": (_STATE,)}
        return forward | (attention if attends else state_space | norms)
    norms = dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (_WIDTH,))
    return attention | forward | norms | dict.fromkeys(("attn_q_norm", "attn_k_norm"), (32,))


def write_model(path, architecture, layers=None, *, window=WINDOW, length=2048, period=2):
    """gemma3 has a sliding window, and mamba is recurrent. jamba attends each `period` layers."""
    writer = gguf.GGUFWriter(path, architecture)
    layers = layers or (6 if architecture == "gemma3" else 2)
    attending = [(layer + 1) % period == 0 for layer in range(layers)]
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(length)
    writer.add_embedding_length(_WIDTH)
    writer.add_block_count(layers)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_feed_forward_length(0 if architecture == "mamba" else _WIDTH)
    writer.add_head_count(0 if architecture == "mamba" else 2)
    if architecture == "gemma3":
        writer.add_sliding_window(window)
    else:
        writer.add_ssm_conv_kernel(_CONV)
        writer.add_ssm_inner_size(_INNER)
        writer.add_ssm_state_size(_STATE)
        writer.add_ssm_time_step_rank(_RANK)
    if architecture == "jamba":
        writer.add_head_count_kv([2 * attends for attends in attending])

    size = _add_vocabulary(writer)
    shapes = {"token_embd": (size, _WIDTH), "output_norm": (_WIDTH,), "output": (size, _WIDTH)}
    for layer in range(layers):
        own = _layer_shapes(architecture, attending[layer]) | {"attn_norm": (_WIDTH,)}
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
    chance = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = chance.normal(size=shape) / np.sqrt(shape[-1])
        if name.endswith("norm"):
            values += 1
        elif name.endswith("ssm_a"):
            values = -np.abs(values) / 4  # A slow decay, so that a wrong state shows for long.
        elif name == "output":
            values *= 2
            values[3:259] /= 4  # Mostly letters, which make words to follow.
        suffix = "" if name.endswith(("bias", "ssm_a", "ssm_d")) else ".weight"
        writer.add_tensor(name + suffix, values.astype("f4"))
    return finish_gguf(writer, path)
