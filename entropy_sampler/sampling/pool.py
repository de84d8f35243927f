"""The tokens that remain as the sampler chain runs, like llama.cpp's `llama_token_data_array`."""

import math

import numpy as np

from entropy_sampler.sampling.rows import Floats, Row, Tokens, log_sum_exp, top_tokens

_SMALLEST_SCALE = 1e-6
_LARGEST_LOGIT = 1e30


class DeadEndError(Exception):
    """Every token is masked."""


class Pool:
    """`row` keeps the model's own scale, and the temperature is applied when a stage reads it.

    Nothing is sorted or copied until a stage needs it.
    """

    def __init__(self, row: Row) -> None:
        self.row = row
        self.temperature = 1.0
        self.generated = 0
        """How many tokens the completion has before this one."""
        self._owns_row = False
        self._tokens: Tokens | None = None  # None is the whole row.

    @property
    def is_unfiltered(self) -> bool:
        return self._tokens is None

    @property
    def scale(self) -> float:
        """What logits are divided by: the temperature, or 1 if that is 0 (greedy)."""
        return max(self.temperature, _SMALLEST_SCALE) if self.temperature > 0 else 1.0

    @property
    def peak(self) -> float:
        """The largest remaining logit."""
        peak = float(self.row.max() if self._tokens is None else self.row[self._tokens[0]])
        if peak == -math.inf:
            raise DeadEndError
        if not math.isfinite(peak):
            raise FloatingPointError
        return peak

    @property
    def tokens(self) -> Tokens:
        """Likeliest first."""
        if self._tokens is None:
            self.keep_top(len(self.row))
        assert self._tokens is not None
        return self._tokens

    def logits(self) -> Floats:
        """The logits of `tokens` minus the largest, before the temperature."""
        logits = self.row[self.tokens].astype(np.float64)
        logits -= logits[0]
        return logits

    def log_probabilities(self) -> Floats:
        """The log-probabilities of `tokens` at the temperature, renormalised."""
        scaled = self.logits() / self.scale
        return scaled - math.log(np.exp(scaled).sum())

    def log_normaliser(self) -> float:
        """Subtract this from `row / scale` for log-probabilities over the whole vocabulary."""
        return log_sum_exp(self.row, self.peak, self.scale)

    def set_row(self, row: Row) -> None:
        """Replaces the whole row with one that we may write to."""
        self.row, self._owns_row = row, True

    def set_logits(self, tokens: Tokens, logits: Floats) -> None:
        if not self._owns_row:
            self.set_row(self.row.copy())
        clipped = logits.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        self.row[tokens] = np.where(np.isinf(logits), logits, clipped)
        if self._tokens is not None:
            self._tokens = self._tokens[(-self.row[self._tokens]).argsort(kind="stable")]

    def keep(self, tokens: Tokens) -> None:
        """`tokens` must be a subset of the current ones, likeliest first."""
        self._tokens = tokens

    def keep_top(self, count: int) -> None:
        if self._tokens is None:
            self.peak  # noqa: B018 - raises if the row is all masked, or has a NaN
            self._tokens = top_tokens(self.row, count)
        else:
            self._tokens = self._tokens[:count]

    def keep_from(self, floor: float, at_least: int = 1) -> None:
        """Keeps the tokens whose logit in `row` is at least `floor`."""
        logits = self.row if self._tokens is None else self.row[self._tokens]
        floor = max(floor, -2 * _LARGEST_LOGIT)
        self.keep_top(max(1, at_least, int(np.count_nonzero(logits >= floor))))
