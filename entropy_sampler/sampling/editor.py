"""Reads a text as it is written, and sends it back to where a loop or a cliché began."""

from collections import Counter

from entropy_sampler.sampling.cliches import ClicheFilter
from entropy_sampler.sampling.loops import LoopGuard
from entropy_sampler.sampling.vocabulary import Vocabulary
from entropy_sampler.text.trail import Trail

MOST_HELD_TOKENS = 32
_TRIES_AT_A_PLACE = 8


class Editor:
    """Unlike a ban, it only discourages tokens and gives up in the end, so it never ends a text."""

    def __init__(
        self, vocab: Vocabulary, guard: LoopGuard | None, cliches: ClicheFilter | None
    ) -> None:
        self.at_risk = 0
        """How many of the last tokens it may yet want back."""
        self._vocab = vocab
        self._guard = guard
        self._critics = [critic for critic in (guard, cliches) if critic]
        self._trail = Trail()
        self._rejected: dict[int, set[int]] = {}  # By the end of the word before.
        self._tries: Counter[int] = Counter()

    def read(self, token: int, piece: bytes, held: int) -> int:
        """Reads the newest token, and returns how many of the last `held` to take back."""
        trail = self._trail
        trail.push(token, piece)
        self.at_risk = min(len(trail) - trail.start_of_character(len(trail)), MOST_HELD_TOKENS)
        for critic in self._critics:
            start, objects = critic.review(trail)
            if start is None:
                continue
            count = min(len(trail) - trail.place_of(start), held, MOST_HELD_TOKENS)
            self.at_risk, place = max(self.at_risk, count), len(trail) - count
            if objects and count and self._tries[place] < _TRIES_AT_A_PLACE:
                self._tries[place] += 1
                self._rejected.setdefault(trail.end_of_word_before(place), set()).add(
                    trail.tokens[place]
                )
                if critic is self._guard:
                    self._guard.broke_loop_at(trail, place)
                return count
        return 0

    def read_end(self, held: int) -> int:
        """The same when the text is about to end, which completes its last word."""
        count = self.read(0, b" ", held + 1)
        self._trail.take_back(1)
        return max(0, count - 1)

    def take_back(self, count: int) -> None:
        self._trail.take_back(count)
        end = len(self._trail.words)
        self._rejected = {at: ids for at, ids in self._rejected.items() if at <= end}
        self.at_risk = max(0, self.at_risk - count)

    def discouraged(self) -> set[int]:
        """The tokens that should come next only if nothing else can."""
        found = self._rejected.get(self._trail.end_of_word_before(len(self._trail)), set())
        if self._guard:
            found = found | self._guard.discouraged(self._trail)
        # Ending the text is no way out, and would gain the probability that the others lose.
        return found and found | self._vocab.end_tokens
