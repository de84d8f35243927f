"""A GGUF's metadata and the sizes of its tensors, read without loading its weights."""

import ctypes
import os
import struct
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from llama_capi.declarations import GgufParams
from llama_capi.errors import ModelError
from llama_capi.library import Library

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


class Header(NamedTuple):
    metadata: dict[str, Any]
    """Tokenizer keys are omitted, and lists of strings are None."""
    tensor_bytes: dict[str, int]


def read_header(library: Library, path: Path) -> Header:
    api = library.api
    library.require("reading a GGUF's header", "gguf_init_from_file", "gguf_get_tensor_size")
    with library.log.capturing():
        file = api.gguf_init_from_file(os.fsencode(path), GgufParams(no_alloc=True))
        if not file:
            raise ModelError(f"cannot load {path}: {library.log.take_errors()}")
    try:
        keys = [_text(api.gguf_get_key(file, index)) for index in range(api.gguf_get_n_kv(file))]
        metadata = {
            key: _value(api, file, index)
            for index, key in enumerate(keys)
            if not key.startswith("tokenizer.")
        }
        sizes = {
            _text(api.gguf_get_tensor_name(file, index)): api.gguf_get_tensor_size(file, index)
            for index in range(api.gguf_get_n_tensors(file))
        }
        return Header(metadata, sizes)
    finally:
        api.gguf_free(file)


def _value(api: SimpleNamespace, file: int, index: int) -> Any:
    """ggml aborts if a value is read as another type than its own."""
    kind = api.gguf_get_kv_type(file, index)
    if kind == _STRING:
        return _text(api.gguf_get_val_str(file, index))
    if kind != _ARRAY:
        return _numbers(api.gguf_get_val_data(file, index), kind, 1)[0]
    kind, count = api.gguf_get_arr_type(file, index), api.gguf_get_arr_n(file, index)
    is_readable = count and kind in _NUMBERS
    return _numbers(api.gguf_get_arr_data(file, index), kind, count) if is_readable else None


def _numbers(address: int, kind: int, count: int) -> list[float]:
    layout = struct.Struct(f"={count}{_NUMBERS[kind]}")
    return list(layout.unpack(ctypes.string_at(address, layout.size)))


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
