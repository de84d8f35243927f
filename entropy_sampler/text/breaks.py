"""Finds a natural place at which to cut a sequence of tokens."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from entropy_sampler.sampling.vocabulary import Vocabulary

_TOKENS_BEFORE = 16  # A break that ends in the range may begin before it.
_SENTENCE_END = rb"(?:[.!?]|\xe3\x80\x82)(?:[\"')*_]|\xe2\x80[\x99\x9d])*"
# Best first: a paragraph, a sentence at a line's end, a sentence, a word, a character.
_BREAKS = (
    rb"\n[ \t\r]*\n",
    _SENTENCE_END + rb"\r?\n",
    _SENTENCE_END + rb"(?=\s)|\xe3\x80\x82",
    rb"\n|(?= )",
    rb"(?=[^\x80-\xbf])",
)


def next_break(tokens: Sequence[int], nearby: range, vocab: Vocabulary, turn_break: bytes) -> int:
    """The first place in `nearby` of the best kind that is there, or else its start.

    `turn_break` is a pattern for the start of a chat's turn, which is the best kind of all.
    """
    origin = max(0, nearby.start - _TOKENS_BEFORE)
    pieces = [vocab.piece(token, special=True) for token in tokens[origin : nearby.stop]]
    text, offsets = b"".join(pieces), [0, *accumulate(map(len, pieces))]
    for pattern in filter(None, (turn_break, *_BREAKS)):
        for found in re.finditer(pattern, text):
            if (place := origin + bisect_left(offsets, found.end())) in nearby:
                return place
    return nearby.start
