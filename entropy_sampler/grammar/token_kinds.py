"""Sorts a vocabulary by the token references of a grammar, such as `<think>` and `!<[5-9]>`.

llguidance has references too, but where a token fits two of them, or both one and some text, it
follows only one reading. So it is given a stand-in, beyond the vocabulary, for each kind of token.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from entropy_sampler.errors import SettingsError
from entropy_sampler.grammar.expressions import Spans, Tokens
from llama_capi import Vocab

MAX_KINDS = 64


class TokenKinds:
    """Tokens are of one kind if no reference tells them apart."""

    def __init__(self, references: Sequence[Tokens], vocab: Vocab) -> None:
        self._size, self._ends = len(vocab), sorted(vocab.end_tokens)
        self._kinds = np.zeros(self._size if references else 0, dtype=np.intp)
        self._is_named = np.zeros(len(self._kinds), dtype=bool)
        self._examples = np.zeros(0, dtype=np.intp)
        sets = dict.fromkeys(reference.spans for reference in references)
        for number, spans in enumerate(sets):
            members = self._members(spans)
            self._is_named |= members
            _, self._examples, self._kinds = np.unique(
                2 * self._kinds + members, return_index=True, return_inverse=True
            )
            if max(number + 1, len(self._examples)) > MAX_KINDS:
                raise SettingsError(
                    f"grammar: its token references make more than {MAX_KINDS} sets of tokens."
                )
        self.stand_ins = range(self._size, self._size + len(self._examples))

    def stand_ins_of(self, reference: Tokens) -> list[int]:
        fits = self._members(reference.spans)[self._examples] != reference.is_negated
        if not fits.any():
            raise SettingsError("grammar: a token reference leaves out every token.")
        return [self.stand_ins[kind] for kind in np.flatnonzero(fits)]

    def readings(self, token: int) -> list[int]:
        """What llguidance may read it as. As in llama.cpp, a token that is named is never text."""
        if not self.stand_ins or token in self._ends:
            return [token]
        return [self.stand_ins[self._kinds[token]], *([] if self._is_named[token] else [token])]

    def real_tokens(self, mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """The mask over the vocabulary, given one that covers the stand-ins too."""
        as_text = mask[: self._size]
        if not self.stand_ins:
            return as_text
        allowed: NDArray[np.bool_] = mask[self._size :][self._kinds] | (as_text & ~self._is_named)
        allowed[self._ends] = as_text[self._ends]
        return allowed

    def _members(self, spans: Spans) -> NDArray[np.bool_]:
        members = np.zeros(self._size, dtype=bool)
        for low, high in spans:
            members[low : high + 1] = True
        return members
