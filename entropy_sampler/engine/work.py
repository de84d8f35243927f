"""What a strategy asks of the engine. It yields one of these, and is sent rows."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from entropy_sampler.engine.branches import Branch, BranchPool
from entropy_sampler.sampling.rows import Row


@dataclass(slots=True)
class Round:
    """One token for each branch, all in one decode. Answered with a row for each."""

    moves: list[tuple[Branch, int]]

    @property
    def pool(self) -> BranchPool:
        return self.moves[0][0].pool

    @property
    def remaining(self) -> int:
        return len(self.moves)


@dataclass(slots=True)
class Prefill:
    """Brings `branch` up to `tokens`, in slices. Answered with the last token's row."""

    branch: Branch
    tokens: Sequence[int]
    on_slice: Callable[[int], None]
    """Called with the branch's length after each slice but the last."""
    on_row: Callable[[int, Row], None] | None = None
    """Called with the position and row of each token but the last."""

    @property
    def pool(self) -> BranchPool:
        return self.branch.pool

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.branch.length


Work = Round | Prefill

T = TypeVar("T")
# The rows are views that die at the next decode: reduce or copy them before yielding again.
Strategy = Generator[Work, list[Row], T]
