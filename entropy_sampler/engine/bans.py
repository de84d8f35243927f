"""What a transcript needs to steer around banned phrases: which tokens to forbid, and where."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from llama_capi import Vocab

if TYPE_CHECKING:
    from entropy_sampler.grammar.constraint import Constraint


@dataclass(slots=True)
class Rejected:
    """Tokens that were rejected at one position, and must not be drawn there again."""

    tokens: set[int] = field(default_factory=set)
    phrase_starts: set[int] = field(default_factory=set)
    """Those of `tokens` that only began a phrase. A grammar may allow nothing else."""
    is_reopened: bool = False
    """Whether phrase starts are allowed again, so a later token has to break the phrase."""

    def add(self, token: int, *, is_phrase_start: bool) -> None:
        self.tokens.add(token)
        if is_phrase_start:
            self.phrase_starts.add(token)

    def reopen(self) -> bool:
        """Allows the phrase starts again. Returns False if there are none."""
        if not self.phrase_starts:
            return False
        self.tokens, self.phrase_starts = self.tokens - self.phrase_starts, set()
        self.is_reopened = True
        return True


def was_forced(constraint: "Constraint", vocab: Vocab, tail: Sequence[int]) -> bool:
    """Whether the grammar allowed no other text than `tail[0]`. It accepted `tail` last."""
    constraint.rewind(len(tail))
    is_forced = _must_follow(constraint, vocab, vocab.piece(tail[0], special=True))
    for token in tail:
        constraint.accept(token)
    return is_forced


def _must_follow(constraint: "Constraint", vocab: Vocab, text: bytes) -> bool:
    # Step by the shortest tokens, since the grammar may branch inside a longer one.
    path: list[int] = []
    while text:
        steps = []
        mask = constraint.allowed_after(path) if path else constraint.allowed()
        for token in np.flatnonzero(mask).tolist():
            piece = vocab.piece(token, special=True)
            if piece and text.startswith(piece):
                steps.append((len(piece), token))
            elif not piece.startswith(text):
                return False
        if not steps:
            break
        length, token = min(steps)
        path, text = [*path, token], text[length:]
    return True
