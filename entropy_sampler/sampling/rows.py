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


def future_entropy(row: Row, top_n: int) -> float:
    """H, the entropy of the `top_n` likeliest tokens, scaled to run from 0 to 1."""
    logits = _top_logits(row, top_n)
    weights = np.exp(logits)
    # The first weight is 1. Keeping it out of the sum keeps a tiny H from rounding to 0.
    rest = float(weights[1:].sum())
    entropy = math.log1p(rest) - float((weights * logits).sum()) / (1 + rest)
    return min(1.0, entropy / math.log(min(top_n, len(row))))


def collision_entropy(row: Row, top_n: int) -> float:
    """Like `future_entropy`, with -log of the chance that two draws give the same token."""
    weights = np.exp(_top_logits(row, top_n))
    return min(1.0, math.log(weights.sum() ** 2 / (weights @ weights), top_n))


def _top_logits(row: Row, count: int) -> Floats:
    """The largest logits in falling order, less the first."""
    logits: Floats = row[top_tokens(row, count)].astype(np.float64)
    if len(logits) == 0:
        raise FloatingPointError
    logits -= logits[0]
    return logits
