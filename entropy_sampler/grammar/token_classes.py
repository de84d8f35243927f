"""Partitions a vocabulary by a grammar's token references, such as `<think>` and `!<[5-9]>`.

llguidance has token references too, but follows only one parse when a token matches two of them, or
one and some text. So it is given a virtual token, past the vocabulary's end, for each class of
tokens.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from entropy_sampler.errors import SettingsError
from entropy_sampler.grammar.expressions import Spans, Tokens
from llama_capi import Vocab

MAX_CLASSES = 64


class TokenClasses:
    """Two tokens are in the same class if no reference tells them apart."""

    def __init__(self, references: Sequence[Tokens], vocab: Vocab) -> None:
        self._size, self._ends = len(vocab), sorted(vocab.end_tokens)
        self._classes = np.zeros(self._size if references else 0, dtype=np.intp)
        self._is_referenced = np.zeros(len(self._classes), dtype=bool)
        self._examples = np.zeros(0, dtype=np.intp)
        sets = dict.fromkeys(reference.spans for reference in references)
        for number, spans in enumerate(sets):
            members = self._members(spans)
            self._is_referenced |= members
            _, self._examples, self._classes = np.unique(
                2 * self._classes + members, return_index=True, return_inverse=True
            )
            if max(number + 1, len(self._examples)) > MAX_CLASSES:
                raise SettingsError(
                    f"grammar: its token references make more than {MAX_CLASSES} sets of tokens."
                )
        self.virtual_tokens = range(self._size, self._size + len(self._examples))

    def virtual_tokens_of(self, reference: Tokens) -> list[int]:
        fits = self._members(reference.spans)[self._examples] != reference.is_negated
        if not fits.any():
            raise SettingsError("grammar: a token reference leaves out every token.")
        return [self.virtual_tokens[number] for number in np.flatnonzero(fits)]

    def ids_for(self, token: int) -> list[int]:
        """The ids that llguidance may see. As in llama.cpp, a referenced token is never text."""
        if not self.virtual_tokens or token in self._ends:
            return [token]
        virtual = self.virtual_tokens[self._classes[token]]
        return [virtual] if self._is_referenced[token] else [virtual, token]

    def real_tokens(self, mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """The mask over the real vocabulary, given one that includes the virtual tokens."""
        as_text = mask[: self._size]
        if not self.virtual_tokens:
            return as_text
        as_reference = mask[self._size :][self._classes]
        allowed: NDArray[np.bool_] = as_reference | (as_text & ~self._is_referenced)
        allowed[self._ends] = as_text[self._ends]
        return allowed

    def _members(self, spans: Spans) -> NDArray[np.bool_]:
        members = np.zeros(self._size, dtype=bool)
        for low, high in spans:
            members[low : high + 1] = True
        return members
