"""Sequence ids as leases, and an exact count of the cache cells that they hold."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from llama_capi import Context, StateError


@dataclass(slots=True, eq=False, repr=False)
class _Cell:
    """One decoded token. Cells form a tree, as forks share them in libllama's cache."""

    token: int
    parent: "_Cell | None"
    holders: int = 1


class KvCache:
    """Our record of a context's cache: the sequence ids on lease, and the cells in use."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.used_cells = 0
        self.free_ids = list(reversed(range(context.n_seq_max)))
        self.leased: set[Branch] = set()

    @property
    def free_cells(self) -> int:
        return self.context.n_ctx - self.used_cells

    def lease(self) -> "Branch":
        branch = Branch(self, self.free_ids.pop())
        self.leased.add(branch)
        return branch


class Branch:
    """One sequence in the cache. `release` returns its id, and the cells that only it holds."""

    def __init__(self, cache: KvCache, sequence: int) -> None:
        self.sequence = sequence
        self.length = 0
        self.cache = cache
        self._tip: _Cell | None = None

    def append(self, token: int) -> None:
        """Records that `token` was decoded into this sequence."""
        self._tip = _Cell(token, self._tip)
        self.length += 1
        self.cache.used_cells += 1

    def restore(self, tokens: list[int], state: memoryview) -> None:
        """Fills an empty branch with the saved state of `tokens`."""
        self.cache.context.restore_sequence(self.sequence, state)
        if self.cache.context.positions(self.sequence).stop != len(tokens):
            raise StateError("the state is not that of its tokens")
        for token in tokens:
            self.append(token)

    def tokens(self, start: int = 0) -> list[int]:
        """Its tokens from position `start` on."""
        return [cell.token for cell in self._cells_back_to(start)][::-1]

    def fork(self) -> "Branch":
        fork = self.cache.lease()
        self.cache.context.copy_sequence(self.sequence, fork.sequence)
        fork.length, fork._tip = self.length, self._tip
        if self._tip is not None:
            self._tip.holders += 1
        return fork

    def can_keep(self, length: int) -> bool:
        """Whether decoding can go on from the first `length` tokens."""
        if length == self.length:
            return True
        # A recurrent state holds only its last position, and a sliding-window cache may have
        # recycled cells that the shorter text would look at.
        context = self.cache.context
        oldest = context.positions(self.sequence).start
        return oldest == 0 or 0 < context.model.sliding_window <= length - oldest

    def truncate(self, length: int) -> bool:
        """Keeps the first `length` tokens. False, with no change, if the model cannot."""
        if length == self.length:
            return True
        if not (
            self.can_keep(length) and self.cache.context.remove_sequence(self.sequence, length)
        ):
            return False
        tip = self._tip
        for _ in range(self.length - length):
            tip = tip and tip.parent
        self._move_tip(tip, length)
        return True

    def release(self) -> None:
        if self not in self.cache.leased:
            return
        self.cache.leased.remove(self)
        self.clear()
        self.cache.free_ids.append(self.sequence)

    def clear(self) -> None:
        if not self.cache.context.closed:
            self.cache.context.remove_sequence(self.sequence)
        self._move_tip(None, 0)

    def _cells_back_to(self, start: int) -> Iterator[_Cell]:
        cell = self._tip
        for _ in range(self.length - max(0, start)):
            assert cell is not None
            yield cell
            cell = cell.parent

    def _move_tip(self, tip: _Cell | None, length: int) -> None:
        if tip is not None:
            tip.holders += 1
        cell, self._tip, self.length = self._tip, tip, length
        while cell is not None:
            cell.holders -= 1
            if cell.holders:
                break
            self.cache.used_cells -= 1
            cell = cell.parent


def count_cells(branches: Iterable[Branch]) -> int:
    """The cells that these branches hold, each counted once."""
    seen: set[_Cell] = set()
    for branch in branches:
        cell = branch._tip
        while cell is not None and cell not in seen:
            seen.add(cell)
            cell = cell.parent
    return len(seen)
