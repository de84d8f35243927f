"""How many guessed tokens to check in a decode, given the cost of rows and the rate of hits."""

from dataclasses import dataclass
from typing import NamedTuple

from entropy_sampler.sampling.widths import RoundCosts

_PRIOR_WEIGHT = 6
_MEMORY_A_GUESS = 0.98
_MEMORY_A_TOKEN = 0.997  # So that a source which was given up is tried again in time.
_LEAST_GAIN = 0.05  # The costs and the rate are too rough to act on less.


@dataclass(slots=True)
class HitRate:
    """The recent share of one source's guesses that were right."""

    prior: float
    _right: float = 0.0
    _tried: float = 0.0

    @property
    def value(self) -> float:
        return (self._right + _PRIOR_WEIGHT * self.prior) / (self._tried + _PRIOR_WEIGHT)

    def count(self, is_right: bool) -> None:
        self._right = self._right * _MEMORY_A_GUESS + is_right
        self._tried = self._tried * _MEMORY_A_GUESS + 1

    def fade(self) -> None:
        self._right *= _MEMORY_A_TOKEN
        self._tried *= _MEMORY_A_TOKEN


class Depth(NamedTuple):
    seconds: float
    """The round's cost, less the time that its right guesses are expected to save."""
    guesses: int


@dataclass(frozen=True, slots=True)
class DepthPlanner:
    """For one source of guesses. `texts` share each decode, and all pay if all go deeper."""

    costs: RoundCosts
    texts: int
    rate: float
    guess_seconds: float
    most: int

    def token_seconds(self, burden: float = 0.0) -> float | None:
        """A token's time at the best depth, plus `burden`. None if guessing does not pay."""
        plain = self._round(1, 0)
        times = (self._round(1, d) / (1 + self._kept(d)) for d in range(1, self.most + 1))
        best = min(times, default=plain) + burden
        return best if best < (1 - _LEAST_GAIN) * plain else None

    def best(self, width: int, worth: float) -> Depth:
        """For a round of `width` candidates, where each right guess is `worth` so many seconds."""
        return min(
            Depth(self._round(width, depth) - worth * self._kept(depth), depth)
            for depth in range(self.most + 1)
        )

    def _round(self, width: int, depth: int) -> float:
        return self.costs.of((width + depth) * self.texts) + depth * self.guess_seconds

    def _kept(self, depth: int) -> float:
        """A guess counts only if all before it were right too."""
        return self.rate * (1 - self.rate**depth) / (1 - self.rate)
