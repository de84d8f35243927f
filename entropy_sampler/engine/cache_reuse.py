"""`n_cache_reuse`: finds the spans that a client cut from a prompt that is cached."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MAX_SPANS = 16


class Removals(NamedTuple):
    spans: list[tuple[int, int]]
    """The positions of each span, once the earlier spans have been removed."""
    matched: int
    """How many of the prompt's first tokens the sequence then starts with."""


def shared_length(one: NDArray[np.int32], other: NDArray[np.int32]) -> int:
    size = min(len(one), len(other))
    differences = np.flatnonzero(one[:size] != other[:size])
    return int(differences[0]) if len(differences) else size


def plan_removals(cached: NDArray[np.int32], wanted: NDArray[np.int32], min_run: int) -> Removals:
    """The spans to remove from `cached`, each followed by a run of `min_run` tokens or more."""
    matched = consumed = shared_length(cached, wanted)
    haystack, needle = _as_text(cached), _as_text(wanted)
    spans: list[tuple[int, int]] = []
    # The first cell has to stay, since it is the attention sink.
    while matched and len(spans) < _MAX_SPANS:
        found, length = _longest_prefix(needle[matched:], haystack[consumed:])
        if length < min_run:
            break
        spans.append((matched, matched + found))
        matched, consumed = matched + length, consumed + found + length
    return Removals(spans, matched)


def _longest_prefix(needle: str, haystack: str) -> tuple[int, int]:
    """The position and length of the longest prefix of `needle` that is in `haystack`."""
    length = bisect_left(range(len(needle)), True, key=lambda n: needle[: n + 1] not in haystack)
    return haystack.find(needle[:length]), length


def _as_text(tokens: NDArray[np.int32]) -> str:
    """One character per token, so that Python's linear-time substring search applies."""
    return "".join(map(chr, tokens.tolist()))
