"""Locates fields in libllama's parameter structs, whose layout changes between builds.

A field is recognised by the default values around it. Each such pattern must occur exactly once
shortly after the previous one; otherwise the library is rejected.
"""

import struct
from collections.abc import Mapping

from llama_capi.declarations import ParamsBlock
from llama_capi.errors import LibraryError

_SEARCH_BYTES = 72
_POINTERS = {"devices", "tensor_buft_overrides", "tensor_split", "cb_eval"}
_ROPE_DEFAULTS = {
    "rope_freq_base": 0.0, "rope_freq_scale": 0.0, "yarn_ext_factor": -1.0,
    "yarn_attn_factor": -1.0, "yarn_beta_fast": -1.0, "yarn_beta_slow": -1.0, "yarn_orig_ctx": 0,
}  # fmt: skip

Layout = dict[str, int]
"""Byte offsets by llama.h's field names. An optional field that was not located is absent."""


def write_fields(params: ParamsBlock, layout: Layout, values: Mapping[str, float | None]) -> None:
    """Each value's Python type selects the C type: bool, float, or int. None is skipped."""
    for name, value in values.items():
        if value is None:
            continue
        if name not in layout:
            raise LibraryError(f"cannot identify {name} in this libllama's parameters")
        code = "Q" if name in _POINTERS else {bool: "?", float: "f"}.get(type(value), "i")
        struct.pack_into(f"={code}", params, layout[name], value)


def locate_context_fields(defaults: bytes) -> Layout:
    if not defaults.startswith(_ints(512, 2048, 512, 1)):
        raise _unknown("the sizes at the head of llama_context_params")
    threads = _find_once(defaults, _ints(4, 4), 16, "the thread counts")
    enums = _find_once(defaults, _ints(-1, -1, -1, -1), threads + 8, "the attention options")
    cache_types = _find_once(defaults, _ints(1, 1), enums + 16, "the cache types")
    switches = _find_once(defaults, bytes([0, 1, 1, 1, 1, 0]), cache_types + 8, "the switches")
    layout = {
        "n_ctx": 0,
        "n_batch": 4,
        "n_ubatch": 8,
        "n_seq_max": 12,
        "n_threads": threads,
        "n_threads_batch": threads + 4,
        "rope_scaling_type": enums,
        "flash_attn_type": enums + 12,
        "type_k": cache_types,
        "type_v": cache_types + 4,
        "swa_full": switches + 4,
        "kv_unified": switches + 5,
    }
    rope = enums + 16
    if defaults.startswith(struct.pack("=6fi", *_ROPE_DEFAULTS.values()), rope):
        layout |= {name: rope + 4 * index for index, name in enumerate(_ROPE_DEFAULTS)}
        # Older builds have one more float here. Then come the callback and its data.
        end = rope + (32 if defaults.startswith(struct.pack("=f", -1), rope + 28) else 28)
        if (end + 7) // 8 * 8 == cache_types - 16:
            layout["cb_eval"] = cache_types - 16
    if defaults[16:threads] == _ints(0, 0, 1):
        layout["n_outputs_max"] = 20
    return layout


def locate_model_fields(defaults: bytes) -> Layout:
    devices, overrides, n_gpu_layers, split_mode = struct.unpack_from("=QQii", defaults)
    if (devices, overrides, split_mode) != (0, 0, 1) or n_gpu_layers not in (-1, 999):
        raise _unknown("n_gpu_layers in llama_model_params")
    layout = {"devices": 0, "tensor_buft_overrides": 8, "n_gpu_layers": 16, "split_mode": 20}
    # Any non-zero mode enums come next, then main_gpu, four null pointers and some booleans.
    main_gpu = next((at for at in range(24, 48, 4) if defaults.startswith(_ints(0), at)), 48)
    pointers = (main_gpu + 4 + 7) // 8 * 8
    switches = pointers + 32
    if any(defaults[pointers:switches]) or set(defaults[switches:][:4]) != {0, 1} or main_gpu == 48:
        return layout
    layout |= {"main_gpu": main_gpu, "tensor_split": pointers}
    if defaults.startswith(_ints(-1), 24):
        layout["load_mode"] = 24
    elif defaults.startswith(b"\0\1", switches) and defaults.startswith(b"\0\0\1", switches + 3):
        layout |= {"use_mmap": switches + 1, "use_mlock": switches + 3}
    return layout


def _find_once(defaults: bytes, pattern: bytes, start: int, name: str) -> int:
    offsets = range(start, start + _SEARCH_BYTES, 4)
    matches = [offset for offset in offsets if defaults.startswith(pattern, offset)]
    if len(matches) != 1:
        raise _unknown(f"{name} in llama_context_params ({len(matches)} matches)")
    return matches[0]


def _ints(*values: int) -> bytes:
    return struct.pack(f"={len(values)}i", *values)


def _unknown(what: str) -> LibraryError:
    return LibraryError(f"its parameter layout is unknown: cannot identify {what}")
