"""A text being written: the tokens that may still be taken back, and the one way to rewind."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from entropy_sampler.events import Step
from entropy_sampler.sampling.logprobs import Scored
from entropy_sampler.sampling.selector import State
from entropy_sampler.settings import Settings
from entropy_sampler.text.phrases import Phrases, Scan
from llama_capi import Vocab

if TYPE_CHECKING:
    from entropy_sampler.grammar.constraint import Constraint

_TRIES_AT_A_PLACE = 32
_FURTHER_TOKENS = 4
_REWINDS_WITHOUT_PROGRESS = 256


@dataclass(frozen=True, slots=True)
class Written:
    """A token, and the sampler's state after it."""

    step: Step
    scored: Scored | None
    state: State
    scan: Scan


class Draft:
    def __init__(self, prompt: list[int], settings: Settings, vocab: Vocab, start: State) -> None:
        self.tokens = array("q", prompt)  # NumPy reads it far faster than a list.
        self.rewinds = 0
        self.is_stuck = False
        """Masks and bans left no way on, within the bounds on rewinding."""
        self.constraint: Constraint | None = None
        if settings.grammar or settings.json_schema:
            from entropy_sampler.grammar import constraint

            self.constraint = constraint.Constraint(settings, vocab)
        self._vocab = vocab
        self._phrases = Phrases(settings.banned_strings)
        self._margin = _FURTHER_TOKENS if self._phrases else int(settings.go_back)
        self._held: list[Written] = []
        self._committed = (start, Scan())
        self._forbidden: dict[int, set[int]] = {}
        self._rewinds_at_progress = 0

    @property
    def state(self) -> State:
        return self._held[-1].state if self._held else self._committed[0]

    @property
    def settled(self) -> int:
        """How many of the tokens no rewind can reach."""
        return len(self.tokens) - len(self._held)

    @property
    def forbidden(self) -> set[int]:
        """The tokens that may not come next."""
        return self._forbidden.get(len(self.tokens), set())

    def append(self, step: Step, scored: Scored | None, state: State) -> bool:
        """False if the token completed a banned phrase, which has then been taken back."""
        scan = self._scan
        if self._phrases:
            scan = self._phrases.advance(scan, self._vocab.piece(step.token_id), len(self.tokens))
        self.tokens.append(step.token_id)
        self._held.append(Written(step, scored, state, scan))
        if self.constraint is not None:
            self.constraint.accept(step.token_id)
        if scan.found_at is None:
            return True
        # An earlier rewind can revive a phrase whose opening has been sent since.
        self._forbid(max(scan.found_at, self.settled))
        while len(self.forbidden) >= _TRIES_AT_A_PLACE and self._held:
            self._forbid(len(self.tokens) - 1)
        return False

    def back_out(self) -> None:
        """No token may come next, so the one before has to go."""
        if self._held:
            self._forbid(len(self.tokens) - 1)
        else:
            self.is_stuck = True

    def rewind(self, length: int) -> None:
        """Goes back to `length` tokens. Penalties and the wave follow, since they read `tokens`."""
        count = len(self.tokens) - length
        del self.tokens[length:], self._held[len(self._held) - count :]
        self._forbidden = {at: tokens for at, tokens in self._forbidden.items() if at <= length}
        if self.constraint is not None:
            self.constraint.take_back(count)
        self.rewinds += 1
        self.is_stuck = self.rewinds - self._rewinds_at_progress >= _REWINDS_WITHOUT_PROGRESS

    def commit(self, *, final: bool = False) -> Iterator[Written]:
        """Yields the tokens that can no longer be taken back."""
        open_from = self._scan.open_from
        at_risk = 0 if open_from is None else len(self.tokens) - open_from
        while len(self._held) > (0 if final else at_risk + self._margin):
            self._forbidden.pop(self.settled, None)
            written = self._held.pop(0)
            self._committed = (written.state, written.scan)
            self._rewinds_at_progress = self.rewinds
            yield written

    def drop_held(self) -> None:
        """For a text that ended at a stop string."""
        del self.tokens[self.settled :]
        self._held.clear()

    @property
    def _scan(self) -> Scan:
        return self._held[-1].scan if self._held else self._committed[1]

    def _forbid(self, place: int) -> None:
        token = self.tokens[place]
        self.rewind(place)
        self._forbidden.setdefault(place, set()).add(token)
