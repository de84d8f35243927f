"""Reads a text as it is written, and sends it back to where a loop or a cliché began."""

import copy
from collections import Counter
from typing import Self

from entropy_sampler.sampling.cliches import ClicheFilter
from entropy_sampler.sampling.loops import LoopGuard
from entropy_sampler.text.vocabulary import Vocabulary
from entropy_sampler.text.word_history import WordHistory

MAX_HELD_TOKENS = 32
_TRIES_AT_A_PLACE = 8


class Backtracker:
    """Unlike a ban, it only discourages tokens and gives up in the end, so it never ends a text."""

    def __init__(
        self, vocab: Vocabulary, guard: LoopGuard | None, cliches: ClicheFilter | None
    ) -> None:
        self.at_risk = 0
        """How many of the last tokens it may yet want back."""
        self._vocab = vocab
        self._guard = guard
        self._cliches = cliches
        self._history = WordHistory()
        self._rejected: dict[int, set[int]] = {}  # By the end of the word before.
        self._tries: Counter[int] = Counter()

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork._guard, fork._cliches = copy.copy(self._guard), self._cliches and self._cliches.fork()
        fork._history, fork._tries = self._history.fork(), self._tries.copy()
        fork._rejected = copy.deepcopy(self._rejected)
        return fork

    def read(self, token: int, piece: bytes, held: int) -> int:
        """Reads the newest token, and returns how many of the last `held` to take back."""
        history = self._history
        history.push(token, piece)
        self.at_risk = min(len(history) - history.start_of_character(len(history)), MAX_HELD_TOKENS)
        for critic in [each for each in (self._guard, self._cliches) if each]:
            start, objects = critic.review(history)
            if start is None:
                continue
            count = min(len(history) - history.place_of(start), held, MAX_HELD_TOKENS)
            self.at_risk, place = max(self.at_risk, count), len(history) - count
            if objects and count and self._tries[place] < _TRIES_AT_A_PLACE:
                self._tries[place] += 1
                self._rejected.setdefault(history.end_of_word_before(place), set()).add(
                    history.tokens[place]
                )
                if self._guard and critic is self._guard:
                    self._guard.broke_loop_at(history, place)
                return count
        return 0

    def read_end(self, held: int) -> int:
        """The same when the text is about to end, which completes its last word."""
        count = self.read(0, b" ", held + 1)
        self._history.take_back(1)
        return max(0, count - 1)

    def take_back(self, count: int) -> None:
        self._history.take_back(count)
        end = len(self._history.words)
        self._rejected = {at: ids for at, ids in self._rejected.items() if at <= end}
        self.at_risk = max(0, self.at_risk - count)

    def discouraged(self) -> set[int]:
        """The tokens that should come next only if nothing else can."""
        found = self._rejected.get(self._history.end_of_word_before(len(self._history)), set())
        if self._guard:
            found = found | self._guard.discouraged(self._history)
        # Ending the text is no way out, and would gain the probability that the others lose.
        return found and found | self._vocab.end_tokens
