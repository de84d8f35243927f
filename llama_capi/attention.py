"""Captures the last layer's attention, through ggml's evaluation callback."""

import ctypes
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llama_capi.declarations import GGML_TYPES, EvalCallback, TensorHead
from llama_capi.errors import DecodeError, ModelError
from llama_capi.model import Model

_SCORES = ("kq", "kq_tanh", "kq_scaled", "kq_scaled_1", "kq_scaled_2", "kq_plus_kq_b")
_FLOAT_TYPES = {GGML_TYPES["f32"]: np.float32, GGML_TYPES["f16"]: np.float16}


class Heads(NamedTuple):
    """One token's attention over its own sequence, with one row per head."""

    scores: NDArray[np.float32]
    """Before the softmax."""
    weights: NDArray[np.float32]


class AttentionTap:
    """Set `wanted` to indices in the next batch. After the decode, `heads` has their attention."""

    def __init__(self, model: Model) -> None:
        if model.has_recurrent_state:  # libllama also reorders their batches.
            raise ModelError(f"{model.path} is recurrent or hybrid, so it has no usable attention")
        model.library.require("reading attention", "ggml_backend_tensor_get", "ggml_get_name")
        self.wanted: Collection[int] = ()
        self._api = model.library.api
        layer = model.n_layer - 1
        self._score_names = {f"{name}-{layer}".encode() for name in _SCORES}
        self._weights_name = f"kq_soft_max-{layer}".encode()
        self._scores: dict[int, NDArray[np.float32]] = {}
        self._heads: dict[int, Heads] = {}
        self._ubatch_start = 0  # The batch index at which the current micro-batch starts.
        self._callback = EvalCallback(self._observe)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value

    def begin(self) -> None:
        self._scores, self._heads, self._ubatch_start = {}, {}, 0

    def heads(self, index: int) -> Heads:
        if index not in self._heads:
            raise DecodeError("libllama did not expose this model's attention", 0)
        return self._heads[index]

    def _observe(self, tensor: int, is_asking: bool, _user_data: int | None) -> bool:
        if not self.wanted:
            return not is_asking
        name = self._api.ggml_get_name(tensor)
        if is_asking:
            return name == self._weights_name or name in self._score_names
        head = TensorHead.from_address(tensor)
        in_ubatch = [index for index in self.wanted if 0 <= index - self._ubatch_start < head.ne[1]]
        if name != self._weights_name:
            self._scores = {index: self._read(tensor, index) for index in in_ubatch}
            return True
        scale, mask = np.float32(head.op_params[0]), head.src[1]
        for index in self._scores.keys() & in_ubatch:
            own = np.isfinite(self._read(mask, index)[0])
            weights = self._read(tensor, index)
            self._heads[index] = Heads(self._scores[index][:, own] * scale, weights[:, own])
        self._ubatch_start += head.ne[1]
        return True

    def _read(self, tensor: int, index: int) -> NDArray[np.float32]:
        """One token's row for each head, from a tensor of shape (cells, tokens, heads)."""
        head = TensorHead.from_address(tensor)
        rows = np.empty((head.ne[2], head.ne[0]), _FLOAT_TYPES[head.type])
        for number, row in enumerate(rows):
            offset = (index - self._ubatch_start) * head.nb[1] + number * head.nb[2]
            self._api.ggml_backend_tensor_get(tensor, row.ctypes.data, offset, row.nbytes)
        return rows.astype(np.float32, copy=False)
