"""Steers a prompt's completions away from each other's first words, phrases and names."""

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
    """The tokens of all completions of one prompt, which may be generated concurrently."""

    def __init__(self) -> None:
        self.choices: defaultdict[int, dict[int, set[int]]] = defaultdict(dict)
        """For each context and token, the choices that had that token in that context."""


class Divergence:
    """One completion's view of `siblings`, in which its index is `choice`."""

    def __init__(
        self, siblings: Siblings, choice: int, prompt: Sequence[int], vocab: Vocabulary
    ) -> None:
        self._choices = siblings.choices
        self._choice = choice
        self._vocab = vocab
        self._own_tokens = set(prompt)

    def record(self, before: int, token: int, position: int) -> None:
        """Records that this completion has `token` at `position`, after `before`."""
        piece = self._vocab.piece
        self._own_tokens.add(token)
        if not _WORD_START.match(piece(token)):
            return
        contexts = [before]
        if position < _OPENING_TOKENS:
            contexts += [_OPENING] if position else [_OPENING, _FIRST]
        text, text_before = text_of(self._vocab, [token]), text_of(self._vocab, [before])
        if _NAME_START.match(text) and _IN_A_SENTENCE.search(text_before):
            contexts.append(_NAME)
        for context in contexts:
            self._choices[context].setdefault(token, set()).add(self._choice)

    def taken(self, position: int) -> set[int]:
        """The other completions' names and first words, which are easy to replace."""
        names = self._choices[_NAME].keys() - self._own_tokens
        return names if position else names | self._choices[_FIRST].keys()

    def overlap(self, before: int, candidates: Tokens, position: int) -> Floats:
        """For each candidate, how much of the other completions' wording it would repeat."""

        def is_only_theirs(context: int, token: int) -> bool:
            choices = self._choices[context].get(token, ())
            return bool(choices) and self._choice not in choices

        def overlap_of(token: int) -> float:
            # The rest of a word is not a choice.
            is_phrase = self._vocab.piece(token)[:1].isspace() and is_only_theirs(before, token)
            return is_phrase + (position < _OPENING_TOKENS and is_only_theirs(_OPENING, token))

        return np.array([overlap_of(token) for token in candidates.tolist()], dtype=np.float64)
