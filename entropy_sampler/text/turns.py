"""Chooses how many of a chat's oldest turns have to leave the prompt."""

import bisect
import math
from collections.abc import Callable

from entropy_sampler.errors import PromptTooLongError


def first_turn_to_keep(
    length_from: Callable[[int], int], first: int, last: int, *, limit: int, max_tokens: int
) -> int:
    """`length_from(turn)` is the prompt's length from that turn on. `first` is the oldest so far.

    The turn at `last` always stays.
    """

    def length(turn: int) -> float:
        try:
            return length_from(turn)
        except PromptTooLongError:
            return math.inf

    first, reply = min(first, last), min(max_tokens if max_tokens >= 0 else limit, limit // 4)
    if length(first) <= limit - reply:
        return first
    # Any cut means reading the rest again, so it is a deep one, and comes seldom.
    return bisect.bisect_left(range(last), True, first, key=lambda turn: length(turn) <= limit // 2)
