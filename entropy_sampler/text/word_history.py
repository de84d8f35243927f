"""A text as plain lower-case words, kept in step with its tokens."""

import codecs
from bisect import bisect_right
from collections.abc import Iterator

import regex

# Thai, Lao, Myanmar, Khmer, kana and Han have no spaces, so a character counts as a word.
UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
LETTER = rf"[[\p{{L}}\p{{N}}\p{{M}}]--[{UNSPACED}\p{{Variation_Selector}}]]"
"""A part of a word in any other script, for `regex.V1`."""
_UNSPACED_CHARACTER = regex.compile(f"[{UNSPACED}]")
_BETWEEN_WORDS = regex.compile(rf"[^\p{{L}}\p{{N}}{LETTER}]+", regex.V1)


def plain_words(text: str) -> str:
    """The words in lower case, with one space before, between and after them."""
    return _fold(f" {text} ")


def _fold(text: str) -> str:
    words = _BETWEEN_WORDS.sub(" ", _UNSPACED_CHARACTER.sub(r" \g<0> ", text))
    return words.replace("\u0130", "i").replace("\u0131", "i").casefold()  # Turkish has four i's.


class WordHistory:
    """`words` is as `plain_words` gives it, but has no last space while a word may go on.

    A position is the index of a token, and an offset is an index into `words`.
    """

    def __init__(self) -> None:
        self.words = " "
        self.tokens: list[int] = []
        self.written = bytearray()
        """The text as it was generated."""
        self._ends: list[tuple[int, int, bytes]] = []
        """After each token: the lengths of `words` and `written`, and any incomplete UTF-8."""

    def __len__(self) -> int:
        return len(self._ends)

    def push(self, token: int, piece: bytes) -> None:
        data = (self._ends[-1][2] if self._ends else b"") + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        folded = _fold(text)
        self.words += folded.removeprefix(" ") if self.words.endswith(" ") else folded
        self.written += piece
        self.tokens.append(token)
        self._ends.append((len(self.words), len(self.written), data[used:]))

    def rewind(self, count: int) -> None:
        del self._ends[len(self) - count :]
        del self.tokens[len(self) :]
        self.words = self.words[: self.offset_of(len(self))]
        del self.written[self._byte_of(len(self)) :]

    def offset_of(self, position: int) -> int:
        return self._ends[position - 1][0] if position else 1

    def end_of_word_before(self, position: int) -> int:
        """An offset that does not change while only spaces and punctuation are added."""
        offset = self.offset_of(position)
        return offset - (self.words[offset - 1] == " ")

    def position_of(self, offset: int) -> int:
        """The token in which the word after the space at `offset` begins."""
        return self.start_of_character(bisect_right(self._ends, offset + 1, key=lambda end: end[0]))

    def start_of_character(self, position: int) -> int:
        """`position`, or the first token of a character that is incomplete there."""
        while position and self._ends[position - 1][2]:
            position -= 1
        return position

    def word_starts(self, end: int | None = None) -> Iterator[int]:
        """The offsets of the spaces before the words up to `end`, nearest first."""
        offset = (len(self.words) if end is None else end) - 1
        while offset > 0:
            yield (offset := self.words.rfind(" ", 0, offset))

    def is_unspaced(self, start: int) -> bool:
        """Whether the word after `start` is one character of a script without spaces."""
        return bool(_UNSPACED_CHARACTER.match(self.words, start + 1))

    def text_around(self, start: int, end: int, margin: int) -> str:
        """The text of the words between two offsets, and up to `margin` more bytes of its lines."""
        first, last = (self._byte_of(self.position_of(offset)) for offset in (start, end))
        before = self.written[max(0, first - margin) : first].rpartition(b"\n")[2]
        after = self.written[last : last + margin].partition(b"\n")[0]
        return (before + self.written[first:last] + after).decode(errors="replace")

    def _byte_of(self, position: int) -> int:
        return self._ends[position - 1][1] if position else 0
