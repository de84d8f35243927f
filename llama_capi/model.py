"""A GGUF model's weights and metadata."""

import ctypes
import os
import struct
from pathlib import Path

from llama_capi.declarations import VOCAB_NONE
from llama_capi.errors import ModelError
from llama_capi.handle import Handle
from llama_capi.library import Library
from llama_capi.vocab import Vocab

_ALL_LAYERS = 999


class Model(Handle):
    """`path` is a GGUF, or the first part of a split one. `n_gpu_layers` -1 offloads all."""

    def __init__(
        self, library: Library, path: str | os.PathLike[str], *, n_gpu_layers: int = -1
    ) -> None:
        self.library = library
        self.path = Path(path)
        _check_magic(self.path)
        api = library.api
        params = api.llama_model_default_params()
        layers = _ALL_LAYERS if n_gpu_layers < 0 else min(n_gpu_layers, _ALL_LAYERS)
        struct.pack_into("=i", params, library.model_layout.n_gpu_layers, layers)
        with library.log.capturing():
            pointer = api.llama_model_load_from_file(os.fsencode(self.path), params)
            if not pointer:
                raise ModelError(f"cannot load {self.path}: {library.log.take_errors()}")
            super().__init__(pointer, api.llama_model_free)

        if api.llama_vocab_type(api.llama_model_get_vocab(pointer)) == VOCAB_NONE:
            self.close()
            raise ModelError(f"{self.path} has no tokenizer, so it cannot read or write text")
        self.vocab = Vocab(self)
        self.n_ctx_train: int = api.llama_model_n_ctx_train(pointer)
        self.sliding_window: int = api.llama_model_n_swa(pointer)
        self.has_recurrent_state: bool = api.llama_model_is_recurrent(
            pointer
        ) or api.llama_model_is_hybrid(pointer)

    @property
    def chat_template(self) -> str | None:
        template = self.library.api.llama_model_chat_template(self.pointer, None)
        return template.decode(errors="replace") if template else None

    def metadata(self, key: str) -> str | None:
        read = self.library.api.llama_model_meta_val_str
        size = read(self.pointer, key.encode(), None, 0)
        if size < 0:
            return None
        buffer = ctypes.create_string_buffer(size + 1)
        read(self.pointer, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace")


def _check_magic(path: Path) -> None:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    if magic != b"GGUF":
        raise ModelError(f"{path} is not a GGUF file")
