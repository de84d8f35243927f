"""The words, names and phrases that one model over-uses."""

import hashlib
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property

from entropy_sampler.text.word_history import plain_words


@dataclass(frozen=True)
class Profile:
    names: tuple[str, ...] = ()
    words: tuple[str, ...] = ()
    phrases: tuple[str, ...] = ()

    @cached_property
    def entries(self) -> list[str]:
        """All of them as `plain_words` gives them, sorted."""
        return sorted({*map(plain_words, (*self.names, *self.words, *self.phrases))} - {" "})

    @cached_property
    def plain_names(self) -> frozenset[str]:
        return frozenset(map(plain_words, self.names))

    @cached_property
    def max_words(self) -> int:
        return max((entry.count(" ") - 1 for entry in self.entries), default=0)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr((self.entries, sorted(self.plain_names))).encode()).hexdigest()

    def holds(self, entry: str) -> bool:
        index = bisect_left(self.entries, entry)
        return index < len(self.entries) and self.entries[index] == entry
