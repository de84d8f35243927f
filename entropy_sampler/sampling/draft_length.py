"""How many draft tokens to verify in one decode, given its cost and the acceptance rate."""

from dataclasses import dataclass
from typing import NamedTuple

from entropy_sampler.sampling.fork_width import DecodeCosts

_PRIOR_WEIGHT = 6
_DECAY_PER_DRAFT_TOKEN = 0.98
_DECAY_PER_TOKEN = 0.997  # So that an abandoned source is eventually tried again.
_MIN_GAIN = 0.05  # The costs and the rate are too rough to act on less.


@dataclass(slots=True)
class AcceptanceRate:
    """The recent share of one source's draft tokens that were accepted."""

    prior: float
    _accepted: float = 0.0
    _tried: float = 0.0

    @property
    def value(self) -> float:
        return (self._accepted + _PRIOR_WEIGHT * self.prior) / (self._tried + _PRIOR_WEIGHT)

    def count(self, is_accepted: bool) -> None:
        self._accepted = self._accepted * _DECAY_PER_DRAFT_TOKEN + is_accepted
        self._tried = self._tried * _DECAY_PER_DRAFT_TOKEN + 1

    def decay(self) -> None:
        self._accepted *= _DECAY_PER_TOKEN
        self._tried *= _DECAY_PER_TOKEN


class DraftLength(NamedTuple):
    seconds: float
    """The decode's cost, less the time that its accepted tokens are expected to save."""
    tokens: int


@dataclass(frozen=True, slots=True)
class DraftCosts:
    """What drafts from one source cost and save."""

    costs: DecodeCosts
    sequences: int
    """How many sequences share each decode. All are assumed to draft alike."""
    rate: float
    draft_seconds: float
    """The time to make one draft token."""
    max_tokens: int

    def token_seconds(self, extra: float = 0.0) -> float | None:
        """A token's time at the best draft length, plus `extra`. None if drafting does not pay."""
        plain = self._seconds(1, 0)
        lengths = range(1, self.max_tokens + 1)
        times = (self._seconds(1, length) / (1 + self._accepted(length)) for length in lengths)
        best = min(times, default=plain) + extra
        return best if best < (1 - _MIN_GAIN) * plain else None

    def best_length(self, fork_width: int, saving: float) -> DraftLength:
        """For a decode of `fork_width` candidates. An accepted token saves `saving` seconds."""
        return min(
            DraftLength(self._seconds(fork_width, length) - saving * self._accepted(length), length)
            for length in range(self.max_tokens + 1)
        )

    def _seconds(self, fork_width: int, length: int) -> float:
        return self.costs.of((fork_width + length) * self.sequences) + length * self.draft_seconds

    def _accepted(self, length: int) -> float:
        """The expected number. A draft token counts only if all before it were accepted too."""
        return self.rate * (1 - self.rate**length) / (1 - self.rate)
