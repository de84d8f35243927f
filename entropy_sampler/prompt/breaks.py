"""Finds a natural position at which to cut a sequence of tokens."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

import regex

from entropy_sampler.text.sentences import SENTENCE_END
from entropy_sampler.text.vocabulary import Vocabulary

_TOKENS_BEFORE = 16  # A break that ends in `nearby` may begin before it.
# Best first: a paragraph, a sentence at a line's end, a sentence, a word, a character.
_BREAKS = (
    r"\n[ \t\r]*\n",
    rf"(?>{SENTENCE_END})\r?\n",
    rf"(?>{SENTENCE_END})(?=[\s\p{{East_Asian_Width=Wide}}])",
    r"\n|(?= )",
    r"(?=[^\udc80-\udcbf])",
)


def next_break(tokens: Sequence[int], nearby: range, vocab: Vocabulary, turn_break: bytes) -> int:
    """The first position in `nearby` with the best kind of break there, or else its start.

    `turn_break` is a pattern for the start of a chat turn, which is the best kind of all.
    """
    origin = max(0, nearby.start - _TOKENS_BEFORE)
    pieces = [vocab.piece(token, special=True) for token in tokens[origin : nearby.stop]]
    offsets = [0, *accumulate(map(len, pieces))]
    for offset in _break_offsets(b"".join(pieces), turn_break):
        if (position := origin + bisect_left(offsets, offset)) in nearby:
            return position
    return nearby.start


def _break_offsets(data: bytes, turn_break: bytes) -> Iterator[int]:
    if turn_break:
        yield from (found.end() for found in re.finditer(turn_break, data))
    text = data.decode(errors="surrogateescape")
    offsets = [0, *accumulate(len(each.encode(errors="surrogateescape")) for each in text)]
    for pattern in _BREAKS:
        yield from (offsets[found.end()] for found in regex.finditer(pattern, text, regex.V1))
