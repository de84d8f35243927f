"""Finds banned phrases in a text as it is written, in any case, typography and tokens."""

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
    """The state after some token. Places are indices of tokens."""

    partials: tuple[tuple[int, str], ...] = ()
    """Each ending of the text that a phrase starts with, and where it began. Oldest first."""
    unfinished: bytes = b""
    """Part of a character."""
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
    """A sorted list and bisection: a character costs a few comparisons, however many there are."""

    def __init__(self, phrases: tuple[str, ...]) -> None:
        self._sorted = _folded(phrases)

    def __bool__(self) -> bool:
        return bool(self._sorted)

    def mention(self, name: str) -> bool:
        """Whether a phrase has this name of a control token in it."""
        folded = "".join(map(plain_form, name))
        return any(folded in phrase for phrase in self._sorted)

    def advance(self, scan: Scan, piece: bytes, place: int) -> Scan:
        data = scan.unfinished + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        partials = list(scan.partials)
        start = scan.unfinished_from if scan.unfinished else place
        for character in text:
            grown: list[tuple[int, str]] = []
            for form in forms_of_character(character):
                found_at, open_ones = self._read(form, partials, start)
                if found_at is not None:
                    return Scan(found_at=found_at)
                grown += open_ones
            partials, start = sorted(set(grown)), place
        return Scan(tuple(partials), data[used:], start)

    def _read(
        self, form: str, partials: list[tuple[int, str]], start: int
    ) -> tuple[int | None, list[tuple[int, str]]]:
        """Reads one character. No phrase begins or ends between a letter and its accent."""
        for position, letter in enumerate(form):
            may_begin = position == 0 or not is_attached(letter)
            may_end = position + 1 == len(form) or not is_attached(form[position + 1])
            grown = [(at, seen + letter) for at, seen in partials] + [(start, letter)] * may_begin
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
