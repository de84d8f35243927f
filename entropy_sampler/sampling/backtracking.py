"""Watches a completion as it is generated, and rewinds it to where a loop or a cliché began."""

from collections import Counter

from entropy_sampler.sampling.cliches import ClicheFilter
from entropy_sampler.sampling.loops import LoopGuard
from entropy_sampler.text.vocabulary import Vocabulary
from entropy_sampler.text.word_history import WordHistory

MAX_HELD_TOKENS = 32
_MAX_TRIES_PER_POSITION = 8


class Backtracker:
    """Unlike a ban, it only penalises tokens and eventually gives up, so it never gets stuck."""

    def __init__(
        self, vocab: Vocabulary, guard: LoopGuard | None, cliches: ClicheFilter | None
    ) -> None:
        self.at_risk = 0
        """How many of the last tokens may still be rewound."""
        self._vocab = vocab
        self._guard = guard
        self._cliches = cliches
        self._history = WordHistory()
        self._rejected: dict[int, set[int]] = {}  # By the offset at which the previous word ends.
        self._tries: Counter[int] = Counter()

    def read(self, token: int, piece: bytes, held: int) -> int:
        """Takes the newest token, and returns how many of the last `held` tokens to rewind."""
        history = self._history
        history.push(token, piece)
        self.at_risk = min(len(history) - history.start_of_character(len(history)), MAX_HELD_TOKENS)
        for detector in [each for each in (self._guard, self._cliches) if each]:
            start, rejects = detector.review(history)
            if start is None:
                continue
            count = min(len(history) - history.position_of(start), held, MAX_HELD_TOKENS)
            self.at_risk, position = max(self.at_risk, count), len(history) - count
            if rejects and count and self._tries[position] < _MAX_TRIES_PER_POSITION:
                self._tries[position] += 1
                offset = history.end_of_word_before(position)
                self._rejected.setdefault(offset, set()).add(history.tokens[position])
                if self._guard and detector is self._guard:
                    self._guard.record_break(history, position)
                return count
        return 0

    def read_end(self, held: int) -> int:
        """Like `read`, for the end of the completion, which completes its last word."""
        count = self.read(0, b" ", held + 1)
        self._history.rewind(1)
        return max(0, count - 1)

    def rewind(self, count: int) -> None:
        self._history.rewind(count)
        end = len(self._history.words)
        self._rejected = {at: ids for at, ids in self._rejected.items() if at <= end}
        self.at_risk = max(0, self.at_risk - count)

    def discouraged(self) -> set[int]:
        """The tokens that should come next only if nothing else can."""
        found = self._rejected.get(self._history.end_of_word_before(len(self._history)), set())
        if self._guard:
            found = found | self._guard.discouraged(self._history)
        # Penalise end tokens too, or they would gain the probability that the others lose.
        return found and found | self._vocab.end_tokens
