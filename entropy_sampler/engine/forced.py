"""Tells whether a grammar left the model any other text to write."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from llama_capi import Vocab

if TYPE_CHECKING:
    from entropy_sampler.grammar.constraint import Constraint


def was_forced(constraint: "Constraint", vocab: Vocab, tail: Sequence[int]) -> bool:
    """Whether the bytes of `tail[0]` had to come. `tail` is what the grammar accepted last."""
    constraint.take_back(len(tail))
    is_forced = _must_follow(constraint, vocab, vocab.piece(tail[0], special=True))
    for token in tail:
        constraint.accept(token)
    return is_forced


def _must_follow(constraint: "Constraint", vocab: Vocab, text: bytes) -> bool:
    # It goes by the shortest tokens, since a choice may lie inside a longer one.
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
