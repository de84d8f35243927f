"""Finds the fields that we set in libllama's parameter structs, which move between builds.

A field is known by the default values around it. Each landmark has to stand exactly once in a
short stretch after the one before; anything else is refused.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace

from llama_capi.declarations import ParamsBlock
from llama_capi.errors import LibraryError

_SEARCH_BYTES = 72
_POINTERS = {"devices", "tensor_buft_overrides", "tensor_split", "cb_eval"}
_ROPE_DEFAULTS = {
    "rope_freq_base": 0.0, "rope_freq_scale": 0.0, "yarn_ext_factor": -1.0,
    "yarn_attn_factor": -1.0, "yarn_beta_fast": -1.0, "yarn_beta_slow": -1.0, "yarn_orig_ctx": 0,
}  # fmt: skip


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
    swa_full: int
    rope_scaling_type: int
    rope_freq_base: int | None = None
    """From here on a field is None where it cannot be told. Only some features need these."""
    rope_freq_scale: int | None = None
    yarn_ext_factor: int | None = None
    yarn_attn_factor: int | None = None
    yarn_beta_fast: int | None = None
    yarn_beta_slow: int | None = None
    yarn_orig_ctx: int | None = None
    cb_eval: int | None = None
    n_outputs_max: int | None = None


@dataclass(frozen=True)
class ModelLayout:
    """Byte offsets in `llama_model_params`."""

    n_gpu_layers: int
    split_mode: int
    devices: int = 0
    tensor_buft_overrides: int = 8
    main_gpu: int | None = None
    """From here on a field is None where it cannot be told, or where the build lacks it."""
    tensor_split: int | None = None
    load_mode: int | None = None
    use_mmap: int | None = None
    use_mlock: int | None = None


def write_fields(
    params: ParamsBlock, layout: ContextLayout | ModelLayout, values: Mapping[str, float | None]
) -> None:
    """Each value's Python type says the field's: bool, float, or an int or pointer."""
    for name, value in values.items():
        if value is None:
            continue
        if (offset := getattr(layout, name)) is None:
            raise LibraryError(f"cannot identify {name} in this libllama's parameters")
        code = "Q" if name in _POINTERS else {bool: "?", float: "f"}.get(type(value), "i")
        struct.pack_into(f"={code}", params, offset, value)


def locate_context_fields(defaults: bytes) -> ContextLayout:
    if not defaults.startswith(_ints(512, 2048, 512, 1)):
        raise _unknown("the sizes at the head of llama_context_params")
    threads = _find_once(defaults, _ints(4, 4), 16, "the thread counts")
    enums = _find_once(defaults, _ints(-1, -1, -1, -1), threads + 8, "the attention options")
    cache_types = _find_once(defaults, _ints(1, 1), enums + 16, "the cache types")
    switches = _find_once(defaults, bytes([0, 1, 1, 1, 1, 0]), cache_types + 8, "the switches")
    rope, optional = enums + 16, {}
    if defaults.startswith(struct.pack("=6fi", *_ROPE_DEFAULTS.values()), rope):
        optional = {name: rope + 4 * place for place, name in enumerate(_ROPE_DEFAULTS)}
        # Older builds have one more float here. Then come the callback and its data.
        end = rope + 28 + 4 * defaults.startswith(struct.pack("=f", -1), rope + 28)
        if (end + 7) // 8 * 8 == cache_types - 16:
            optional["cb_eval"] = cache_types - 16
    if defaults[16:threads] == _ints(0, 0, 1):
        optional["n_outputs_max"] = 20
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
        swa_full=switches + 4,
        rope_scaling_type=enums,
        **optional,
    )


def locate_model_fields(defaults: bytes) -> ModelLayout:
    devices, overrides, n_gpu_layers, split_mode = struct.unpack_from("=QQii", defaults)
    if (devices, overrides, split_mode) != (0, 0, 1) or n_gpu_layers not in (-1, 999):
        raise _unknown("n_gpu_layers in llama_model_params")
    # After any modes, which are not 0, come main_gpu, four null pointers and a row of switches.
    main_gpu = next((at for at in range(24, 48, 4) if defaults.startswith(_ints(0), at)), 48)
    pointers = (main_gpu + 4 + 7) // 8 * 8
    switches, layout = pointers + 32, ModelLayout(n_gpu_layers=16, split_mode=20)
    if any(defaults[pointers:switches]) or set(defaults[switches:][:4]) != {0, 1} or main_gpu == 48:
        return layout
    layout = replace(layout, main_gpu=main_gpu, tensor_split=pointers)
    if defaults.startswith(_ints(-1), 24):
        return replace(layout, load_mode=24)
    if defaults.startswith(b"\0\1", switches) and defaults.startswith(b"\0\0\1", switches + 3):
        return replace(layout, use_mmap=switches + 1, use_mlock=switches + 3)
    return layout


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
