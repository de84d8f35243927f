"""Finds banned phrases in streamed text, whatever their case, typography or tokenization."""

import codecs
from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache

from entropy_sampler.text.folding import (
    forms_of_character,
    forms_of_phrase,
    is_attached,
    plain_form,
)


@dataclass(frozen=True, slots=True)
class Scan:
    """The matcher's state after a token. Positions are token indices."""

    partials: tuple[tuple[int, str], ...] = ()
    """Each suffix of the text that a phrase starts with, and its position. Oldest first."""
    unfinished: bytes = b""
    """Incomplete UTF-8."""
    unfinished_from: int = 0
    found_at: int | None = None
    """Where a phrase that the token completed began."""

    @property
    def open_from(self) -> int | None:
        """The first token that may yet turn out to start a phrase."""
        if self.partials:
            return self.partials[0][0]
        return self.unfinished_from if self.unfinished else None


class Phrases:
    """Bisects a sorted list, so a character costs a few comparisons even with many phrases."""

    def __init__(self, phrases: tuple[str, ...]) -> None:
        self._sorted = _folded(phrases)

    def __bool__(self) -> bool:
        return bool(self._sorted)

    def mentions(self, name: str) -> bool:
        """Whether any phrase contains this control token's name."""
        folded = "".join(map(plain_form, name))
        return any(folded in phrase for phrase in self._sorted)

    def advance(self, scan: Scan, piece: bytes, position: int) -> Scan:
        data = scan.unfinished + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        partials = list(scan.partials)
        start = scan.unfinished_from if scan.unfinished else position
        for character in text:
            grown: list[tuple[int, str]] = []
            for form in forms_of_character(character):
                found_at, open_ones = self._read(form, partials, start)
                if found_at is not None:
                    return Scan(found_at=found_at)
                grown += open_ones
            partials, start = sorted(set(grown)), position
        return Scan(tuple(partials), data[used:], start)

    def _read(
        self, form: str, partials: list[tuple[int, str]], start: int
    ) -> tuple[int | None, list[tuple[int, str]]]:
        """Reads one character. No phrase begins or ends between a letter and its accent."""
        for i, letter in enumerate(form):
            may_begin = i == 0 or not is_attached(letter)
            may_end = i + 1 == len(form) or not is_attached(form[i + 1])
            grown = [(at, seen + letter) for at, seen in partials]
            grown += [(start, letter)] if may_begin else []
            partials = []
            for at, seen in grown:
                index = bisect_left(self._sorted, seen)
                if index < len(self._sorted) and self._sorted[index].startswith(seen):
                    if may_end and self._sorted[index] == seen:
                        return at, []
                    partials.append((at, seen))
        return None, partials


@lru_cache(maxsize=4)
def _folded(phrases: tuple[str, ...]) -> list[str]:
    return sorted({form for phrase in phrases for form in forms_of_phrase(phrase) if form})
