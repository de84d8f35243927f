"""What a job asks the scheduler to decode. It yields one of these, and is sent rows of logits."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from entropy_sampler.engine.kv_cache import KvCache, KvSequence
from entropy_sampler.sampling.rows import Row

Chain = tuple[KvSequence, Sequence[int]]
"""Tokens to append to one sequence, in order."""


@dataclass(slots=True)
class Decode:
    """Tokens for several sequences, all in one batch. The job receives a row for each token."""

    chains: list[Chain]

    @property
    def cache(self) -> KvCache:
        return self.chains[0][0].cache

    @property
    def remaining(self) -> int:
        return sum(len(tokens) for _, tokens in self.chains)


@dataclass(slots=True)
class Prefill:
    """Extends `sequence` to `tokens`, in chunks. The job receives the last token's row."""

    sequence: KvSequence
    tokens: Sequence[int]
    on_chunk: Callable[[int], None] | None = None
    """Called with the sequence's length after each chunk but the last."""
    on_row: Callable[[int, Row], None] | None = None
    """Called with the position and row of each token but the last."""

    @property
    def cache(self) -> KvCache:
        return self.sequence.cache

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.sequence.length


Work = Decode | Prefill

T = TypeVar("T")
Decoding = Generator[Work, list[Row], T]
"""A computation that needs decodes, and returns a T.

The rows that it is sent are views that the next decode overwrites, so it must use or copy them
before it yields again.
"""


def batched(parts: Sequence[Decoding[None]]) -> Decoding[None]:
    """Runs several computations on one model together, so that they share their decodes.

    They are resumed in the order given, and a prefill goes alone.
    """
    if len(parts) == 1:
        return (yield from parts[0])
    waiting: dict[Decoding[None], Work] = {}

    def resume(part: Decoding[None], rows: Any) -> None:
        try:
            waiting[part] = part.send(rows)
        except StopIteration:
            waiting.pop(part, None)

    try:
        for part in parts:
            resume(part, None)
        while waiting:
            decodes = {part: work for part, work in waiting.items() if isinstance(work, Decode)}
            if prefilling := next((part for part in waiting if part not in decodes), None):
                resume(prefilling, (yield waiting[prefilling]))
                continue
            chains = [chain for work in decodes.values() for chain in work.chains]
            rows = iter((yield Decode(chains)))
            for part, work in decodes.items():
                resume(part, list(islice(rows, work.remaining)))
    finally:
        for part in parts:
            part.close()
