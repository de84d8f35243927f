"""A GGUF model's weights and metadata."""

import ctypes
import os
import struct
from collections.abc import Sequence
from pathlib import Path

from llama_capi.declarations import SPLIT_MODES, VOCAB_NONE, ParamsBlock
from llama_capi.errors import LibraryError, ModelError
from llama_capi.handle import Handle
from llama_capi.library import Library
from llama_capi.vocab import Vocab

_ALL_LAYERS = 999


class Model(Handle):
    """`path` is a GGUF, or the first part of a split one. `n_gpu_layers` -1 offloads all.

    `split_mode` is none, layer or row. `tensor_split` has each GPU's share.
    """

    def __init__(
        self,
        library: Library,
        path: str | os.PathLike[str],
        *,
        n_gpu_layers: int = -1,
        split_mode: str = "layer",
        main_gpu: int = 0,
        tensor_split: Sequence[float] = (),
    ) -> None:
        self.library = library
        self.path = Path(path)
        _check_magic(self.path)
        api = library.api
        params = api.llama_model_default_params()
        layers = _ALL_LAYERS if n_gpu_layers < 0 else min(n_gpu_layers, _ALL_LAYERS)
        struct.pack_into("=i", params, library.model_layout.n_gpu_layers, layers)
        self._shares = _choose_gpus(library, params, split_mode, main_gpu, tensor_split)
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


def _choose_gpus(
    library: Library, params: ParamsBlock, split_mode: str, main_gpu: int, shares: Sequence[float]
) -> object:
    """Returns the memory that `params` then points to."""
    layout, most = library.model_layout, library.api.llama_max_devices()
    if split_mode not in SPLIT_MODES:
        raise ValueError(f"split_mode is one of {', '.join(SPLIT_MODES)}, not {split_mode}")
    if not 0 <= main_gpu < most or len(shares) > most:
        raise ValueError(f"libllama takes at most {most} GPUs, numbered from 0")
    if shares and not (all(0 <= share < 1e30 for share in shares) and sum(shares) > 1e-30):
        raise ValueError("tensor_split takes shares of 0 or more, and not all 0")
    struct.pack_into("=i", params, layout.split_mode, SPLIT_MODES[split_mode])
    if not (main_gpu or shares):
        return None
    if layout.main_gpu is None or layout.tensor_split is None:
        raise LibraryError(f"cannot identify main_gpu and tensor_split in {library.path}")
    array = (ctypes.c_float * most)(*shares)
    struct.pack_into("=i", params, layout.main_gpu, main_gpu)
    struct.pack_into("=Q", params, layout.tensor_split, ctypes.addressof(array))
    return array


def _check_magic(path: Path) -> None:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    if magic != b"GGUF":
        raise ModelError(f"{path} is not a GGUF file")
