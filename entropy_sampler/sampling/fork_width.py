"""Chooses how many candidates to decode together, from the decode costs."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

MAX_FORK_WIDTH = 8
"""A ninth candidate is needed too seldom to matter, even where extra rows cost nothing."""


@dataclass(frozen=True, slots=True)
class DecodeCosts:
    """The seconds that a decode takes, at two or more increasing batch sizes."""

    rows: tuple[int, ...]
    seconds: tuple[float, ...]

    @property
    def row_seconds(self) -> float:
        """What one more row costs on average."""
        return max(0.0, (self.seconds[-1] - self.seconds[0]) / (self.rows[-1] - self.rows[0]))

    def with_slower_rows(self, factor: float) -> "DecodeCosts":
        """Each row costs `factor` times `row_seconds` more."""
        extra, points = factor * self.row_seconds, zip(self.rows, self.seconds, strict=True)
        return DecodeCosts(self.rows, tuple(seconds + rows * extra for rows, seconds in points))

    def of(self, rows: int) -> float:
        """Interpolates linearly. Past the last point, each row costs `row_seconds`."""
        beyond = self.row_seconds * max(0, rows - self.rows[-1])
        rows = min(max(rows, self.rows[0]), self.rows[-1])
        after = max(1, bisect_left(self.rows, rows))
        low, high = self.rows[after - 1 : after + 1]
        less, more = self.seconds[after - 1 : after + 1]
        return (more - less) / (high - low) * (rows - low) + less + beyond


@lru_cache(maxsize=256)
def costs_by_width(costs: DecodeCosts, max_width: int, requests: int) -> tuple[float, ...]:
    """The cost of each width from 1 up, if all the `requests` in a batch use that width."""
    return tuple(costs.of(width * requests) for width in range(1, max_width + 1))


def best_width(
    chances: Sequence[float],
    costs: Sequence[float],
    first_cost: Callable[[int], float] | None = None,
) -> int:
    """The width of the first decode, in the split of the candidates with the least expected cost.

    `chances` are the probabilities that each candidate is needed, in decreasing order. A decode
    runs only if its first candidate is needed. `costs` are those of widths 1, 2 and so on, and
    `first_cost` replaces them for the first decode.
    """
    count, width = len(chances), 0
    cost_from = [0.0] * (count + 1)
    for first in reversed(range(count)):
        if first == 0 and first_cost:
            costs = [first_cost(size) for size in range(1, min(count, len(costs)) + 1)]
        cost_from[first], width = min(
            (chances[first] * cost + cost_from[first + size], size)
            for size, cost in enumerate(costs[: count - first], start=1)
        )
    return width
