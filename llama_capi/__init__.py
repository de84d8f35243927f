"""A ctypes binding to llama.cpp's libllama. Nothing native loads until `load_library`."""

from llama_capi.batch import Batch
from llama_capi.context import MAX_SEQUENCES, Context, Rope
from llama_capi.errors import (
    CacheFullError,
    ClosedError,
    ContextError,
    DecodeError,
    LibraryError,
    LlamaError,
    ModelError,
    StateError,
)
from llama_capi.library import Device, Library, find_library_file, load_library
from llama_capi.model import Model
from llama_capi.vocab import Vocab

__all__ = [
    "MAX_SEQUENCES",
    "Batch",
    "CacheFullError",
    "ClosedError",
    "Context",
    "ContextError",
    "DecodeError",
    "Device",
    "Library",
    "LibraryError",
    "LlamaError",
    "Model",
    "ModelError",
    "Rope",
    "StateError",
    "Vocab",
    "find_library_file",
    "load_library",
]
