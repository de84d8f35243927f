"""What a job asks the scheduler to decode. It yields one of these, and is sent rows of logits."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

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


def alongside(
    main: Decoding[T], others: Sequence[Decoding[None]], *, finishes_others: bool
) -> Decoding[T]:
    """Runs `main`, and puts the others' rounds into the same decodes as its own.

    Those that are unfinished when it returns are finished too, or else closed.
    """
    if not others:
        return (yield from main)
    waiting: dict[Decoding[Any], Work] = {}
    results: list[T] = []

    def resume(each: Decoding[Any], rows: Any) -> None:
        try:
            waiting[each] = each.send(rows)
        except StopIteration as stop:
            waiting.pop(each, None)
            results.extend([stop.value] * (each is main))

    try:
        for each in (*others, main):  # The last, so that no fault can come after its result.
            resume(each, None)
        while main in waiting or (waiting and finishes_others):
            lead = waiting.get(main) or next(iter(waiting.values()))
            if reader := next((e for e, w in waiting.items() if isinstance(w, Prefill)), None):
                resume(reader, (yield waiting[reader]))
                continue
            rounds = {
                e: w for e, w in waiting.items() if isinstance(w, Round) and w.cache is lead.cache
            }
            rows = iter((yield Round([c for work in rounds.values() for c in work.chains])))
            for each, work in rounds.items():
                resume(each, list(islice(rows, work.remaining)))
        return results[0]
    finally:
        for each in (*others, main):
            each.close()
