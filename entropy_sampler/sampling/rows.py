"""Reductions of a row of logits."""

import math

import numpy as np
from numpy.typing import NDArray

Row = NDArray[np.float32]
Tokens = NDArray[np.intp]
Floats = NDArray[np.float64]

_COLUMNS = 1024
_LOWEST = float(np.finfo(np.float32).min)


def top_tokens(row: Row, count: int) -> Tokens:
    """The `count` likeliest unmasked tokens, likeliest first. Ties go to the lower id."""
    floor = _LOWEST
    if count <= _COLUMNS // 2 and len(row) >= 4 * _COLUMNS:
        # Fold the row into columns: `count` column maxima are `count` tokens, so the least of
        # them is a floor. That is several times faster than partitioning the whole row.
        maxima = row[: len(row) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS).max(axis=0)
        maxima.partition(-count)
        floor = max(floor, float(maxima[-count]))
    (tokens,) = (row >= floor).nonzero()
    return tokens[(-row[tokens]).argsort(kind="stable")[:count]]


def log_sum_exp(row: Row, peak: float, scale: float = 1.0) -> float:
    """The log of the denominator of `softmax(row / scale)`, given the row's largest logit."""
    shifted = row - np.float32(peak)
    if scale != 1:
        shifted /= np.float32(scale)
    return peak / scale + math.log(np.exp(shifted, out=shifted).sum())


def log_probabilities(row: Row, tokens: Tokens) -> Floats:
    """The log-probabilities of `tokens`, normalised over the whole row."""
    return row[tokens].astype(np.float64) - log_sum_exp(row, float(row.max()))


def future_entropy(row: Row, top_n: int) -> tuple[float, int]:
    """H, the normalised entropy of the `top_n` likeliest tokens; and the likeliest token."""
    tokens = top_tokens(row, top_n)
    if len(tokens) == 0:
        raise FloatingPointError
    logits = row[tokens].astype(np.float64)
    logits -= logits[0]
    weights = np.exp(logits)
    # The first weight is 1. Keeping it out of the sum keeps a tiny H from rounding to 0.
    rest = float(weights[1:].sum())
    entropy = math.log1p(rest) - float((weights * logits).sum()) / (1 + rest)
    return min(1.0, entropy / math.log(min(top_n, len(row)))), int(tokens[0])
