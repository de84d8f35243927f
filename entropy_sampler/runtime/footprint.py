"""Estimates the memory that a model's layers and cache take, from its GGUF's header alone."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from entropy_sampler.config.options import LoadOptions
from entropy_sampler.provision.filenames import parts_of
from entropy_sampler.runtime.sizes import FORK_CELLS, FULL_LAYER_PERIODS, Capacity
from llama_capi import Library
from llama_capi.header import read_header

EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"
_BYTES_PER_VALUE = {
    "f32": 4, "f16": 2, "bf16": 2, "q8_0": 34 / 32, "q5_1": 24 / 32, "q5_0": 22 / 32,
    "q4_1": 20 / 32, "q4_0": 18 / 32, "iq4_nl": 18 / 32,
}  # fmt: skip
_MAX_LAYERS = 4096


@dataclass(frozen=True)
class Layer:
    weights: int
    experts: int
    """The part of `weights` that --n-cpu-moe would leave on the CPU."""
    cache: int

    @property
    def size(self) -> int:
        return self.weights + self.cache


class Footprint:
    def __init__(self, library: Library, path: Path) -> None:
        headers = [read_header(library, path.with_name(name)) for name in parts_of(path.name)]
        self._metadata = headers[0].metadata
        self._architecture = str(self._metadata.get("general.architecture"))
        sizes = {name: size for header in headers for name, size in header.tensor_bytes.items()}
        self.trained_length = self._number("context_length")
        self.output = sizes.get("output.weight", sizes.get("token_embd.weight", 0))
        self._weights, self._experts = Counter[int](), Counter[int]()
        self._recurrent: set[int] = set()
        for name, size in sizes.items():
            if block := re.match(r"blk\.(\d+)\.", name):
                layer = int(block[1])
                self._weights[layer] += size
                self._experts[layer] += size if re.search(EXPERTS, name) else 0
                if ".ssm_" in name:
                    self._recurrent.add(layer)

    def layers(self, options: LoadOptions, capacity: Capacity) -> list[Layer]:
        """Each layer's size in bytes, for the context that `options` ask for."""
        cells = (options.n_ctx or self.trained_length) + FORK_CELLS
        window = self._number("attention.sliding_window")
        windows = capacity.windows(self._architecture, window, cells, options)
        window_cells = windows * window + options.ubatch_size if windows else cells
        states = capacity.seq_ids(is_recurrent=True) * self._state_bytes

        def cache_bytes(layer: int) -> int:
            if layer in self._recurrent:
                return states
            return self._cache_bytes(layer, window_cells if self._slides(layer) else cells, options)

        layers = range(min(self._number("block_count"), _MAX_LAYERS))
        return [Layer(self._weights[n], self._experts[n], cache_bytes(n)) for n in layers]

    @property
    def _state_bytes(self) -> int:
        inner, size = self._number("ssm.inner_size"), self._number("ssm.state_size")
        convolved = inner + 2 * self._number("ssm.group_count") * size
        return 4 * (max(0, self._number("ssm.conv_kernel") - 1) * convolved + size * inner)

    def _cache_bytes(self, layer: int, cells: int, options: LoadOptions) -> int:
        heads = self._number("attention.head_count", layer)
        usual = self._number("embedding_length") // max(1, heads)
        heads = self._number("attention.head_count_kv", layer, heads)
        kinds = options.cache_types(has_f32_weights=self._metadata.get("general.file_type") == 0)
        cell = 0.0
        # With multi-head latent attention, the values are read from the keys' cache.
        parts = ("key",) if self._number("attention.key_length_mla") else ("key", "value")
        for name, kind in zip(parts, kinds, strict=False):
            width = self._number(f"attention.{name}_length", layer, usual)
            if self._slides(layer):
                width = self._number(f"attention.{name}_length_swa", layer, width)
            cell += heads * width * _BYTES_PER_VALUE[kind]
        return int(cell * -(-cells // FORK_CELLS) * FORK_CELLS)

    def _slides(self, layer: int) -> bool:
        pattern = self._value("attention.sliding_window_pattern")
        if isinstance(pattern, list):
            return bool(pattern[layer % len(pattern)])
        period = pattern if isinstance(pattern, int) else FULL_LAYER_PERIODS.get(self._architecture)
        return bool(period and layer % period < period - 1)

    def _number(self, key: str, layer: int = 0, default: int = 0) -> int:
        value = self._value(key)
        value = value[layer % len(value)] if isinstance(value, list) else value
        return value if isinstance(value, int) else default

    def _value(self, key: str) -> Any:
        return self._metadata.get(f"{self._architecture}.{key}")
