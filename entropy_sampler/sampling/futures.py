"""What a candidate's future is worth, judged by the row of logits that follows it."""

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
    """No future is worth more than this, which lets a search skip candidates that cannot win."""

    def worth(self, measured: float) -> float:
        return min(measured, self.bound)


def own_score(function: Callable[[Row], float], settings: Settings) -> FutureScore:
    """A caller's score. Its values are checked, since the lazy search relies on their range."""

    def measure(row: Row) -> float:
        value = function(row.copy())  # The row itself is a view that dies at the next decode.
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
