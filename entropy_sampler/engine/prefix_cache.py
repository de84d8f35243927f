"""Keeps idle sequences, so that a prompt with the same prefix skips that part of its prefill."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from entropy_sampler.engine.cache_reuse import plan_removals, shared_length
from entropy_sampler.engine.kv_cache import KvCache, KvSequence, count_cells
from entropy_sampler.sampling.rows import Row


@dataclass(slots=True, eq=False)
class Prefix:
    sequence: KvSequence
    tokens: NDArray[np.int32]
    row: Row | None
    """The logits after its last token, if they are known."""
    expendable: bool
    salt: str

    @property
    def is_exact(self) -> bool:
        """Whether its cells equal a fresh prefill's. Shifted cells do not."""
        return self.sequence.shifted_from is None

    def is_in_any(self, others: list["Prefix"]) -> bool:
        """Whether a longer one of them can supply all its tokens."""
        size = len(self.tokens)
        return any(
            other.salt == self.salt
            and len(other.tokens) > size
            and np.array_equal(other.tokens[:size], self.tokens)
            and other.sequence.can_keep(size)
            for other in others
        )


class PrefixCache:
    """A least-recently-used cache of at most `capacity` sequences.

    A prefix matches only under the `salt` that it was inserted with.
    """

    def __init__(self, cache: KvCache, capacity: int) -> None:
        self.capacity = capacity
        self._cache = cache
        self._prefixes: list[Prefix] = []  # In eviction order.

    def __len__(self) -> int:
        return len(self._prefixes)

    @property
    def cells(self) -> int:
        """The cells that the prefixes hold. Any thread may read it."""
        return count_cells([prefix.sequence for prefix in list(self._prefixes)])

    def resize(self, capacity: int) -> None:
        while len(self._prefixes) > capacity:
            self._remove(self._victim(for_expendable=False) or self._prefixes[0])
        self.capacity = capacity

    def insert(
        self, sequence: KvSequence, row: Row | None, salt: str = "", *, expendable: bool = False
    ) -> None:
        """Caches a fork of `sequence`. Expendable prefixes are evicted before any others."""
        if not self.capacity or not sequence.length:
            return
        tokens = np.array(sequence.tokens(), dtype=np.int32)
        for prefix in self._with_salt(salt):
            if np.array_equal(prefix.tokens, tokens):
                is_less_exact = prefix.is_exact and sequence.shifted_from is not None
                if is_less_exact or (expendable and not prefix.expendable):
                    return
                row = prefix.row if row is None and prefix.is_exact else row
                self._remove(prefix)
        if len(self._prefixes) == self.capacity:
            victim = self._victim(for_expendable=expendable)
            if victim is None:
                return
            self._remove(victim)
        row = None if row is None else row.copy()
        self._add(Prefix(sequence.fork(), tokens, row, expendable, salt))

    def match_prefix(
        self, tokens: Sequence[int], salt: str = "", *, min_cache_reuse: int = 0
    ) -> tuple[KvSequence, Row | None]:
        """A new sequence with the longest cached prefix of `tokens`, and the logits on a full hit.

        With `min_cache_reuse`, cached runs of that many tokens are shifted into place. Without it,
        no shifted cell is used, so the result is that of a fresh prefill.
        """
        wanted = np.array(tokens, dtype=np.int32)
        if min_cache_reuse and self._cache.context.can_shift:
            self._reuse_by_shifting(wanted, salt, min_cache_reuse)
        usable = [
            (self._usable_length(p, wanted, is_exact=not min_cache_reuse), p)
            for p in self._with_salt(salt)
        ]
        length, prefix = max(reversed(usable), key=lambda pair: pair[0], default=(0, None))
        if prefix is None or length == 0:
            return self._cache.lease(), None
        sequence = prefix.sequence.fork()
        if not sequence.truncate(length):
            sequence.release()
            return self._cache.lease(), None
        # A short match, such as a system prompt, does not count as a use of the whole prefix.
        if 2 * length > len(prefix.tokens):
            self._prefixes.remove(prefix)
            self._add(prefix)
        return sequence, prefix.row if length == len(tokens) == len(prefix.tokens) else None

    def matched_length(self, tokens: Sequence[int], salt: str = "") -> int:
        """How many of these `match_prefix` would reuse."""
        wanted = np.array(tokens, dtype=np.int32)
        return max((self._usable_length(p, wanted) for p in self._with_salt(salt)), default=0)

    def find(self, tokens: Sequence[int]) -> Prefix | None:
        """The prefix of exactly `tokens`, if it has its logits. Do not modify it."""
        whole = (p for p in self._with_salt("") if p.row is not None and p.is_exact)
        return next((prefix for prefix in whole if np.array_equal(prefix.tokens, tokens)), None)

    def worth_saving(self) -> list[Prefix]:
        """The exact prefixes that no other one contains, newest first. Do not modify them."""
        exact = [prefix for prefix in self._prefixes if prefix.is_exact and not prefix.expendable]
        if self._cache.context.model.sliding_window:  # Only the last window of each is saved.
            return exact[::-1]
        return [prefix for prefix in reversed(exact) if not prefix.is_in_any(exact)]

    def can_free(self, count: int) -> bool:
        """Whether evicting every prefix would leave `count` free cells."""
        if self._cache.free_cells >= count:
            return True
        in_use = self._cache.leased - {prefix.sequence for prefix in self._prefixes}
        return self._cache.context.n_ctx - count_cells(in_use) >= count

    def make_room(self, count: int) -> bool:
        """Truncates or evicts prefixes until `count` cells are free. Returns whether they are."""
        while self._prefixes and (shortfall := count - self._cache.free_cells) > 0:
            prefix, free = self._prefixes[0], self._cache.free_cells
            length = prefix.sequence.length - shortfall
            if length <= 0 or not self._truncate(prefix, length) or self._cache.free_cells <= free:
                self._remove(prefix)
        return self._cache.free_cells >= count

    def remove_span(self, sequence: KvSequence, start: int, stop: int) -> bool:
        """Calls `sequence.remove_span`, once no prefix shares the cells that it will shift."""
        if not sequence.can_shift(stop):
            return False
        for prefix in [each for each in self._prefixes if each.sequence is not sequence]:
            if sequence.shares_cell(prefix.sequence, stop) and not self._truncate(prefix, stop):
                self._remove(prefix)
        return sequence.remove_span(start, stop)

    def evict(self) -> bool:
        """Evicts one prefix. Returns False if there was none."""
        if self._prefixes:
            self._remove(self._prefixes[0])
            return True
        return False

    def clear(self) -> None:
        for prefix in list(self._prefixes):
            self._remove(prefix)

    def _with_salt(self, salt: str) -> list[Prefix]:
        return [prefix for prefix in self._prefixes if prefix.salt == salt]

    def _reuse_by_shifting(self, wanted: NDArray[np.int32], salt: str, min_run: int) -> None:
        """Removes from the best-matching prefix the spans that `wanted` lacks."""
        newest_first = reversed(self._with_salt(salt))
        plans = [(plan_removals(p.tokens, wanted, min_run), p) for p in newest_first]
        if not plans:
            return
        # Among equals, the one that needs the fewest shifts.
        plan, prefix = max(plans, key=lambda pair: (pair[0].matched, -len(pair[0].spans)))
        for start, stop in plan.spans:
            if not self.remove_span(prefix.sequence, start, stop):
                return
            prefix.tokens, prefix.row = np.delete(prefix.tokens, slice(start, stop)), None

    def _truncate(self, prefix: Prefix, length: int) -> bool:
        if is_truncated := prefix.sequence.truncate(length):
            prefix.tokens, prefix.row = prefix.tokens[:length], None
        return is_truncated

    def _add(self, prefix: Prefix) -> None:
        """Adds it as the most recently used. Expendable prefixes stay at the front."""
        self._prefixes.append(prefix)
        self._prefixes.sort(key=lambda other: not other.expendable)

    def _victim(self, *, for_expendable: bool) -> Prefix | None:
        """The prefix to evict: an expendable one, one contained in another, or else the oldest.

        The oldest is not evicted to make room for an expendable one.
        """
        if self._prefixes[0].expendable:
            return self._prefixes[0]
        for prefix in self._prefixes[:-1]:
            if prefix.is_in_any(self._prefixes):
                return prefix
        return None if for_expendable else self._prefixes[0]

    def _usable_length(
        self, prefix: Prefix, wanted: NDArray[np.int32], *, is_exact: bool = True
    ) -> int:
        usable = prefix.tokens[: prefix.sequence.shifted_from] if is_exact else prefix.tokens
        length = shared_length(usable, wanted)
        has_row = prefix.row is not None and length == len(prefix.tokens)
        if 0 < length == len(wanted) and not has_row:
            length -= 1  # The last token is decoded again for its logits.
        return length if prefix.sequence.can_keep(length) else 0

    def _remove(self, prefix: Prefix) -> None:
        self._prefixes.remove(prefix)
        prefix.sequence.release()
