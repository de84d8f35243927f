"""libllama's own samplers, to compare ours with in `bench chain` and in the tests."""

import ctypes
from collections.abc import Iterable, Sequence
from ctypes import c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from entropy_sampler.config.settings import Settings
from entropy_sampler.sampling.rows import Row
from llama_capi import Model
from llama_capi.handle import Handle

_TOKEN_DATA = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])
_WHOLE_TEXT = 1 << 16


class _TokenDataArray(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


class LlamaChain:
    """A chain of the samplers in `names`. Use it only while the model is open."""

    def __init__(self, model: Model, settings: Settings, names: Iterable[str], size: int) -> None:
        self._library = ctypes.CDLL(str(model.library.path))
        self._model = model
        self._data = np.zeros(size, _TOKEN_DATA)
        self._ids = np.arange(size)
        self.selected: int | None = None
        free = self._library.llama_sampler_free
        self._stages = [
            Handle(self._create(name, settings), lambda pointer: free(c_void_p(pointer)), model)
            for name in names
        ]

    def accept(self, tokens: Sequence[int]) -> None:
        for stage in self._stages:
            for token in tokens:
                self._library.llama_sampler_accept(c_void_p(stage.pointer), c_int32(token))

    def fill(self, row: Row) -> None:
        self._data["id"], self._data["logit"] = self._ids, row

    def apply(self) -> NDArray[Any]:
        """Runs the chain on the row given to `fill`. Returns each survivor's `id` and `logit`."""
        array = _TokenDataArray(self._data.ctypes.data, len(self._data), -1, False)
        for stage in self._stages:
            self._library.llama_sampler_apply(c_void_p(stage.pointer), ctypes.byref(array))
        start = (array.data - self._data.ctypes.data) // _TOKEN_DATA.itemsize
        survivors = self._data[start : start + array.size]
        self.selected = int(survivors["id"][array.selected]) if array.selected >= 0 else None
        return survivors

    def _create(self, name: str, s: Settings) -> int:
        def last_n(count: int) -> c_int32:
            return c_int32(_WHOLE_TEXT if count < 0 else count)

        # The penalties and DRY changed their arguments in the release that added llama_version.
        is_new = hasattr(self._library, "llama_version")
        size, keep, seed = c_int32(len(self._data)), c_size_t(s.min_keep), c_uint32(1)
        vocab = c_void_p(self._model.library.api.llama_model_get_vocab(self._model.pointer))
        breakers = [breaker.encode() for breaker in s.dry_sequence_breakers]
        penalties = (s.repeat_penalty, s.frequency_penalty, s.presence_penalty)
        dry = (s.dry_multiplier, s.dry_base, s.dry_allowed_length, last_n(s.dry_penalty_last_n))
        listed = ((c_char_p * len(breakers))(*breakers), c_size_t(len(breakers)))
        vocab_size, context_size = ([size], []) if is_new else ([], [c_int32(_WHOLE_TEXT)])
        calls: dict[str, tuple[Any, ...]] = {
            "penalties": ("penalties", *vocab_size, last_n(s.repeat_last_n), *penalties),
            "dry": ("dry", vocab, *context_size, *dry, *listed),
            "top_n_sigma": ("top_n_sigma", s.top_n_sigma),
            "top_k": ("top_k", s.top_k),
            "typ_p": ("typical", s.typical_p, keep),
            "top_p": ("top_p", s.top_p, keep),
            "min_p": ("min_p", s.min_p, keep),
            "xtc": ("xtc", s.xtc_probability, s.xtc_threshold, keep, seed),
            "temperature": ("temp_ext", s.temperature, s.dynatemp_range, s.dynatemp_exponent),
            "mirostat": ("mirostat", size, seed, s.mirostat_tau, s.mirostat_eta, 100),
            "mirostat_v2": ("mirostat_v2", seed, s.mirostat_tau, s.mirostat_eta),
            "adaptive_p": ("adaptive_p", s.adaptive_target, s.adaptive_decay, seed),
        }
        suffix, *arguments = calls[name]
        create = self._library[f"llama_sampler_init_{suffix}"]
        create.restype = c_void_p
        return int(create(*(c_float(a) if isinstance(a, float) else a for a in arguments)))
