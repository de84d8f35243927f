"""The candidates that one model is asked to measure for a search, a round at a time."""

import math
from collections.abc import Callable, Mapping, Sequence

from entropy_sampler.sampling.search import Search
from entropy_sampler.sampling.widths import WIDEST, best_width

_USUAL_TOP = 0.8  # In stories, H is spread about evenly from 0 to this.


class Query:
    """It asks for every candidate that the search needs, or for `only` that one.

    `word_scores` has the H to take for a candidate in mid-word, in place of following the word.
    """

    def __init__(
        self,
        search: Search,
        *,
        only: int | None = None,
        word_scores: Mapping[int, float] | None = None,
    ) -> None:
        self.search = search
        self.mid_word: set[int] = set()
        """The candidates whose word turned out to go on."""
        self._is_forced = only is not None
        self._waiting = search.by_bound if only is None else [only]
        self._word_scores = word_scores or {}

    @property
    def first(self) -> int | None:
        """The candidate that the next round will start with, if any is still needed."""
        return next(filter(self.is_needed, self._waiting), None)

    def next_round(
        self,
        width: int,
        costs: Sequence[float] = (),
        first_cost: Callable[[int], float] | None = None,
    ) -> list[int]:
        """Up to `width` candidates to measure. With the `costs` of each width, those that pay.

        `first_cost` gives this round's own cost for a width, if it is to hold a draft too.
        """
        waiting = [index for index in self._waiting if self.is_needed(index)]
        if costs and len(waiting) > 1:
            width = best_width(self._chances(waiting[: 2 * WIDEST]), costs[:width], first_cost)
        self._waiting = waiting[width:]
        return waiting[:width]

    def is_needed(self, index: int) -> bool:
        return self._is_forced or self.search.is_needed(index)

    def reach_mid_word(self, index: int) -> float | None:
        """Notes that this candidate's word goes on. Returns its H, if that is already known."""
        self.mid_word.add(index)
        return self._word_scores.get(index)

    def _chances(self, waiting: list[int]) -> list[float]:
        """For each waiting candidate, the chance that it will have to be measured."""
        if self.search.is_exhaustive:
            return [1.0] * len(waiting)
        return [
            math.prod(
                min(1, self.search.worth_to_rule_out(before, index) / _USUAL_TOP)
                for before in waiting[:place]
            )
            for place, index in enumerate(waiting)
        ]
