"""The tokens for one decode."""

import ctypes
from collections.abc import Iterator
from ctypes import c_int8, c_int32, c_void_p

from llama_capi.declarations import RawBatch

_INT32_MAX = 2**31 - 1


class Batch:
    """Tokens, each with a position and a sequence. Python owns the memory, so it needs no close."""

    def __init__(self, capacity: int) -> None:
        if capacity < 1:
            raise ValueError(f"a batch's capacity must be at least 1, not {capacity}")
        self.capacity = capacity
        self._tokens = (c_int32 * capacity)()
        self._positions = (c_int32 * capacity)()
        self._sequences = (c_int32 * capacity)()
        self._wants_logits = (c_int8 * capacity)()
        first = ctypes.addressof(self._sequences)
        self.raw = RawBatch(
            token=self._tokens,
            pos=self._positions,
            n_seq_id=(c_int32 * capacity)(*[1] * capacity),
            seq_id=(c_void_p * capacity)(*range(first, first + 4 * capacity, 4)),
            logits=self._wants_logits,
        )

    def __len__(self) -> int:
        return int(self.raw.n_tokens)

    def __iter__(self) -> Iterator[tuple[int, int, int, int]]:
        """Each token, its position, its sequence, and whether its logits are wanted."""
        return zip(self.tokens, self._positions, self._sequences, self._wants_logits, strict=False)

    def add(self, token: int, position: int, sequence: int, *, logits: bool = True) -> int:
        """Appends a token and returns its index, which is the argument for `Context.logits`."""
        index = len(self)
        if index == self.capacity:
            raise ValueError(f"the batch is full: it holds {self.capacity} tokens")
        if min(token, position, sequence) < 0 or max(token, position, sequence) > _INT32_MAX:
            raise ValueError(
                f"token {token}, position {position} and sequence {sequence} must each be "
                f"from 0 to {_INT32_MAX}"
            )
        self._tokens[index] = token
        self._positions[index] = position
        self._sequences[index] = sequence
        self._wants_logits[index] = logits
        self.raw.n_tokens = index + 1
        return index

    def clear(self) -> None:
        self.raw.n_tokens = 0

    @property
    def tokens(self) -> list[int]:
        return self._tokens[: len(self)]

    @property
    def sequences(self) -> list[int]:
        return self._sequences[: len(self)]

    @property
    def wants_logits(self) -> list[int]:
        return self._wants_logits[: len(self)]
