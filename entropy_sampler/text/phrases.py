"""Finds banned phrases in a text as it is written, in any letter case and any tokens."""

import codecs
import unicodedata
from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache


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

    def advance(self, scan: Scan, piece: bytes, place: int) -> Scan:
        data = scan.unfinished + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        partials = list(scan.partials)
        start = scan.unfinished_from if scan.unfinished else place
        for character in text:
            for letter in character.casefold():
                grown = [(at, seen + letter) for at, seen in (*partials, (start, ""))]
                partials = []
                for at, seen in grown:
                    index = bisect_left(self._sorted, seen)
                    if index < len(self._sorted) and self._sorted[index].startswith(seen):
                        if self._sorted[index] == seen:
                            return Scan(found_at=at)
                        partials.append((at, seen))
            start = place
        return Scan(tuple(partials), data[used:], start)


@lru_cache(maxsize=4)
def _folded(phrases: tuple[str, ...]) -> list[str]:
    # A file may hold decomposed accents or no-break spaces where models write the usual forms.
    usual = (unicodedata.normalize("NFC", phrase).replace("\xa0", " ") for phrase in phrases)
    return sorted({phrase.casefold() for phrase in (*phrases, *usual) if phrase})
