"""How many candidates to decode together, given what rounds cost and who may be needed."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

MAX_FORK_WIDTH = 8
"""A ninth candidate is needed too seldom to matter, even where rows are free."""


@dataclass(frozen=True, slots=True)
class DecodeCosts:
    """The seconds that a decode takes, at two or more rising numbers of rows."""

    rows: tuple[int, ...]
    seconds: tuple[float, ...]

    @property
    def row_seconds(self) -> float:
        """What one more row costs on average."""
        return max(0.0, (self.seconds[-1] - self.seconds[0]) / (self.rows[-1] - self.rows[0]))

    def with_dearer_rows(self, factor: float) -> "DecodeCosts":
        """Each row costs `factor` times `row_seconds` more."""
        extra, points = factor * self.row_seconds, zip(self.rows, self.seconds, strict=True)
        return DecodeCosts(self.rows, tuple(seconds + rows * extra for rows, seconds in points))

    def of(self, rows: int) -> float:
        """Straight lines join the points. Past the last, a row costs what it did on average."""
        beyond = self.row_seconds * max(0, rows - self.rows[-1])
        rows = min(max(rows, self.rows[0]), self.rows[-1])
        after = max(1, bisect_left(self.rows, rows))
        (low, high), (less, more) = (
            self.rows[after - 1 : after + 1],
            self.seconds[after - 1 : after + 1],
        )
        return (more - less) / (high - low) * (rows - low) + less + beyond


@lru_cache(maxsize=256)
def costs_by_width(costs: DecodeCosts, widest: int, texts: int) -> tuple[float, ...]:
    """From width 1 up. Texts share each decode, so they all pay if they all go wider."""
    return tuple(costs.of(width * texts) for width in range(1, widest + 1))


def best_width(
    chances: Sequence[float],
    costs: Sequence[float],
    first_cost: Callable[[int], float] | None = None,
) -> int:
    """The first round of the cheapest plan, on average, to get through the candidates.

    `chances` are of each one's being needed, and never rise. A round is decoded only if its first
    candidate is needed. `costs` are those of widths 1, 2 and so on. `first_cost` replaces them
    for the first round.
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
