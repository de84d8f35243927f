"""Writes a Llama GGUF of any shape with random weights, to measure speed without a download."""

import string
from dataclasses import dataclass
from itertools import chain, count, islice, product
from pathlib import Path
from typing import Literal

import gguf
import numpy as np
from numpy.typing import NDArray

Weights = Literal["F32", "Q4_K", "Q3_K", "IQ4_XS"]

_HEAD_SIZE = 128
_Q4_K_BLOCK = np.dtype([("d", "<f2"), ("dmin", "<f2"), ("scales", "u1", 12), ("qs", "u1", 128)])
_Q4_K_UNIT_SCALES = [1] * 8 + [0x11] * 4  # Eight scales and eight minimums, all 1.
_NIBBLE_MEAN, _NIBBLE_DEVIATION = 7.5, 4.61
_SCALES = {"Q3_K": (108, 43), "IQ4_XS": (0, 1270)}  # The scale's offset, and the deviation at 1.
_LOGIT_DEVIATION = 4.0  # A few tokens then hold most of the probability, as in prose.


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    feed_forward: int
    kv_heads: int
    vocabulary: int
    experts: int = 0
    experts_used: int = 0


LLAMA_8B = Shape(layers=32, width=4096, feed_forward=14_336, kv_heads=8, vocabulary=128_256)
SMALL = Shape(layers=4, width=512, feed_forward=1024, kv_heads=2, vocabulary=4096)


def write_random_model(path: Path, shape: Shape, weights: Weights) -> Path:
    writer = gguf.GGUFWriter(path, "llama")
    kind_name = weights.replace("_K", "_K_S")
    writer.add_file_type(
        gguf.LlamaFileType["ALL_F32" if weights == "F32" else f"MOSTLY_{kind_name}"]
    )
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.experts_used)
    writer.add_context_length(131_072)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.width // _HEAD_SIZE)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    _add_vocabulary(writer, shape.vocabulary)

    tensors = _tensors(shape)
    for name, (size, _) in tensors.items():
        kind = gguf.GGMLQuantizationType[weights if len(size) > 1 else "F32"]
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        length = int(np.prod(size)) // block * block_bytes
        writer.add_tensor_info(f"{name}.weight", size, np.dtype(np.float32), length, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for size, deviation in tensors.values():
        if len(size) == 1:
            writer.write_tensor_data(np.ones(size, np.float32))
        elif weights == "Q4_K":
            writer.write_tensor_data(_random_q4_k(random, int(np.prod(size)), deviation))
        elif weights != "F32":
            writer.write_tensor_data(_random_blocks(random, weights, int(np.prod(size)), deviation))
        else:
            writer.write_tensor_data(random.standard_normal(size, np.float32) * deviation)
    writer.close()
    return path


def _tensors(shape: Shape) -> dict[str, tuple[tuple[int, ...], float]]:
    """Each tensor's shape, and the standard deviation of its values."""
    width, inner, unit = shape.width, shape.feed_forward, shape.width**-0.5
    # Larger residual updates would swamp the last token's embedding, and the model would loop.
    update = shape.layers**-0.5
    suffix, experts = ("_exps", [shape.experts]) if shape.experts else ("", [])
    layer: dict[str, tuple[tuple[int, ...], float]] = {
        "attn_norm": ((width,), 0),
        "attn_q": ((width, width), 2 * unit),
        "attn_k": ((shape.kv_heads * _HEAD_SIZE, width), unit),
        "attn_v": ((shape.kv_heads * _HEAD_SIZE, width), unit),
        "attn_output": ((width, width), 2 * unit * update),
        "ffn_norm": ((width,), 0),
        f"ffn_gate{suffix}": ((*experts, inner, width), unit),
        f"ffn_up{suffix}": ((*experts, inner, width), unit),
        f"ffn_down{suffix}": ((*experts, width, inner), inner**-0.5 * update),
    }
    if experts:
        layer["ffn_gate_inp"] = ((shape.experts, width), unit)
    return {
        "token_embd": ((shape.vocabulary, width), 1),
        "output_norm": ((width,), 0),
        "output": ((shape.vocabulary, width), _LOGIT_DEVIATION * unit),
    } | {f"blk.{n}.{name}": tensor for n in range(shape.layers) for name, tensor in layer.items()}


def _random_q4_k(random: np.random.Generator, size: int, deviation: float) -> NDArray[np.uint8]:
    blocks = np.empty(size // 256, _Q4_K_BLOCK)
    blocks["d"] = step = deviation / _NIBBLE_DEVIATION
    blocks["dmin"], blocks["scales"] = step * _NIBBLE_MEAN, _Q4_K_UNIT_SCALES
    blocks["qs"] = np.frombuffer(random.bytes(size // 2), np.uint8).reshape(-1, 128)
    return blocks.view(np.uint8)


def _random_blocks(
    random: np.random.Generator, weights: str, size: int, deviation: float
) -> NDArray[np.uint8]:
    """Random bytes but for each block's scale. These formats' values are then centred on 0."""
    block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[weights]][1]
    blocks = random.integers(0, 256, (size // 256, block_bytes), np.uint8)
    offset, unscaled_deviation = _SCALES[weights]
    blocks[:, offset : offset + 2] = np.array([deviation / unscaled_deviation], "<f2").view(
        np.uint8
    )
    return blocks


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """A SentencePiece vocabulary of control tokens, bytes and whole words."""
    fixed = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    letters = chain.from_iterable(product(string.ascii_lowercase, repeat=n) for n in count())
    words = [f"\u2581{''.join(word)}" for word in islice(letters, size - len(fixed))]
    kind = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(fixed + words)
    writer.add_token_scores([0.0] * size)
    writer.add_token_types(
        [kind.UNKNOWN, *[kind.CONTROL] * 2, *[kind.BYTE] * 256, *[kind.NORMAL] * len(words)]
    )
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(True)
    writer.add_chat_template("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
