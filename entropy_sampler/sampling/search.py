"""Draws a candidate in proportion to score^(1/T), measuring as few futures as it can.

By Gumbel-max the winner maximises `a log p + b log min(H, ceiling) + T G`. (That is the usual
form times T, which covers T = 0 too.) With H at the ceiling it is an upper bound that needs no
decode, so candidates whose bound is already beaten are never measured.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from entropy_sampler.sampling.candidates import Candidates
from entropy_sampler.sampling.noise import Noise
from entropy_sampler.sampling.widths import WIDEST, best_width
from entropy_sampler.settings import MAX_CANDIDATES, Settings

_USUAL_TOP = 0.8  # In stories, H is spread about evenly from 0 to this.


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
        self.candidates = candidates
        self.entropies: dict[int, float] = {}
        self.mid_word: set[int] = set()
        self.winner = 0
        self.plain_winner = 0
        """The draw at alpha -1, with the same noise."""
        self.by_bound: list[int] = []
        """The candidates, highest bound first. Empty if the draw needs no H."""
        self._waiting: list[int] = []
        self._stand_ins: Mapping[int, float] = {}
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
            self.by_bound = np.argsort(-keys, kind="stable").tolist()
            self._waiting = self.by_bound
            self._best = (-math.inf, -len(candidates))

    def next_round(self, width: int, costs: Sequence[float] = ()) -> list[int]:
        """Up to `width` candidates to measure. With the `costs` of each width, those that pay."""
        waiting = [index for index in self._waiting if self.is_needed(index)]
        if costs and len(waiting) > 1:
            width = best_width(self._chances(waiting[: 2 * WIDEST]), costs[:width])
        self._waiting = waiting[width:]
        return waiting[:width]

    def is_needed(self, index: int) -> bool:
        return self._exhaustive or self.would_lead(index, 1)

    def would_lead(self, index: int, entropy: float) -> bool:
        return self._standing(index, entropy) > self._best

    def report(self, index: int, entropy: float) -> bool:
        """Records a candidate's H. True if that candidate now leads."""
        self.entropies[index] = entropy
        if not self.would_lead(index, entropy):
            return False
        self._best, self.winner = self._standing(index, entropy), index
        return True

    def reach_mid_word(self, index: int) -> float | None:
        """Notes that its word goes on. Returns the H to take, if any, in place of following it."""
        self.mid_word.add(index)
        return self._stand_ins.get(index)

    def second_opinion(self) -> Self:
        """The same draw with nothing measured, which leaves the following of words to this one."""
        other = copy.copy(self)
        other.entropies, other.mid_word, other._stand_ins = {}, set(), self.entropies
        other._best = (-math.inf, -len(self.by_bound))
        return other

    def force(self, index: int) -> None:
        """Makes this candidate the only one left to measure, whatever its bound."""
        self._waiting, self._exhaustive = [index], True

    def _chances(self, waiting: list[int]) -> list[float]:
        """That each is needed: that all those before it end up below its bound."""
        if self._exhaustive:
            return [1.0] * len(waiting)
        bases, weight = [self._bases[index] for index in waiting], self._entropy_weight
        return [
            math.prod(
                min(1, self._ceiling * math.exp((base - before) / weight) / _USUAL_TOP)
                for before in bases[:place]
            )
            for place, base in enumerate(bases)
        ]

    def _standing(self, index: int, entropy: float) -> tuple[float, int]:
        """Higher is better, and a tie goes to the likelier token."""
        key, entropy = self._bases[index], min(entropy, self._ceiling)
        if self._entropy_weight > 0:
            key += self._entropy_weight * math.log(entropy) if entropy > 0 else -math.inf
        return key, -index
