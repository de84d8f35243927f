"""libllama's own grammar sampler, as the judge of what a grammar allows."""

import ctypes
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int32, c_int64, c_size_t, c_void_p

import numpy as np

_CANDIDATE = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])


class _Candidates(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


class NativeGrammar:
    def __init__(self, model, grammar):
        self._api = api = ctypes.CDLL(str(model.library.path))
        api.llama_sampler_init_grammar.restype = c_void_p
        vocab = c_void_p(model.library.api.llama_model_get_vocab(model.pointer))
        self._arguments = vocab, c_char_p(grammar.encode()), b"root"

    def allowed_after(self, tokens, among):
        """Which of `among` may follow. It aborts the process unless `tokens` were allowed."""
        rows = np.zeros(len(among), _CANDIDATE)
        rows["id"] = among
        with self._sampler() as sampler:
            for token in tokens:
                self._api.llama_sampler_accept(sampler, c_int32(token))
            candidates = _Candidates(rows.ctypes.data, len(among), -1, False)
            self._api.llama_sampler_apply(sampler, ctypes.byref(candidates))
        return dict(zip(among, np.isfinite(rows["logit"]).tolist(), strict=True))

    @contextmanager
    def _sampler(self):
        sampler = c_void_p(self._api.llama_sampler_init_grammar(*self._arguments))
        assert sampler, "libllama refuses this grammar"
        yield sampler
        self._api.llama_sampler_free(sampler)
