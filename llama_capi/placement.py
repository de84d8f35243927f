"""Builds `llama_model_params`, which say where a model's weights are placed."""

import ctypes
from collections.abc import Sequence
from typing import Any

from llama_capi.declarations import LOAD_MODES, SPLIT_MODES, ParamsBlock, TensorOverride
from llama_capi.layout import write_fields
from llama_capi.library import Library

_ALL_LAYERS = 999


class Placement:
    """Owns the arrays that `params` points to, so it must live as long as the model."""

    def __init__(self, library: Library, n_gpu_layers: int) -> None:
        self.params: ParamsBlock = library.api.llama_model_default_params()
        self._library = library
        self._arrays: list[object] = []
        layers = _ALL_LAYERS if n_gpu_layers < 0 else min(n_gpu_layers, _ALL_LAYERS)
        self._write(n_gpu_layers=layers)

    def choose_gpus(self, split_mode: str, main_gpu: int, shares: Sequence[float]) -> None:
        max_devices = self._library.api.llama_max_devices()
        if split_mode not in SPLIT_MODES:
            raise ValueError(f"split_mode is one of {', '.join(SPLIT_MODES)}, not {split_mode}")
        if not 0 <= main_gpu < max_devices or len(shares) > max_devices:
            raise ValueError(f"libllama takes at most {max_devices} GPUs, numbered from 0")
        if shares and not (all(0 <= share < 1e30 for share in shares) and sum(shares) > 1e-30):
            raise ValueError("tensor_split takes shares of 0 or more, and not all 0")
        self._write(split_mode=SPLIT_MODES[split_mode])
        if main_gpu or shares:
            array = (ctypes.c_float * max_devices)(*shares)
            self._write(main_gpu=main_gpu, tensor_split=self._address_of(array))

    def choose_devices(self, names: Sequence[str] | None) -> None:
        if names is None:
            return
        read = self._library.api.ggml_backend_dev_get
        gpus = {d.name: read(index) for index, d in enumerate(self._library.devices) if d.is_gpu}
        chosen = [_find_by_name(gpus, name, "GPU") for name in names]
        array = (ctypes.c_void_p * (len(chosen) + 1))(*dict.fromkeys(chosen))
        self._write(devices=self._address_of(array))

    def override_tensors(self, overrides: Sequence[tuple[str, str]]) -> None:
        if not overrides:
            return
        api = self._library.api
        self._library.require("placing tensors", "ggml_backend_dev_buffer_type")
        devices = map(api.ggml_backend_dev_get, range(api.ggml_backend_dev_count()))
        types = filter(None, map(api.ggml_backend_dev_buffer_type, devices))
        by_name = {api.ggml_backend_buft_name(each).decode(): each for each in types}
        entries = [
            TensorOverride(pattern.encode(), _find_by_name(by_name, name, "buffer type"))
            for pattern, name in overrides
        ]
        array = (TensorOverride * (len(entries) + 1))(*entries)
        self._write(tensor_buft_overrides=self._address_of(array))

    def choose_loading(self, *, use_mmap: bool, use_mlock: bool) -> None:
        if use_mmap and not use_mlock:
            return
        if "load_mode" not in self._library.model_layout:
            self._write(use_mmap=use_mmap, use_mlock=use_mlock)
        else:
            mode = "mmap_mlock" if use_mmap else "mlock" if use_mlock else "none"
            self._write(load_mode=LOAD_MODES[mode])

    def _write(self, **values: float) -> None:
        write_fields(self.params, self._library.model_layout, values)

    def _address_of(self, array: "ctypes.Array[Any]") -> int:
        self._arrays.append(array)
        return ctypes.addressof(array)


def _find_by_name(choices: dict[str, int], name: str, kind: str) -> int:
    for known, pointer in choices.items():
        if known.lower() == name.lower():
            return pointer
    raise ValueError(f"libllama has no {kind} {name!r}. It has: {', '.join(choices) or 'none'}")
