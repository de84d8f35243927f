"""A prompt and its text so far, with the tokens that may still be taken back."""

import copy
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.forced import was_forced
from entropy_sampler.engine.phases import Phase, Phases
from entropy_sampler.events import Step
from entropy_sampler.prompt.layout import PromptLayout
from entropy_sampler.sampling.backtracking import Backtracker
from entropy_sampler.sampling.logprobs import Scored
from entropy_sampler.sampling.selector import State
from entropy_sampler.text.phrases import Phrases, Scan
from llama_capi import Vocab

if TYPE_CHECKING:
    from entropy_sampler.grammar.constraint import Constraint

_TRIES_AT_A_PLACE = 32
_FURTHER_TOKENS = 4
_FURTHER_TOKENS_IN_A_GRAMMAR = 32  # Its last choice may lie well before a phrase.
_REWINDS_WITHOUT_PROGRESS = 256


@dataclass(frozen=True, slots=True)
class GeneratedToken:
    """A token that was drawn, the bytes that it adds, and the sampler's state after it."""

    step: Step
    piece: bytes
    scored: Scored | None
    state: State
    is_prompt: bool = False
    """Whether it only wrote the healed end of the prompt again."""
    is_answer: bool = True
    """Whether stop strings apply to it. They do not to reasoning or a tool call."""


class _Place(NamedTuple):
    """All that a rewind restores: what stood after one token."""

    state: State
    scan: Scan
    phase: Phase
    edited: int
    """How many tokens the editor has read."""
    owed: bytes
    healed: int
    """How many tokens only wrote the healed end of the prompt again."""


@dataclass(slots=True)
class _Tried:
    """What was taken back at one place."""

    forbidden: set[int] = field(default_factory=set)
    openers: set[int] = field(default_factory=set)
    """Those of `forbidden` that only began a phrase, and under a grammar may be the only way on."""
    is_reopened: bool = False
    """Whether the openers were allowed again, so that a phrase has to be left further on."""


class Transcript:
    """The last few tokens are held, so that a ban or the editor can take them back unseen."""

    def __init__(
        self,
        prompt: list[int],
        settings: Settings,
        vocab: Vocab,
        start: State,
        layout: PromptLayout,
        backtracker: Backtracker | None = None,
    ) -> None:
        self.tokens = array("q", prompt)  # NumPy reads it far faster than a list.
        """What the model sees: the prompt and the text, less what the window has dropped."""
        self.generated = 0
        """The text's length in tokens, held ones included."""
        self.draws = 0
        """How many tokens were ever appended. It never goes back, so each draw has new noise."""
        self.rewinds = 0
        self.can_rewind = settings.rewinds
        self.ends_in_last_draw = False
        """Whether the token that was drawn last is still there."""
        self.is_stuck = False
        """Whether masks and bans left no way on, within the bounds on rewinding."""
        healed, reply = layout.healing.text, layout.reply
        has_grammar = settings.has_grammar or reply.must_call
        self._phases = Phases(reply, settings, vocab, must_answer=has_grammar and bool(healed))
        self._constraint: Constraint | None = None
        if has_grammar:
            from entropy_sampler.grammar import constraint

            is_answering = self._phases.start.part == "answer"
            self._constraint = constraint.Constraint(
                settings,
                vocab,
                prefill="" if reply.must_call else reply.answer_so_far,
                healed=healed.decode() if is_answering else "",
                header=reply.reasoning.answer_header
                if reply.reasoning and not is_answering
                else "",
                tools=reply.tools,
            )
        self._backtracker = backtracker
        self._partial_tokens = layout.healing.partial_tokens
        self._vocab = vocab
        self._phrases = Phrases(settings.banned_strings)
        self._margin = _FURTHER_TOKENS if self._phrases else int(settings.go_back)
        self._bans_in_grammar = bool(self._phrases) and has_grammar
        if self._bans_in_grammar:
            self._margin = _FURTHER_TOKENS_IN_A_GRAMMAR
        self._held: list[tuple[GeneratedToken, _Place]] = []
        self._last_committed = _Place(start, Scan(), self._phases.start, 0, healed, 0)
        self._tried: dict[int, _Tried] = {}  # By place in the text.
        self._furthest = _FURTHER_TOKENS
        self._rewinds_at_progress = 0

    def fork(self) -> Self:
        """An independent copy, with the state of the sampler, the grammar, bans and backtracking.

        It shares the compiled grammar and the lists of phrases, and has nothing in the KV cache.
        """
        fork = copy.copy(self)
        fork.tokens, fork._held, fork._tried = (
            self.tokens[:],
            self._held[:],
            copy.deepcopy(self._tried),
        )
        fork._constraint = self._constraint and self._constraint.fork()
        fork._backtracker = self._backtracker and self._backtracker.fork()
        return fork

    @property
    def state(self) -> State:
        return self._place.state

    @property
    def constraint(self) -> "Constraint | None":
        """The grammar, once the answer has begun."""
        return self._constraint if self._place.phase.is_in_answer else None

    @property
    def is_plain(self) -> bool:
        """Whether the next token is sampled plainly.

        Reasoning and tool calls are, and so is the choice of how to split healed whitespace.
        """
        return self._phases.is_plain(self._place.phase) or (
            self.owed != b" " and self.owed[-1:].isspace()
        )

    @property
    def committed(self) -> int:
        """How many of `tokens` no rewind can reach."""
        return len(self.tokens) - len(self._held)

    @property
    def forbidden(self) -> set[int]:
        """The tokens that were tried here and taken back, and may not come next."""
        return self._tried[self.generated].forbidden if self.generated in self._tried else set()

    @property
    def discouraged(self) -> set[int]:
        """The tokens that the editor wants next only if nothing else can come."""
        return self._backtracker.discouraged() if self._backtracker and not self.is_plain else set()

    @property
    def new_tokens(self) -> int:
        """`generated`, less the tokens that only wrote the healed end of the prompt again."""
        return self.generated - self._place.healed

    @property
    def owed(self) -> bytes:
        """What token healing took from the prompt, and has yet to be written again."""
        return self._place.owed

    def piece_of(self, token: int) -> bytes:
        """What the token would add to the text."""
        piece = self._vocab.piece(token, special=token in self._phases.shown_tokens)
        return b"" if self.owed.startswith(piece) else piece.removeprefix(self.owed)

    def healing_mask(self) -> NDArray[np.bool_]:
        """The tokens that start with `owed`, or write a part of it."""
        mask = np.zeros(len(self._vocab), dtype=bool)
        mask[self._vocab.tokens_starting_with(self.owed) + self._parts_of_owed] = True
        return mask

    def allowed(self) -> NDArray[np.bool_] | None:
        """The mask of the tokens that may come next, or None if all may."""
        mask = self._phases.allowed(self._place.phase, self._constraint)
        if not self.owed or self._place.phase.forced:
            return mask
        return self.healing_mask() if mask is None else mask & self.healing_mask()

    def append(self, generated: GeneratedToken) -> bool:
        """Returns False if the token completed a phrase or a loop, which is then taken back."""
        before, token, scan = self._place, generated.step.token_id, Scan()
        phase = self._phases.after(before.phase, token)
        is_prose = self._phases.is_prose(before.phase, phase)
        if self._phrases and is_prose:
            scan = self._phrases.advance(before.scan, self._read_by_bans(generated), self.generated)
        piece = self._vocab.piece(token)
        is_prompt = bool(piece) and before.owed.startswith(piece)
        owed = before.owed.removeprefix(piece) if is_prompt else b""
        is_answer = self._phases.is_answer(before.phase, phase)
        place = _Place(
            generated.state, scan, phase, before.edited + is_prose, owed, before.healed + is_prompt
        )
        self.tokens.append(token)
        self._held.append((replace(generated, is_prompt=is_prompt, is_answer=is_answer), place))
        self.generated, self.draws, self.ends_in_last_draw = (
            self.generated + 1,
            self.draws + 1,
            True,
        )
        if self._constraint is not None:
            for back in range(before.phase.answered - phase.answered, 0):
                self._constraint.accept(self.tokens[back])
        backtracker = self._backtracker if is_prose else None
        unwanted = backtracker.read(token, generated.piece, self._editable) if backtracker else 0
        if scan.found_at is None:
            return not self._revise(unwanted)
        # An earlier rewind can revive a phrase whose opening has been sent since.
        self._leave_phrase(min(self.generated - scan.found_at, len(self._held)))
        while len(self.forbidden) >= _TRIES_AT_A_PLACE and self._retreat():
            pass
        return False

    def revise_ending(self) -> bool:
        """Takes back a last word that the editor rejects, and returns whether it did."""
        backtracker = None if self.is_plain else self._backtracker
        return self._revise(backtracker.read_end(self._editable) if backtracker else 0)

    def back_out(self) -> None:
        """Goes back to try another way, since no token may come next."""
        if not self._retreat():
            self.is_stuck = True

    def rewind(self, count: int) -> None:
        """`remove`, in order to draw again. Too many without progress leave the text stuck."""
        self.remove(count)
        self.rewinds += 1
        self.is_stuck = self.rewinds - self._rewinds_at_progress >= _REWINDS_WITHOUT_PROGRESS

    def remove(self, count: int) -> None:
        """Takes back the last `count` tokens, which must be held, and all state after them."""
        before = self._place
        del self.tokens[len(self.tokens) - count :], self._held[len(self._held) - count :]
        self.generated, self.ends_in_last_draw = self.generated - count, False
        self._tried = {at: tried for at, tried in self._tried.items() if at <= self.generated}
        if self._constraint and (answered := before.phase.answered - self._place.phase.answered):
            self._constraint.take_back(answered)
        if self._backtracker and (edited := before.edited - self._place.edited):
            self._backtracker.take_back(edited)

    def commit(self, *, final: bool = False, hold: int = 0) -> Iterator[GeneratedToken]:
        """Yields the tokens that can no longer be taken back. With `final`, that is all of them.

        Otherwise at least the last `hold` stay held.
        """
        open_from = self._place.scan.open_from
        at_risk = 0 if open_from is None else self.generated - open_from
        if self._bans_in_grammar and self.generated - at_risk > self._furthest:
            # So much is held that the text can be getting on long before a token is sent.
            self._furthest, self._rewinds_at_progress = self.generated - at_risk, self.rewinds
        hold = max(
            hold, self._backtracker.at_risk if self._backtracker and not self.is_plain else 0
        )
        while len(self._held) > (0 if final else max(hold, at_risk + self._margin)):
            self._tried.pop(self.generated - len(self._held), None)
            generated, self._last_committed = self._held.pop(0)
            self._rewinds_at_progress = self.rewinds
            yield generated

    @property
    def _place(self) -> _Place:
        return self._held[-1][1] if self._held else self._last_committed

    @property
    def _parts_of_owed(self) -> list[int]:
        return [token for left, token in self._partial_tokens if left == len(self.owed)]

    @property
    def _editable(self) -> int:
        """How many of the held tokens the editor has read."""
        return self._place.edited - self._last_committed.edited

    def _revise(self, count: int) -> bool:
        """Unlike a ban's rewinds, the editor's never leave the text stuck."""
        if count:
            self.remove(count)
            self.rewinds += 1
            self._rewinds_at_progress += 1
        return count > 0

    def _read_by_bans(self, generated: GeneratedToken) -> bytes:
        """A control token writes nothing, but a phrase can have its name in it."""
        token = generated.step.token_id
        if generated.piece or self._vocab.piece(token):
            return generated.piece
        name = self._vocab.text(token)
        return name.encode() if self._phrases.mention(name) else b""

    def _leave_phrase(self, length: int) -> None:
        """Forbids the first of the last `length` tokens that the text can do without."""
        last_choice = 0
        for count in filter(self._was_chosen, range(length, 0, -1)):
            tried = self._tried.get(self.generated - count)
            if not (tried and tried.is_reopened):
                self._forbid(count, is_opener=self._bans_in_grammar and count > 1)
                return
            last_choice = count
        if last_choice:
            self._forbid(last_choice)
        else:
            self.rewind(length)
            self.back_out()

    def _retreat(self) -> bool:
        """Reopens this place, or else forbids the last choice before it. False if it cannot."""
        tried = self._tried.get(self.generated)
        if tried and tried.openers:
            self._tried[self.generated] = _Tried(tried.forbidden - tried.openers, is_reopened=True)
            return True
        count = next(filter(self._was_chosen, range(1, len(self._held) + 1)), 0)
        if count:
            self._forbid(count)
        return count > 0

    def _was_chosen(self, back: int) -> bool:
        """Whether other text could stand in place of the token that is `back` from the end."""
        if not (self._bans_in_grammar and self._constraint) or back > self._place.phase.answered:
            return True
        return not was_forced(self._constraint, self._vocab, self.tokens[-back:])

    def _forbid(self, count: int, *, is_opener: bool = False) -> None:
        """Takes back `count` tokens, and forbids the first of them in its place."""
        token = self.tokens[-count]
        self.rewind(count)
        tried = self._tried.setdefault(self.generated, _Tried())
        tried.forbidden.add(token)
        if is_opener:
            tried.openers.add(token)
