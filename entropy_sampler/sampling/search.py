"""Draws a candidate in proportion to score^(1/T), measuring as few futures as it can.

By Gumbel-max the winner maximises `a log p + b log min(H, ceiling) + T G`. (That is the usual
form times T, which covers T = 0 too.) With H at the ceiling it is an upper bound that needs no
decode, so candidates whose bound is already beaten are never measured.
"""

import copy
import math
from typing import Self

import numpy as np

from entropy_sampler.sampling.candidates import Candidates
from entropy_sampler.sampling.futures import FutureScore
from entropy_sampler.sampling.noise import Noise
from entropy_sampler.settings import MAX_CANDIDATES, Settings


def alpha_at(settings: Settings, position: int) -> float:
    """Alpha for the generated token at `position`, counted from 0."""
    if settings.draws_itself:
        return -1.0
    if not settings.has_wave:
        return settings.alpha
    phase = position % settings.wave_period / settings.wave_period
    alpha = settings.alpha + settings.wave_amplitude * math.sin(2 * math.pi * phase)
    return min(1.0, max(-1.0, alpha))


class Search:
    """One draw. Once every candidate that `is_needed` has been reported, `winner` is its index."""

    def __init__(
        self,
        candidates: Candidates,
        noise: Noise,
        settings: Settings,
        alpha: float,
        score: FutureScore,
    ) -> None:
        self.candidates = candidates
        self.score = score
        self.measured: dict[int, float] = {}
        """H, for each candidate that has been reported."""
        self.by_bound: list[int] = []
        """The candidates, highest bound first. It is empty if the draw needs no H."""
        self.is_exhaustive = settings.exhaustive and len(candidates) <= MAX_CANDIDATES
        confident = candidates.confident(settings.confidence_threshold) if alpha > -1 else None
        self.is_gated = confident is not None

        self._future_weight = 1 - max(0.0, -alpha)
        luck = candidates.temperature and candidates.temperature * noise.gumbel(candidates.tokens)
        keys = candidates.logits + luck
        self.winner = self.plain_winner = int(keys.argmax())
        """`plain_winner` is the draw at alpha -1, with the same noise."""
        if confident is not None:
            self.winner = confident
            return
        if alpha > 0:
            keys = (1 - alpha) * candidates.logits + luck
            self.winner = int(keys.argmax())
        if self.is_exhaustive or (self._future_weight > 0 and len(candidates) > 1):
            self._bases: list[float] = keys.tolist()
            self.by_bound = np.argsort(-keys, kind="stable").tolist()
            self._best = (-math.inf, -len(candidates))

    def is_needed(self, index: int) -> bool:
        """Whether this candidate could still win, and so has to be measured."""
        return self.is_exhaustive or self.would_lead(index, self.score.bound)

    def would_lead(self, index: int, measured: float) -> bool:
        return self._standing(index, measured) > self._best

    def report(self, index: int, measured: float) -> bool:
        """Records a candidate's H, and returns whether that candidate now leads."""
        self.measured[index] = measured
        if not self.would_lead(index, measured):
            return False
        self._best, self.winner = self._standing(index, measured), index
        return True

    def worth_to_rule_out(self, index: int, rival: int) -> float:
        """The worth that the future of `index` needs for a later candidate to have no chance."""
        gap = self._bases[rival] - self._bases[index]
        return self.score.bound * math.exp(gap / self._future_weight)

    def restarted(self) -> Self:
        """The same draw, with nothing measured yet."""
        other = copy.copy(self)
        other.measured, other._best = {}, (-math.inf, -len(self.by_bound))
        return other

    def _standing(self, index: int, measured: float) -> tuple[float, int]:
        """Higher is better, and a tie goes to the likelier token."""
        key, worth = self._bases[index], self.score.worth(measured)
        if self._future_weight > 0:
            key += self._future_weight * math.log(worth) if worth > 0 else -math.inf
        return key, -index
