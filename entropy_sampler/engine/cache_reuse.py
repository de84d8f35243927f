"""Compares a cached sequence with a prompt from which a client has cut some spans."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MAX_SPANS = 16


class Removals(NamedTuple):
    spans: list[tuple[int, int]]
    """Each is counted in the sequence as the removals before it leave it."""
    matched: int
    """How many of the prompt's first tokens the sequence then starts with."""


def shared_length(one: NDArray[np.int32], other: NDArray[np.int32]) -> int:
    size = min(len(one), len(other))
    differences = np.flatnonzero(one[:size] != other[:size])
    return int(differences[0]) if len(differences) else size


def plan_removals(cached: NDArray[np.int32], wanted: NDArray[np.int32], shortest: int) -> Removals:
    """The spans to remove from `cached`, each followed by a run of `shortest` tokens or more."""
    matched = read = shared_length(cached, wanted)
    haystack, needle = _as_text(cached), _as_text(wanted)
    spans: list[tuple[int, int]] = []
    # The first cell has to stay, since models rest their attention on it.
    while matched and len(spans) < _MAX_SPANS:
        found, length = _longest_start(needle[matched:], haystack[read:])
        if length < shortest:
            break
        spans.append((matched, matched + found))
        matched, read = matched + length, read + found + length
    return Removals(spans, matched)


def _longest_start(needle: str, haystack: str) -> tuple[int, int]:
    """Where the longest start of `needle` that `haystack` holds is, and its length."""
    length = bisect_left(range(len(needle)), True, key=lambda n: needle[: n + 1] not in haystack)
    return haystack.find(needle[:length]), length


def _as_text(tokens: NDArray[np.int32]) -> str:
    """One character a token, so that Python's linear-time substring search applies."""
    return "".join(map(chr, tokens.tolist()))
