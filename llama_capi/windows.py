"""Runs many sequences in a sliding-window KV cache that is sized for only a few.

libllama sizes that cache by `n_seq_max`, and accepts only lower sequence ids in a batch. The cache
itself can hold higher ids. So the low ids act as slots, and a sequence is moved into a slot to be
decoded.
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

    def __init__(self, model: Model, context: int, sequences: int, slots: int) -> None:
        model.library.require("a small window cache", "llama_state_seq_get_data_ext")
        self.ids = list(range(sequences + 1))
        """libllama's id for each sequence. The last entry is for the scratch sequence."""
        self._api = api = model.library.api
        self._log = model.library.log
        self._context = context
        self._memory = api.llama_get_memory(context)
        self._batch = Batch(api.llama_n_batch(context))
        self._slots = slots
        self._scratch = sequences
        self._free_id = sequences + 1
        self._last_used = [0] * len(self.ids)
        self._clock = count(1)

    def remap(self, batch: Batch) -> Batch:
        """A copy of the batch that uses libllama's ids, with each sequence moved into a slot."""
        self.assign_slots(set(batch.sequences))
        self._batch.clear()
        for token, position, sequence, wants_logits in batch:
            self._batch.add(token, position, self.ids[sequence], logits=bool(wants_logits))
        return self._batch

    def assign_slots(self, sequences: Collection[int]) -> None:
        if len(sequences) > self._slots:
            raise ValueError(f"a batch may have {self._slots} sequences, not {len(sequences)}")
        for sequence in sequences:
            self._last_used[sequence] = next(self._clock)
            if self.ids[sequence] >= self._slots:
                evicted = min(
                    (other for other in self._in_slots() if other not in sequences),
                    key=lambda other: (not self._is_empty(other), self._last_used[other]),
                )
                self._move(evicted)
                self._move(sequence)

    def offer_slot(self, sequence: int) -> None:
        """Gives an empty sequence an empty slot, if there is one. This moves no cells."""
        if self.ids[sequence] >= self._slots:
            other = next(filter(self._is_empty, self._in_slots()), sequence)
            self.ids[sequence], self.ids[other] = self.ids[other], self.ids[sequence]

    def trim(self, sequence: int, start: int, stop: int) -> None:
        """Frees the sliding-window layers' cells before `start`, and keeps the other layers' cells.

        libllama reuses only unshared cells, and has no call for this. But restoring a window's
        state clears the window first. So this restores a one-cell state, and then copies the cells
        from `start` on back from the scratch sequence.
        """
        api, memory, context = self._api, self._memory, self._context
        self.assign_slots({self._scratch})
        seq_id, scratch = self.ids[sequence], self.ids[self._scratch]
        with self._log.capturing():
            try:
                api.llama_memory_seq_cp(memory, seq_id, scratch, stop - 1, -1)
                size = api.llama_state_seq_get_size_ext(context, scratch, STATE_WINDOW_ONLY)
                state = ctypes.create_string_buffer(size)
                if not api.llama_state_seq_get_data_ext(
                    context, state, size, scratch, STATE_WINDOW_ONLY
                ):
                    raise StateError(f"cannot trim the window: {self._log.take_errors()}")
                api.llama_memory_seq_cp(memory, seq_id, scratch, start, stop - 1)
                # This fails if no cell is free, but still clears the window.
                api.llama_state_seq_set_data_ext(context, state, size, seq_id, STATE_WINDOW_ONLY)
                self._log.take_errors()
                api.llama_memory_seq_rm(memory, seq_id, start, -1)
                api.llama_memory_seq_cp(memory, scratch, seq_id, -1, -1)
            finally:
                api.llama_memory_seq_rm(memory, scratch, -1, -1)

    def _in_slots(self) -> list[int]:
        return [sequence for sequence, seq_id in enumerate(self.ids) if seq_id < self._slots]

    def _is_empty(self, sequence: int) -> bool:
        return bool(self._api.llama_memory_seq_pos_max(self._memory, self.ids[sequence]) < 0)

    def _move(self, sequence: int) -> None:
        """Moves the sequence to the free id. Its old id becomes the free one."""
        if not self._is_empty(sequence):
            self._api.llama_memory_seq_cp(self._memory, self.ids[sequence], self._free_id, -1, -1)
            self._api.llama_memory_seq_rm(self._memory, self.ids[sequence], -1, -1)
        self.ids[sequence], self._free_id = self._free_id, self.ids[sequence]
