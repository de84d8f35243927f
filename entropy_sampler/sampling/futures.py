"""What a candidate's future is worth, judged by the row of logits that follows it."""

from collections.abc import Callable
from dataclasses import dataclass

from entropy_sampler.sampling.rows import Row, future_entropy
from entropy_sampler.settings import Settings


@dataclass(frozen=True, slots=True)
class FutureScore:
    measure: Callable[[Row], float]
    """Gives H, from 0 to 1, for the row after a candidate."""
    bound: float
    """No future is worth more than this, which lets a search skip candidates that cannot win."""

    def worth(self, measured: float) -> float:
        return min(measured, self.bound)


def entropy_score(settings: Settings) -> FutureScore:
    """The published score: the normalised entropy of the likeliest next tokens."""
    return FutureScore(
        lambda row: future_entropy(row, settings.top_n_future)[0], settings.entropy_ceiling
    )
