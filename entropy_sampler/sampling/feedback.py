"""Mirostat and adaptive-p, which adjust each draw by the probabilities of the earlier ones."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from entropy_sampler.config.settings import Settings
from entropy_sampler.sampling.pool import Pool
from entropy_sampler.sampling.rows import Floats, top_tokens

_ZIPF_SAMPLE = 100
_ADAPTIVE_WIDTH = 0.3
_ADAPTIVE_SHARPNESS = 10.0


@dataclass(frozen=True, slots=True)
class Mirostat:
    settings: Settings
    mu: float
    """The maximum surprise, in bits, for the next token."""

    def shape(self, pool: Pool) -> Floats:
        """Truncates the pool, and returns the log-weights of the draw."""
        if self.settings.mirostat == 1:
            pool.keep_top(self._zipf_count(pool))
        else:
            pool.keep_from((pool.log_normaliser() - self.mu * math.log(2)) * pool.scale)
        return pool.log_probabilities()

    def after(self, log_p: float) -> Self:
        error = -log_p / math.log(2) - self.settings.mirostat_tau
        return replace(self, mu=self.mu - self.settings.mirostat_eta * error)

    def _zipf_count(self, pool: Pool) -> int:
        """How many tokens give a surprise of `mu`, if the row follows Zipf's law."""
        logits = pool.row[top_tokens(pool.row, _ZIPF_SAMPLE)].astype(np.float64)
        gaps = -np.diff(logits) / pool.scale
        steps = np.diff(np.log(np.arange(1, len(gaps) + 2)))
        with np.errstate(all="ignore"):
            slope = (steps * gaps).sum() / (steps * steps).sum()
            spread = (slope - 1) * np.exp2(self.mu) / (1 - np.power(len(pool.row), 1 - slope))
            count = np.nan_to_num(spread ** (1 / slope), nan=1)
        return int(np.clip(count, 1, len(pool.row)))


@dataclass(frozen=True, slots=True)
class AdaptiveP:
    settings: Settings
    average: float
    """The moving average of the chosen tokens' probabilities."""

    def shape(self, pool: Pool) -> Floats:
        """The log-weights of the draw: highest at the probability that restores the average."""
        aim = min(1.0, max(0.0, 2 * self.settings.adaptive_target - self.average))
        distance = np.abs(np.exp(pool.log_probabilities()) - aim) / _ADAPTIVE_WIDTH
        weights: Floats = -_ADAPTIVE_SHARPNESS * distance**2 / (1 + distance)
        return weights

    def after(self, log_p: float) -> Self:
        decay = self.settings.adaptive_decay
        return replace(self, average=decay * self.average + (1 - decay) * math.exp(log_p))


Feedback = Mirostat | AdaptiveP


def start_feedback(settings: Settings) -> Feedback | None:
    if settings.mirostat:
        return Mirostat(settings, mu=2 * settings.mirostat_tau)
    return AdaptiveP(settings, settings.adaptive_target) if settings.adaptive_target >= 0 else None
