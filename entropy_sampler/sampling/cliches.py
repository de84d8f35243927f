"""Detects a profile's over-used words, names and phrases as they are generated."""

import random
import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from itertools import islice

from entropy_sampler.text.profile import Profile
from entropy_sampler.text.vocabulary import Vocabulary, text_of
from entropy_sampler.text.word_history import WordHistory, plain_words

_CONTRACTION = re.compile(rb"n(?:'t?|\xe2\x80\x99t?)\Z")  # "won't" does not contain the word "won".


class ClicheFilter:
    """Rejects a profile's entry with probability `strength`, unless the prompt contains it."""

    def __init__(
        self, profile: Profile, strength: float, prompt: Sequence[int], vocab: Vocabulary, seed: str
    ) -> None:
        self._profile = profile
        self._strength = strength
        self._prompt = prompt
        self._vocab = vocab
        self._random = random.Random(seed)

    def review(self, history: WordHistory) -> tuple[int | None, bool]:
        """The offset at which an entry may be starting, if any, and whether to rewind to it."""
        words, entries, max_words = history.words, self._profile.entries, self._profile.max_words
        # An entry is complete once the space after it is there.
        end = words.find(" ", history.offset_of(len(history) - 1)) + 1
        while end and not _CONTRACTION.search(history.written[-8:]):
            for start in reversed([*islice(history.word_starts(end), max_words)]):
                if self._rejects(words, start, end):
                    return start, True
            end = words.find(" ", end) + 1
        for start in reversed([*islice(history.word_starts(), max_words)]):
            index = bisect_left(entries, words[start:])
            if index < len(entries) and entries[index].startswith(words[start:]):
                return start, False
        return None, False

    def _rejects(self, words: str, start: int, end: int) -> bool:
        entry = words[start:end]
        if not self._profile.holds(entry) or entry in self._prompt_words:
            return False
        if entry in self._profile.plain_names and words.find(entry, 0, start + 1) >= 0:
            return False  # A character who has been given a name keeps it.
        return self._random.random() < self._strength

    @cached_property
    def _prompt_words(self) -> str:
        return plain_words(text_of(self._vocab, self._prompt))
