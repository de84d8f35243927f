"""Draws a candidate in proportion to score^(1/T), measuring as few futures as it can.

By Gumbel-max the winner maximises `a log p + b log min(H, ceiling) + T G`. (That is the usual
form times T, which covers T = 0 too.) With H at the ceiling it is an upper bound that needs no
decode, so candidates whose bound is already beaten are never measured.
"""

import math

import numpy as np

from entropy_sampler.sampling.candidates import Candidates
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
    """Call `next_round` and `report` until a round is empty; `winner` then indexes the draw."""

    def __init__(
        self, candidates: Candidates, noise: Noise, settings: Settings, alpha: float
    ) -> None:
        self.entropies: dict[int, float] = {}
        self.winner = 0
        self.plain_winner = 0
        """The draw at alpha -1, with the same noise."""
        self._waiting: list[int] = []
        threshold, log_p = settings.confidence_threshold, candidates.log_p
        has_gate = threshold < 1 and not settings.draws_itself
        self.is_gated = has_gate and log_p is not None and math.exp(log_p[0]) >= threshold
        if self.is_gated:
            return

        self._entropy_weight = 1 - max(0.0, -alpha)
        self._ceiling = settings.entropy_ceiling
        self._exhaustive = settings.exhaustive and len(candidates) <= MAX_CANDIDATES
        luck = candidates.temperature and candidates.temperature * noise.gumbel(candidates.tokens)
        keys = candidates.logits + luck
        self.winner = self.plain_winner = int(keys.argmax())
        if alpha > 0:
            keys = (1 - alpha) * candidates.logits + luck
            self.winner = int(keys.argmax())
        if self._exhaustive or (self._entropy_weight > 0 and len(candidates) > 1):
            self._bases: list[float] = keys.tolist()
            self._waiting = np.argsort(-keys, kind="stable")[::-1].tolist()
            self._best = (-math.inf, -len(candidates))

    def next_round(self, width: int) -> list[int]:
        """Up to `width` candidates to measure, highest bound first."""
        self._waiting = [index for index in self._waiting if self.is_needed(index)]
        return [self._waiting.pop() for _ in range(min(width, len(self._waiting)))]

    def is_needed(self, index: int) -> bool:
        return self._exhaustive or self._standing(index, self._ceiling) > self._best

    def report(self, index: int, entropy: float) -> bool:
        """Records a candidate's H. True if that candidate now leads."""
        self.entropies[index] = entropy
        standing = self._standing(index, min(entropy, self._ceiling))
        if standing <= self._best:
            return False
        self._best, self.winner = standing, index
        return True

    def _standing(self, index: int, entropy: float) -> tuple[float, int]:
        """Higher is better, and a tie goes to the likelier token."""
        key = self._bases[index]
        if self._entropy_weight > 0:
            key += self._entropy_weight * math.log(entropy) if entropy > 0 else -math.inf
        return key, -index
