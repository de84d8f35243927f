"""Draws a candidate in proportion to score^(1/T), decoding as few candidates as possible.

By Gumbel-max the winner maximises `a log p + b log F + T G`, where F is the future's weight. (That
is the usual form times T, which covers T = 0 too.) With F at its ceiling it is an upper bound that
needs no decode, so candidates whose bound is already beaten are never measured.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from entropy_sampler.config.settings import Settings
from entropy_sampler.config.stages import MAX_CANDIDATES
from entropy_sampler.sampling.candidates import Candidates
from entropy_sampler.sampling.fork_width import MAX_FORK_WIDTH, best_width
from entropy_sampler.sampling.futures import FutureScore
from entropy_sampler.sampling.noise import Noise

_USUAL_MAX_WEIGHT = 0.8  # In stories, F is spread about evenly from 0 to this.


def alpha_at(settings: Settings, position: int) -> float:
    """Alpha for the generated token at `position`, counted from 0."""
    if settings.replaces_look_ahead:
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
        self._waiting: list[int] = []  # The candidates not yet taken, highest bound first.
        self.is_exhaustive = settings.exhaustive and len(candidates) <= MAX_CANDIDATES
        confident = candidates.confident(settings.confidence_threshold) if alpha > -1 else None
        self.is_gated = confident is not None

        self._future_weight = 1 - max(0.0, -alpha)
        gumbel = candidates.temperature and candidates.temperature * noise.gumbel(candidates.tokens)
        keys = candidates.logits + gumbel
        self.winner = self.plain_winner = int(keys.argmax())
        """`plain_winner` is the draw at alpha -1, with the same noise."""
        if confident is not None:
            self.winner = confident
            return
        if alpha > 0:
            keys = (1 - alpha) * candidates.logits + gumbel
            self.winner = int(keys.argmax())
        if self.is_exhaustive or (self._future_weight > 0 and len(candidates) > 1):
            self._base_keys: list[float] = keys.tolist()
            self._waiting = np.argsort(-keys, kind="stable").tolist()
            self._best = (-math.inf, -len(candidates))

    def is_needed(self, index: int) -> bool:
        """Whether this candidate could still win, and so has to be measured."""
        return self.is_exhaustive or self._rank_key(index, self.score.bound) > self._best

    @property
    def next_needed(self) -> int | None:
        """The unmeasured candidate with the highest bound, if it could still win."""
        return next(filter(self.is_needed, self._waiting), None)

    def take_next(
        self,
        width: int,
        costs: Sequence[float] = (),
        first_cost: Callable[[int], float] | None = None,
    ) -> list[int]:
        """Up to `width` candidates to decode together. Given `costs`, only as many as save time.

        `first_cost` replaces `costs` for this decode, if it will also have draft tokens.
        """
        waiting = [index for index in self._waiting if self.is_needed(index)]
        if costs and len(waiting) > 1:
            chances = self._chances_needed(waiting[: 2 * MAX_FORK_WIDTH])
            width = best_width(chances, costs[:width], first_cost)
        self._waiting = waiting[width:]
        return waiting[:width]

    def report(self, index: int, measured: float) -> bool:
        """Records a candidate's H, and returns whether that candidate is now the best."""
        self.measured[index] = measured
        if (rank_key := self._rank_key(index, self.score.weight(measured))) <= self._best:
            return False
        self._best, self.winner = rank_key, index
        return True

    def _chances_needed(self, waiting: list[int]) -> list[float]:
        """For each waiting candidate, the chance that no earlier one will rule it out."""
        if self.is_exhaustive:
            return [1.0] * len(waiting)

        def chance_to_survive(index: int, earlier: int) -> float:
            gap = self._base_keys[index] - self._base_keys[earlier]
            return min(
                1, self.score.bound * math.exp(gap / self._future_weight) / _USUAL_MAX_WEIGHT
            )

        return [
            math.prod(chance_to_survive(index, earlier) for earlier in waiting[:rank])
            for rank, index in enumerate(waiting)
        ]

    def _rank_key(self, index: int, weight: float) -> tuple[float, int]:
        """Higher is better, and a tie goes to the likelier token."""
        key = self._base_keys[index]
        if self._future_weight > 0:
            key += self._future_weight * math.log(weight) if weight > 0 else -math.inf
        return key, -index
