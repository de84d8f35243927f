"""A GGUF model's weights and metadata."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

from llama_capi.declarations import ROPE_NONE, VOCAB_NONE
from llama_capi.errors import ModelError
from llama_capi.handle import Handle
from llama_capi.library import Library
from llama_capi.placement import Placement
from llama_capi.vocab import Vocab


class Model(Handle):
    """`path` is a GGUF, or the first part of a split one. `n_gpu_layers` -1 offloads all layers.

    `split_mode` is none, layer or row. `tensor_split` has each GPU's share. `devices` names the
    devices to use; None is all. `overrides` pairs tensor-name patterns with buffer types.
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
        devices: Sequence[str] | None = None,
        overrides: Sequence[tuple[str, str]] = (),
        use_mmap: bool = True,
        use_mlock: bool = False,
    ) -> None:
        self.library = library
        self.path = Path(path)
        _check_magic(self.path)
        api = library.api
        self._placement = placement = Placement(library, n_gpu_layers)
        placement.choose_gpus(split_mode, main_gpu, tensor_split)
        placement.choose_devices(devices)
        placement.override_tensors(overrides)
        placement.choose_loading(use_mmap=use_mmap, use_mlock=use_mlock)
        with library.log.capturing():
            pointer = api.llama_model_load_from_file(os.fsencode(self.path), placement.params)
            if not pointer:
                raise ModelError(f"cannot load {self.path}: {library.log.take_errors()}")
            super().__init__(pointer, api.llama_model_free)

        if api.llama_vocab_type(api.llama_model_get_vocab(pointer)) == VOCAB_NONE:
            self.close()
            raise ModelError(f"{self.path} has no tokenizer, so it cannot read or write text")
        self.vocab = Vocab(self, library)
        self.n_ctx_train: int = api.llama_model_n_ctx_train(pointer)
        self.n_layer: int = api.llama_model_n_layer(pointer)
        self.n_embd: int = api.llama_model_n_embd(pointer)
        self.n_params: int = api.llama_model_n_params(pointer)
        self.has_rope: bool = api.llama_model_rope_type(pointer) != ROPE_NONE
        self.adapters: list[tuple[int, float]] = []
        """Each LoRA adapter's pointer and scale. libllama frees them with the model."""
        self.sliding_window: int = api.llama_model_n_swa(pointer)
        is_hybrid = api.llama_model_is_hybrid(pointer)
        self.has_recurrent_state: bool = is_hybrid or api.llama_model_is_recurrent(pointer)

    @property
    def chat_template(self) -> str | None:
        template = self.library.api.llama_model_chat_template(self.pointer, None)
        return template.decode(errors="replace") if template else None

    def add_adapter(self, path: str | os.PathLike[str], scale: float = 1.0) -> None:
        """Loads a LoRA adapter, which applies to every context created afterwards."""
        self.library.require("LoRA adapters", "llama_adapter_lora_init")
        _check_magic(Path(path))
        with self.library.log.capturing():
            adapter = self.library.api.llama_adapter_lora_init(self.pointer, os.fsencode(path))
            if not adapter:
                raise ModelError(f"cannot apply {path}: {self.library.log.take_errors()}")
        self.adapters.append((adapter, scale))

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
