"""Steers the texts for one prompt away from each other's openings, phrases and names."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import regex

from entropy_sampler.sampling.rows import Floats, Tokens
from entropy_sampler.text.vocabulary import Vocabulary, text_of

_OPENING_TOKENS = 4
_WORD_START = re.compile(rb"\W*[\w\x80-\xff]")
_NAME_START = regex.compile(r" (?!I\Z)\p{Lu}")
_IN_A_SENTENCE = regex.compile(r"[\p{Ll}\p{M},]\Z")

# A token is counted under the token before it, and perhaps under one of these.
_FIRST, _OPENING, _NAME = -1, -2, -3


class Siblings:
    """What each of the texts for one prompt has written. They may be written at the same time."""

    def __init__(self) -> None:
        self.writers: defaultdict[int, dict[int, set[int]]] = defaultdict(dict)
        """For each context and token, the texts in which that token stood there."""


class Divergence:
    """One text's part in `siblings`, in which it is known as `choice`."""

    def __init__(
        self, siblings: Siblings, choice: int, prompt: Sequence[int], vocab: Vocabulary
    ) -> None:
        self._writers = siblings.writers
        self._choice = choice
        self._vocab = vocab
        self._own_tokens = set(prompt)

    def record(self, before: int, token: int, place: int) -> None:
        """Notes that this text has `token` at `place`, after `before`."""
        piece = self._vocab.piece
        self._own_tokens.add(token)
        if not _WORD_START.match(piece(token)):
            return
        contexts = [before, *[_FIRST] * (place == 0), *[_OPENING] * (place < _OPENING_TOKENS)]
        text, text_before = text_of(self._vocab, [token]), text_of(self._vocab, [before])
        if _NAME_START.match(text) and _IN_A_SENTENCE.search(text_before):
            contexts.append(_NAME)
        for context in contexts:
            self._writers[context].setdefault(token, set()).add(self._choice)

    def taken(self, place: int) -> set[int]:
        """The other texts' names, and their first words. Any other will do as well as these."""
        names = self._writers[_NAME].keys() - self._own_tokens
        return names if place else names | self._writers[_FIRST].keys()

    def overlap(self, before: int, candidates: Tokens, place: int) -> Floats:
        """For each candidate, how much of the other texts' wording it would repeat."""

        def is_only_theirs(context: int, token: int) -> bool:
            writers = self._writers[context].get(token, ())
            return bool(writers) and self._choice not in writers

        def overlap_of(token: int) -> float:
            # The rest of a word is not a choice.
            is_phrase = self._vocab.piece(token)[:1].isspace() and is_only_theirs(before, token)
            return is_phrase + (place < _OPENING_TOKENS and is_only_theirs(_OPENING, token))

        return np.array([overlap_of(token) for token in candidates.tolist()], dtype=np.float64)
