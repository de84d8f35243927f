"""What a job asks the scheduler to decode. It yields one of these, and is sent rows of logits."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from entropy_sampler.engine.branches import Branch, KvCache
from entropy_sampler.sampling.rows import Row

Chain = tuple[Branch, Sequence[int]]
"""Tokens to append to one branch, in order."""


@dataclass(slots=True)
class Round:
    """A chain of tokens for each branch, all in one decode. The answer has a row for each token."""

    chains: list[Chain]

    @property
    def cache(self) -> KvCache:
        return self.chains[0][0].cache

    @property
    def remaining(self) -> int:
        return sum(len(tokens) for _, tokens in self.chains)


@dataclass(slots=True)
class Prefill:
    """Brings `branch` up to `tokens`, in slices. The answer is the last token's row."""

    branch: Branch
    tokens: Sequence[int]
    on_slice: Callable[[int], None] | None = None
    """It is called with the branch's length after each slice but the last."""
    on_row: Callable[[int, Row], None] | None = None
    """It is called with the position and row of each token but the last."""

    @property
    def cache(self) -> KvCache:
        return self.branch.cache

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.branch.length


Work = Round | Prefill

T = TypeVar("T")
Decoding = Generator[Work, list[Row], T]
"""A computation that needs decodes, and returns a T.

The rows that it is sent are views that die at the next decode, so it must reduce or copy them
before it yields again.
"""
