"""Entropix: the entropy and varentropy of the logits choose the filters, and may rewind a token."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from entropy_sampler.config.settings import Settings
from entropy_sampler.events import Mode
from entropy_sampler.sampling.rows import Floats, Row

MODES: dict[Mode, dict[str, float]] = {
    "argmax": {"temperature": 1.0, "top_p": 1.0, "top_k": 1, "min_p": 0.0},
    "sample": {"temperature": 0.7, "top_p": 0.9, "top_k": 50, "min_p": 0.02},
    "think": {"temperature": 0.8, "top_p": 0.95, "top_k": 100, "min_p": 0.01},
    "resample": {"temperature": 1.0, "top_p": 0.98, "top_k": 200, "min_p": 0.005},
    "adaptive": {"temperature": 0.666, "top_p": 0.9, "top_k": 27, "min_p": 0.03},
}
ADAPTIVE_DRAWS = 5
REDRAW_NOISE = 0.1

_WINDOW = 50
_WEIGHTS = 0.95 ** np.arange(_WINDOW)

Uncertainty = tuple[float, float]  # Entropy in bits, and varentropy in bits squared.


def measure_uncertainty(row: Row, peak: float) -> Uncertainty:
    shifted = np.maximum(row - np.float32(peak), -1e4)  # A masked token adds 0, not NaN.
    weights = np.exp(shifted)
    total = float(weights.sum())
    weights *= shifted
    mean = float(weights.sum()) / total
    weights *= shifted
    variance = max(0.0, float(weights.sum()) / total - mean**2)
    return (math.log(total) - mean) / math.log(2), variance / math.log(2) ** 2


def choose_mode(uncertainty: Uncertainty, settings: Settings) -> Mode:
    entropy, varentropy = uncertainty
    is_steady = varentropy < settings.entropix_varentropy_low
    if entropy < settings.entropix_entropy:
        return "argmax" if is_steady else "sample"
    if is_steady:
        return "think"
    return "resample" if varentropy > settings.entropix_varentropy_high else "adaptive"


def likeliest_of_draws(log_p: Floats, draws: int) -> Floats:
    """The log-probability that each token is the best of `draws` samples. `log_p` is sorted."""
    p = np.exp(log_p)
    from_here = np.cumsum(p[::-1])[::-1]
    rest = np.append(from_here[1:], 0.0)
    # from_here^n - rest^n, factored so that nothing cancels.
    factor = sum(from_here**i * rest ** (draws - 1 - i) for i in range(draws))
    chances: Floats = log_p + np.log(np.maximum(factor, 1e-300))
    return chances


@dataclass(frozen=True, slots=True)
class Entropix:
    recent: tuple[Uncertainty, ...] = ()
    """Newest first."""
    mode: Mode = "argmax"
    steps: int = 0
    has_inserted: bool = False
    """Whether `think_text` has been inserted since the think mode began."""
    inserting: tuple[int, ...] = ()

    def after(self, uncertainty: Uncertainty, settings: Settings) -> Self:
        recent = (uncertainty, *self.recent[: _WINDOW - 1])
        mode = self.mode
        if self.steps % settings.entropix_interval == 0 and not self.inserting:
            entropy, varentropy = np.average(recent, axis=0, weights=_WEIGHTS[: len(recent)])
            mode = choose_mode((entropy, varentropy), settings)
        has_inserted = self.has_inserted and mode == "think"
        return replace(
            self, recent=recent, mode=mode, steps=self.steps + 1, has_inserted=has_inserted
        )


class GoBack:
    """Rejects a token that leaves the model very uncertain.

    Each rejection raises `depth`, and with it the threshold, so the retries always end.
    """

    def __init__(self) -> None:
        self.depth = 0.0

    def rejects(self, uncertainty: Uncertainty, generated: int) -> bool:
        """`uncertainty` is that of the logits after the token."""
        is_lost = generated > 4 and min(uncertainty) > 5 + 2 * self.depth
        self.depth = self.depth + 1 if is_lost else max(0.0, self.depth - 0.5)
        return is_lost

    @property
    def extra_temperature(self) -> float:
        return 0.5 * self.depth
