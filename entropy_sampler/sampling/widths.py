"""How many candidates to decode together, given what rounds cost and who may be needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

WIDEST = 8
"""A ninth candidate is needed too seldom to matter, even where rows are free."""


@dataclass(frozen=True, slots=True)
class RoundCosts:
    """The seconds that a decode takes, at two or more rising numbers of rows."""

    rows: tuple[int, ...]
    seconds: tuple[float, ...]

    def of(self, rows: int) -> float:
        """Straight lines join the points. Past the last, a row costs what it did on average."""
        per_row = (self.seconds[-1] - self.seconds[0]) / (self.rows[-1] - self.rows[0])
        beyond = max(0.0, per_row) * max(0, rows - self.rows[-1])
        return float(np.interp(rows, self.rows, self.seconds)) + beyond


@lru_cache(maxsize=256)
def costs_by_width(costs: RoundCosts, widest: int, texts: int) -> tuple[float, ...]:
    """From width 1 up. Texts share each decode, so they all pay if they all go wider."""
    return tuple(costs.of(width * texts) for width in range(1, widest + 1))


def best_width(chances: Sequence[float], costs: Sequence[float]) -> int:
    """The first round of the cheapest plan, on average, to get through the candidates.

    `chances` are of each one's being needed, and never rise. A round is decoded only if its first
    candidate is needed. `costs` are those of widths 1, 2 and so on.
    """
    count, width = len(chances), 0
    cost_from = [0.0] * (count + 1)
    for first in reversed(range(count)):
        cost_from[first], width = min(
            (chances[first] * cost + cost_from[first + size], size)
            for size, cost in enumerate(costs[: count - first], start=1)
        )
    return width
