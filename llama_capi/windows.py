"""Many sequences in a sliding-window cache that has room for a few windows.

libllama sizes that cache by `n_seq_max`, and takes only lower ids in a batch. Its cache can hold
higher ones, so the low ids serve as seats, to which sequences move when they are decoded.
"""

import ctypes
from collections.abc import Collection
from itertools import count

from llama_capi.batch import Batch
from llama_capi.declarations import STATE_WINDOW_ONLY
from llama_capi.errors import StateError
from llama_capi.model import Model


class SharedWindows:
    SPARE_IDS = 2

    def __init__(self, model: Model, context: int, sequences: int, seats: int) -> None:
        model.library.require("a small window cache", "llama_state_seq_get_data_ext")
        self.ids = list(range(sequences + 1))
        """libllama's id for each sequence, and last for one of our own."""
        self._api = api = model.library.api
        self._log = model.library.log
        self._context = context
        self._memory = api.llama_get_memory(context)
        self._batch = Batch(api.llama_n_batch(context))
        self._seats = seats
        self._helper = sequences
        self._free_id = sequences + 1
        self._last_used = [0] * len(self.ids)
        self._clock = count(1)

    def seated(self, batch: Batch) -> Batch:
        """The same batch under libllama's ids."""
        self.seat(set(batch.sequences))
        self._batch.clear()
        for token, position, sequence, wants_logits in batch:
            self._batch.add(token, position, self.ids[sequence], logits=bool(wants_logits))
        return self._batch

    def seat(self, sequences: Collection[int]) -> None:
        if len(sequences) > self._seats:
            raise ValueError(f"a batch may have {self._seats} sequences, not {len(sequences)}")
        for sequence in sequences:
            self._last_used[sequence] = next(self._clock)
            if self.ids[sequence] >= self._seats:
                leaving = min(
                    (other for other in self._seated() if other not in sequences),
                    key=lambda other: (not self._is_empty(other), self._last_used[other]),
                )
                self._move(leaving)
                self._move(sequence)

    def offer_seat(self, sequence: int) -> None:
        """Gives an empty sequence an empty seat, if there is one, which moves no cells."""
        if self.ids[sequence] >= self._seats:
            other = next(filter(self._is_empty, self._seated()), sequence)
            self.ids[sequence], self.ids[other] = self.ids[other], self.ids[sequence]

    def trim(self, sequence: int, start: int, stop: int) -> None:
        """Frees the window's cells before `start`, and keeps those of the other layers.

        libllama recycles only cells that one sequence holds, and has no call for this. But
        restoring a window's state first empties the window, so a state of one cell is restored,
        and the cells from `start` on are tagged again.
        """
        api, memory, context = self._api, self._memory, self._context
        self.seat({self._helper})
        own, helper = self.ids[sequence], self.ids[self._helper]
        with self._log.capturing():
            try:
                api.llama_memory_seq_cp(memory, own, helper, stop - 1, -1)
                size = api.llama_state_seq_get_size_ext(context, helper, STATE_WINDOW_ONLY)
                state = ctypes.create_string_buffer(size)
                if not api.llama_state_seq_get_data_ext(
                    context, state, size, helper, STATE_WINDOW_ONLY
                ):
                    raise StateError(f"cannot trim the window: {self._log.take_errors()}")
                api.llama_memory_seq_cp(memory, own, helper, start, stop - 1)
                # With no free cell this fails, after it has emptied the window all the same.
                api.llama_state_seq_set_data_ext(context, state, size, own, STATE_WINDOW_ONLY)
                self._log.take_errors()
                api.llama_memory_seq_rm(memory, own, start, -1)
                api.llama_memory_seq_cp(memory, helper, own, -1, -1)
            finally:
                api.llama_memory_seq_rm(memory, helper, -1, -1)

    def _seated(self) -> list[int]:
        return [sequence for sequence, own in enumerate(self.ids) if own < self._seats]

    def _is_empty(self, sequence: int) -> bool:
        return bool(self._api.llama_memory_seq_pos_max(self._memory, self.ids[sequence]) < 0)

    def _move(self, sequence: int) -> None:
        """Moves it to the free id, which frees its own."""
        if not self._is_empty(sequence):
            self._api.llama_memory_seq_cp(self._memory, self.ids[sequence], self._free_id, -1, -1)
            self._api.llama_memory_seq_rm(self._memory, self.ids[sequence], -1, -1)
        self.ids[sequence], self._free_id = self._free_id, self.ids[sequence]
