"""Finds the fields that we set in libllama's parameter structs, which move between builds.

A field is known by the default values around it. Each landmark has to stand exactly once in a
short stretch after the one before; anything else is refused.
"""

import struct
from dataclasses import dataclass

from llama_capi.errors import LibraryError

_SEARCH_BYTES = 72


@dataclass(frozen=True)
class ContextLayout:
    """Byte offsets in `llama_context_params`, under the header's names."""

    n_ctx: int
    n_batch: int
    n_ubatch: int
    n_seq_max: int
    n_threads: int
    n_threads_batch: int
    flash_attn_type: int
    type_k: int
    type_v: int
    kv_unified: int


@dataclass(frozen=True)
class ModelLayout:
    """Byte offsets in `llama_model_params`."""

    n_gpu_layers: int
    split_mode: int
    main_gpu: int | None
    """This and the next are None where they cannot be told. Only a choice of GPUs needs them."""
    tensor_split: int | None


def locate_context_fields(defaults: bytes) -> ContextLayout:
    if not defaults.startswith(_ints(512, 2048, 512, 1)):
        raise _unknown("the sizes at the head of llama_context_params")
    threads = _find_once(defaults, _ints(4, 4), 16, "the thread counts")
    enums = _find_once(defaults, _ints(-1, -1, -1, -1), threads + 8, "the attention options")
    cache_types = _find_once(defaults, _ints(1, 1), enums + 16, "the cache types")
    switches = _find_once(defaults, bytes([0, 1, 1, 1, 1, 0]), cache_types + 8, "the switches")
    return ContextLayout(
        n_ctx=0,
        n_batch=4,
        n_ubatch=8,
        n_seq_max=12,
        n_threads=threads,
        n_threads_batch=threads + 4,
        flash_attn_type=enums + 12,
        type_k=cache_types,
        type_v=cache_types + 4,
        kv_unified=switches + 5,
    )


def locate_model_fields(defaults: bytes) -> ModelLayout:
    devices, overrides, n_gpu_layers, split_mode = struct.unpack_from("=QQii", defaults)
    if (devices, overrides, split_mode) != (0, 0, 1) or n_gpu_layers not in (-1, 999):
        raise _unknown("n_gpu_layers in llama_model_params")
    # After any modes, which are not 0, come main_gpu, four null pointers and a row of switches.
    main_gpu = next((at for at in range(24, 48, 4) if defaults.startswith(_ints(0), at)), 48)
    pointers = (main_gpu + 4 + 7) // 8 * 8
    switches = defaults[pointers + 32 : pointers + 36]
    if any(defaults[pointers : pointers + 32]) or set(switches) != {0, 1} or main_gpu == 48:
        return ModelLayout(n_gpu_layers=16, split_mode=20, main_gpu=None, tensor_split=None)
    return ModelLayout(n_gpu_layers=16, split_mode=20, main_gpu=main_gpu, tensor_split=pointers)


def _find_once(defaults: bytes, landmark: bytes, start: int, name: str) -> int:
    offsets = range(start, start + _SEARCH_BYTES, 4)
    matches = [offset for offset in offsets if defaults.startswith(landmark, offset)]
    if len(matches) != 1:
        raise _unknown(f"{name} in llama_context_params ({len(matches)} matches)")
    return matches[0]


def _ints(*values: int) -> bytes:
    return struct.pack(f"={len(values)}i", *values)


def _unknown(what: str) -> LibraryError:
    return LibraryError(f"its parameter layout is unknown: cannot identify {what}")
