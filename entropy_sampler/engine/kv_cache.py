"""Tracks a context's KV cache: its sequence ids, and an exact count of the cells in use."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from entropy_sampler.events import Attention
from llama_capi import Context, StateError

_REWIND_TOKENS = 64  # More than are ever held back or decoded ahead.


@dataclass(slots=True, eq=False, repr=False)
class _Cell:
    """One decoded token. Cells form a tree, as forks share them in libllama's cache."""

    token: int
    parent: "_Cell | None"
    references: int = 1
    attention: Attention | None = None


class KvCache:
    """Leases sequence ids, and counts the cells that the sequences use.

    Copying or removing a sequence takes time for each of its cells. So a released id keeps the
    cells that leased sequences still hold, and a later fork of those copies only what is new.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self.used_cells = 0
        self.leased: set[KvSequence] = set()
        self._empty_ids = list(reversed(range(context.n_seq_max)))
        self._released: dict[int, _Cell] = {}  # The last cell that each keeps. Oldest first.

    @property
    def free_ids(self) -> list[int]:
        return [*self._released, *self._empty_ids]

    @property
    def free_cells(self) -> int:
        return self.context.n_ctx - self.used_cells

    def trim_windows(self) -> bool:
        """Frees the cells that sliding windows have passed, and returns whether there were any."""
        trimmed = [self.context.trim_window(each.seq_id, _REWIND_TOKENS) for each in self.leased]
        return any(trimmed)

    def lease(self) -> "KvSequence":
        """An empty sequence."""
        if not self._empty_ids:
            self._empty(next(iter(self._released)))
        return KvSequence(self, self._empty_ids.pop())

    def _lease_for(self, source: "KvSequence") -> tuple["KvSequence", int]:
        """A sequence for a copy of `source`, and how many of those cells its id already has."""
        ids = {last: seq_id for seq_id, last in self._released.items()}
        for cell in source._cells_back_to(0) if ids else ():
            if cell in ids:
                del self._released[ids[cell]]
                return KvSequence(self, ids[cell]), self.context.positions(ids[cell]).stop
        return self.lease(), 0

    def _release(self, sequence: "KvSequence") -> None:
        self.leased.remove(sequence)
        context, seq_id = self.context, sequence.seq_id
        can_keep = context.can_copy_tail and not context.closed
        # A failed decode can leave cells that we have not recorded.
        if sequence._last and can_keep and context.positions(seq_id).stop == sequence.length:
            self._released[seq_id] = sequence._last
        else:
            self._empty(seq_id)

    def _trim_released(self) -> None:
        """Takes from the released ids the cells that no leased sequence holds any more."""
        for seq_id, last in [pair for pair in self._released.items() if not pair[1].references]:
            kept, count = last.parent, 1
            while kept and not kept.references:
                kept, count = kept.parent, count + 1
            if kept and not self.context.closed:
                self.context.remove_sequence(seq_id, self.context.positions(seq_id).stop - count)
                self._released[seq_id] = kept
            else:
                self._empty(seq_id)

    def _empty(self, seq_id: int) -> None:
        if not self.context.closed:
            self.context.remove_sequence(seq_id)
        self._released.pop(seq_id, None)
        self._empty_ids.append(seq_id)


class KvSequence:
    """One sequence in the cache. `release` returns its id, and the cells that only it holds."""

    def __init__(self, cache: KvCache, seq_id: int) -> None:
        self.seq_id = seq_id
        self.length = 0
        self.cache = cache
        self.shifted_from: int | None = None
        """The first position whose cell was shifted, and so differs from a fresh prefill's."""
        self._last: _Cell | None = None
        cache.leased.add(self)

    def append(self, token: int, attention: Attention | None = None) -> None:
        """Records that `token` was decoded into this sequence."""
        self._last = _Cell(token, self._last, attention=attention)
        self.length += 1
        self.cache.used_cells += 1

    def restore(self, tokens: list[int], state: memoryview) -> None:
        """Fills an empty sequence with the saved state of `tokens`."""
        self.cache.context.restore_sequence(self.seq_id, state)
        if self.cache.context.positions(self.seq_id).stop != len(tokens):
            raise StateError("the state is not that of its tokens")
        for token in tokens:
            self.append(token)

    def tokens(self, start: int = 0) -> list[int]:
        """Its tokens from position `start` on."""
        return [cell.token for cell in self._cells_back_to(start)][::-1]

    def attention_at(self, position: int) -> Attention | None:
        """The attention statistics of the token there, if they were measured."""
        cell = self._cell_at(position)
        return cell.attention if cell else None

    def fork(self) -> "KvSequence":
        fork, start = self.cache._lease_for(self)
        if start < self.length:
            self.cache.context.copy_sequence(self.seq_id, fork.seq_id, start)
        fork.length, fork._last, fork.shifted_from = self.length, self._last, self.shifted_from
        if self._last is not None:
            self._last.references += 1
        return fork

    def can_keep(self, length: int) -> bool:
        """Whether decoding can go on from the first `length` tokens."""
        if length == self.length:
            return True
        # A recurrent state holds only its last position, and a sliding-window cache may have
        # recycled cells that the shorter sequence would attend to.
        context = self.cache.context
        oldest = context.positions(self.seq_id).start
        return oldest == 0 or 0 < context.model.sliding_window <= length - oldest

    def truncate(self, length: int) -> bool:
        """Keeps the first `length` tokens. False, with no change, if the model cannot."""
        if length == self.length:
            return True
        if not (self.can_keep(length) and self.cache.context.remove_sequence(self.seq_id, length)):
            return False
        self._set_last(self._cell_at(length - 1), length)
        return True

    def cut(self, count: int) -> None:
        """Drops its last `count` tokens, where the caller knows that the model can."""
        if not self.truncate(self.length - count):
            self.release()
            raise StateError("the cache could not drop tokens that were decoded in advance")

    def shares_cell(self, other: "KvSequence", position: int) -> bool:
        return position < other.length and self._cell_at(position) is other._cell_at(position)

    def can_shift(self, stop: int) -> bool:
        """Whether decoding could continue after the cells from `stop` on were shifted down."""
        context = self.cache.context
        if not context.can_shift or stop >= self.length:
            return False
        oldest = context.positions(self.seq_id).start
        return oldest == 0 or 0 < context.model.sliding_window < self.length - max(oldest, stop)

    def remove_span(self, start: int, stop: int) -> bool:
        """Drops the tokens from `start` up to `stop`, and shifts the rest down.

        Returns False, with no change, if the model cannot, or another sequence shares the rest.
        """
        moving = list(self._cells_back_to(stop))
        if not self.can_shift(stop) or any(cell.references > 1 for cell in moving):
            return False
        for seq_id in list(self.cache._released):  # A cell moves for every id that has it.
            self.cache._empty(seq_id)
        self.cache.context.remove_span(self.seq_id, start, stop)
        dropped, moving[-1].parent = moving[-1].parent, self._cell_at(start - 1)
        self._move_reference(dropped, moving[-1].parent)
        self.length -= stop - start
        self.shifted_from = start if self.shifted_from is None else min(start, self.shifted_from)
        return True

    def release(self) -> None:
        if self in self.cache.leased:
            self.cache._release(self)
            self._set_last(None, 0)

    def clear(self) -> None:
        if not self.cache.context.closed:
            self.cache.context.remove_sequence(self.seq_id)
        self._set_last(None, 0)

    def _cells_back_to(self, start: int) -> Iterator[_Cell]:
        cell = self._last
        for _ in range(self.length - max(0, start)):
            assert cell is not None
            yield cell
            cell = cell.parent

    def _cell_at(self, position: int) -> _Cell | None:
        cell = self._last
        for _ in range(self.length - 1 - position):
            cell = cell and cell.parent
        return cell

    def _set_last(self, last: _Cell | None, length: int) -> None:
        self._move_reference(self._last, last)
        self.cache._trim_released()
        self._last, self.length = last, length
        if length <= (self.shifted_from or 0):
            self.shifted_from = None

    def _move_reference(self, old: _Cell | None, new: _Cell | None) -> None:
        """Moves one reference from `old` to `new`, and frees the cells that have none left."""
        if new is not None:
            new.references += 1
        while old is not None:
            old.references -= 1
            if old.references:
                break
            self.cache.used_cells -= 1
            old = old.parent


def count_cells(sequences: Iterable[KvSequence]) -> int:
    """The cells that these sequences use, each counted once."""
    seen: set[_Cell] = set()
    for sequence in sequences:
        cell = sequence._last
        while cell is not None and cell not in seen:
            seen.add(cell)
            cell = cell.parent
    return len(seen)
