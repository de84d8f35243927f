"""Scores a candidate by the logits that follow it."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import numpy as np

from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import GenerationError
from entropy_sampler.sampling.rows import Row, future_entropy


@dataclass(frozen=True, slots=True)
class FutureScore:
    measure: Callable[[Row], float]
    """Gives H, from 0 to 1, for the row after a candidate."""
    bound: float
    """H is capped at this, which lets a search skip candidates that cannot win."""


def custom_score(function: Callable[[Row], float], settings: Settings) -> FutureScore:
    """Wraps the caller's `future_score`, and checks its range, on which the search relies."""

    def measure(row: Row) -> float:
        value = function(row.copy())  # The next decode overwrites the row itself.
        if not (isinstance(value, Real | np.bool_) and 0 <= float(value) <= 1):
            raise GenerationError(
                f"future_score must return a number from 0 to 1, not {reprlib.repr(value)}."
            )
        return float(value)

    return FutureScore(measure, settings.entropy_ceiling)


def entropy_score(settings: Settings) -> FutureScore:
    """The published score: the normalised entropy of the likeliest next tokens."""
    return FutureScore(
        lambda row: future_entropy(row, settings.top_n_future)[0], settings.entropy_ceiling
    )
