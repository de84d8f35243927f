"""Writes a checkpoint as a GGUF, one tensor in memory at a time."""

import errno
import math
import operator
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from entropy_sampler.provision.cache import require_space
from entropy_sampler.provision.checkpoint import Checkpoint, Config
from entropy_sampler.provision.filenames import CONFIG_FILES
from entropy_sampler.terminal import progress

_Type = gguf.GGMLQuantizationType
_SOURCE_BYTES = {"BF16": 2, "F16": 2, "F32": 4}


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: tuple[int, ...]
    load: Callable[[], NDArray[np.float32]]

    def stored_type(self, wanted: _Type) -> _Type:
        if len(self.shape) == 1:
            return _Type.F32
        block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
        return wanted if self.shape[-1] % block_size == 0 else _Type.F16

    def stored_size(self, wanted: _Type) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.stored_type(wanted)))


def write_gguf(checkpoint: Checkpoint, path: Path, quant: str) -> None:
    """`quant` is F32, F16 or Q8_0."""
    wanted = gguf.GGMLQuantizationType[quant]
    tensors = list(_plan_tensors(checkpoint))
    total = sum(tensor.stored_size(wanted) for tensor in tensors)
    require_space(path.parent, total)

    writer = gguf.GGUFWriter(path, checkpoint.config.model_type)
    writer.add_name(Path(checkpoint.name).name or "model")
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_architecture(writer, checkpoint.config)
    with _tokenizer_errors(checkpoint):
        _add_tokenizer(writer, checkpoint)
    for tensor in tensors:
        size, stored_type = tensor.stored_size(wanted), tensor.stored_type(wanted)
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, stored_type)

    try:
        with progress(f"Converting {checkpoint.name} to {quant}") as show:
            writer.write_header_to_file()
            with _tokenizer_errors(checkpoint):  # gguf checks a value only as it writes it.
                writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            written = 0
            for tensor in tensors:
                writer.write_tensor_data(gguf.quantize(tensor.load(), tensor.stored_type(wanted)))
                written += tensor.stored_size(wanted)
                show(written / total)
    finally:
        writer.close()


@contextmanager
def _tokenizer_errors(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise checkpoint.damaged(f"its tokenizer files are malformed ({error})") from error


def _add_architecture(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope_base)
    if config.rope.kind == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope.factor)


def _add_tokenizer(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    size = checkpoint.config.vocab_size
    entries = {
        token: (text, gguf.TokenType.NORMAL)
        for text, token in checkpoint.tokenizer["model"]["vocab"].items()
    }
    for added in checkpoint.tokenizer.get("added_tokens", []):
        kind = gguf.TokenType.CONTROL if added.get("special") else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = (added["content"], kind)
    if not 0 <= min(entries) <= max(entries) < size:
        raise ValueError(f"token ids lie outside the model's vocabulary of {size}")
    # Embedding tables are often padded past the tokenizer's last id.
    tokens = [entries.get(i, (f"[PAD{i}]", gguf.TokenType.UNUSED)) for i in range(size)]
    if len({text.encode() for text, _ in tokens}) != size:
        raise ValueError("two tokens have the same text")  # libllama would abort.

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(checkpoint.pre_tokenizer)
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    with tempfile.TemporaryDirectory() as folder:
        # gguf reads these files itself, and cannot handle a byte-order mark.
        for name in CONFIG_FILES:
            if (source := checkpoint.folder / name).exists():
                Path(folder, name).write_text(source.read_text("utf-8-sig"), "utf-8")
        special = gguf.SpecialVocab(folder, load_merges=True, n_vocab=size)
    if checkpoint.pre_tokenizer == "llama-bpe":
        special.add_special_token.setdefault("bos", False)  # Unless told, libllama adds one here.
    special.add_to_gguf(writer, quiet=True)


def _plan_tensors(checkpoint: Checkpoint) -> Iterator[_Tensor]:
    config = checkpoint.config
    sources = _open_weights(checkpoint)

    def tensor(name: str, source_name: str, *shape: int, heads: int = 0) -> _Tensor:
        source = sources.get(f"{source_name}.weight")
        if source is None:
            raise checkpoint.damaged(f"{source_name}.weight is missing")
        if str(source.dtype) not in _SOURCE_BYTES:
            raise checkpoint.unsupported(f"its weights are {source.dtype!s:.40}")
        size = math.prod(shape) * _SOURCE_BYTES[source.dtype]
        if source.shape != shape or source.data_range.size != size:
            raise checkpoint.damaged(f"{source_name} does not have config.json's shape {shape}")
        return _Tensor(f"{name}.weight", shape, partial(_load, source, heads))

    width, inner = config.hidden_size, config.intermediate_size
    heads, kv_heads = config.num_attention_heads, config.kv_heads
    query, key = heads * config.head_size, kv_heads * config.head_size
    yield tensor("token_embd", "model.embed_tokens", config.vocab_size, width)
    for index in range(config.num_hidden_layers):
        block, layer = f"blk.{index}", f"model.layers.{index}"
        yield tensor(f"{block}.attn_norm", f"{layer}.input_layernorm", width)
        yield tensor(f"{block}.attn_q", f"{layer}.self_attn.q_proj", query, width, heads=heads)
        yield tensor(f"{block}.attn_k", f"{layer}.self_attn.k_proj", key, width, heads=kv_heads)
        yield tensor(f"{block}.attn_v", f"{layer}.self_attn.v_proj", key, width)
        yield tensor(f"{block}.attn_output", f"{layer}.self_attn.o_proj", width, query)
        yield tensor(f"{block}.ffn_norm", f"{layer}.post_attention_layernorm", width)
        yield tensor(f"{block}.ffn_gate", f"{layer}.mlp.gate_proj", inner, width)
        yield tensor(f"{block}.ffn_up", f"{layer}.mlp.up_proj", inner, width)
        yield tensor(f"{block}.ffn_down", f"{layer}.mlp.down_proj", width, inner)
    yield tensor("output_norm", "model.norm", width)
    if not config.tie_word_embeddings:
        yield tensor("output", "lm_head", config.vocab_size, width)
    if config.rope.kind == "llama3":
        yield _Tensor(
            "rope_freqs.weight", (config.head_size // 2,), partial(_rope_divisors, config)
        )


def _open_weights(checkpoint: Checkpoint) -> dict[str, LocalTensor]:
    sources: dict[str, LocalTensor] = {}
    for name in checkpoint.weight_files:
        path = checkpoint.folder / name
        try:
            tensors = SafetensorsLocal(path).tensors
            ranges = [tensor.data_range for tensor in tensors.values()]
            size = path.stat().st_size
            for span in ranges:
                start, length = operator.index(span.offset), operator.index(span.size)
                if not 0 <= start <= start + length <= size:
                    raise ValueError
        except OSError as error:
            reason = "is missing" if error.errno == errno.ENOENT else f"cannot be read ({error})"
            raise checkpoint.damaged(f"{name} {reason}") from None
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise checkpoint.damaged(f"{name} is truncated or is no safetensors file") from error
        sources |= tensors
    return sources


def _load(source: LocalTensor, rotary_heads: int) -> NDArray[np.float32]:
    raw = np.asarray(source.mmap_bytes())
    if source.dtype == "BF16":  # The upper half of a float32.
        values = (raw.view("<u2").astype(np.uint32) << 16).view(np.float32)
    else:
        values = raw.view("<f2" if source.dtype == "F16" else "<f4").astype(np.float32)
    if rotary_heads:
        # Transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours.
        values = values.reshape(rotary_heads, 2, -1, source.shape[1]).transpose(0, 2, 1, 3)
    return values.reshape(source.shape)


def _rope_divisors(config: Config) -> NDArray[np.float32]:
    """Llama 3's RoPE scaling: divides low frequencies by `factor`, blending up to the high ones."""
    rope = config.rope
    exponents = np.arange(0, config.head_size, 2) / config.head_size
    turns = rope.original_max_position_embeddings / (2 * np.pi * config.rope_base**exponents)
    speeds = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1 / rope.factor, 1])
    return (1 / speeds).astype(np.float32)
