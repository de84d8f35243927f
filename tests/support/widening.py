"""Widens a small trained model, so that it writes the same texts at a large model's cost.

A benchmark of look-ahead needs both, since the text decides how many rows a token takes.
"""

import gguf
import numpy as np

from support.tiny import finish_gguf, writer_like

_BLOCK, _BLOCK_BYTES = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q8_0]
_WRITE_THE_RESIDUAL = ("token_embd", "output", "attn_output", "ffn_down")


def widen(source, target, *, width=4096, feed_forward=14336, head_groups=21):
    """`source` is a Llama at Q8_0. What is added is computed in full, and then multiplied by 0."""
    reader = gguf.GGUFReader(source)
    old_width, heads, old_groups, epsilon = (
        reader.fields[f"llama.{name}"].contents()
        for name in (
            "embedding_length",
            "attention.head_count",
            "attention.head_count_kv",
            "attention.layer_norm_rms_epsilon",
        )
    )
    head, share = old_width // heads, old_width / width
    queries, keys = head * head_groups * heads // old_groups, head * head_groups
    fields = {
        "llama.embedding_length": width,
        "llama.feed_forward_length": feed_forward,
        "llama.attention.head_count": queries // head,
        "llama.attention.head_count_kv": head_groups,
        "llama.attention.key_length": head,
        "llama.attention.value_length": head,
        "llama.attention.layer_norm_rms_epsilon": epsilon * share,
    }
    shapes = {
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "ffn_gate": (feed_forward, width),
        "ffn_up": (feed_forward, width),
        "ffn_down": (width, feed_forward),
    }
    writer = writer_like(reader, target, fields)
    for tensor in reader.tensors:
        kind, data = tensor.name.split(".")[-2], tensor.data
        if data.ndim == 1:  # A norm, whose mean now runs over the zeros too.
            writer.add_tensor(tensor.name, np.pad(data, (0, width - old_width)) * share**0.5)
            continue
        rows, columns = shapes.get(kind, (len(data), width))
        wide = _filler(rows, columns, scale=0 if kind in _WRITE_THE_RESIDUAL else 1e-4)
        wide[: len(data), : data.shape[1]] = data
        writer.add_tensor(tensor.name, wide, raw_dtype=tensor.tensor_type)
    return finish_gguf(writer, target)


def _filler(rows, columns, scale):
    """Random blocks, since a GPU may multiply zeros faster."""
    blocks = np.random.default_rng(0).integers(0, 128, (61, columns // _BLOCK, _BLOCK_BYTES), "u1")
    blocks[..., :2] = np.array([scale], "<f2").view("u1")
    return blocks.reshape(len(blocks), -1)[np.arange(rows) % len(blocks)]
