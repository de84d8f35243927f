"""A request's tokens so far, with the state that rewinding them has to restore."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.bans import Rejected, was_forced
from entropy_sampler.engine.phases import Phase, Phases
from entropy_sampler.events import Step
from entropy_sampler.prompt.layout import PromptLayout
from entropy_sampler.sampling.backtracking import Backtracker
from entropy_sampler.sampling.logprobs import TokenLogprob
from entropy_sampler.sampling.selector import State
from entropy_sampler.text.phrases import Phrases, Scan
from llama_capi import Vocab

if TYPE_CHECKING:
    from entropy_sampler.grammar.constraint import Constraint

_MAX_REJECTED_PER_POSITION = 32
_BAN_MARGIN = 4  # Tokens held before a possible phrase, in case every later choice is rejected.
_BAN_MARGIN_IN_GRAMMAR = 32  # The grammar's last branch may be well before the phrase.
_MAX_STALLED_REWINDS = 256


@dataclass(frozen=True, slots=True)
class GeneratedToken:
    """A token that was drawn, the bytes that it adds, and the sampler's state after it."""

    step: Step
    piece: bytes
    scored: TokenLogprob | None
    state: State
    is_prompt: bool = False
    """Whether it only restores the end of the prompt that token healing removed."""
    is_answer: bool = True
    """Whether stop strings apply to it. They do not to reasoning or a tool call."""


class _Snapshot(NamedTuple):
    """The state after one token."""

    state: State
    scan: Scan
    phase: Phase
    prose_tokens: int
    """How many tokens the backtracker has seen."""
    unhealed: bytes
    healed: int
    """How many tokens only restored the end of the prompt."""


class Transcript:
    """The last few tokens are held back, so that bans and backtracking can rewind them unseen."""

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
        """What the model sees: the prompt and completion, less what a context shift dropped."""
        self.generated = 0
        """The completion's length in tokens, held ones included."""
        self.draws = 0
        """How many tokens were ever appended. It never decreases, so each draw has new noise."""
        self.rewinds = 0
        self.can_rewind = settings.backtracks
        self.ends_in_last_draw = False
        """Whether the token that was drawn last is still there."""
        self.is_stuck = False
        """Whether masks and bans allow no continuation, within the limits on rewinding."""
        healed, reply = layout.healing.text, layout.reply
        has_grammar = settings.has_grammar or reply.must_call
        self._phases = Phases(reply, settings, vocab, must_answer=has_grammar and bool(healed))
        self._constraint: Constraint | None = None
        if has_grammar or reply.has_strict_tools:
            from entropy_sampler.grammar import constraint

            is_answering = self._phases.start.part == "answer"
            header = reply.reasoning.answer_header if reply.reasoning else ""
            self._constraint = constraint.Constraint(
                settings,
                vocab,
                prefill="" if reply.must_call else reply.answer_so_far,
                healed=healed.decode() if is_answering else "",
                header="" if is_answering else header,
                tags=reply.reasoning.ignored if reply.reasoning else (),
                tools=reply.tools,
            )
        self._backtracker = backtracker
        self._partial_tokens = layout.healing.partial_tokens
        self._vocab = vocab
        self._phrases = Phrases((*settings.banned_strings, *layout.banned_strings))
        self._margin = _BAN_MARGIN if self._phrases else int(settings.go_back)
        self._bans_in_grammar = bool(self._phrases) and has_grammar
        if self._bans_in_grammar:
            self._margin = _BAN_MARGIN_IN_GRAMMAR
        self._held: list[tuple[GeneratedToken, _Snapshot]] = []
        self._last_committed = _Snapshot(start, Scan(), self._phases.start, 0, healed, 0)
        self._rejected: dict[int, Rejected] = {}  # By position in the completion.
        self._furthest = _BAN_MARGIN
        self._stalled_rewinds = 0  # Since the completion last made progress.

    @property
    def state(self) -> State:
        return self._latest.state

    @property
    def is_in_answer(self) -> bool:
        """Whether any reasoning is over."""
        return self._latest.phase.is_in_answer

    @property
    def constraint(self) -> "Constraint | None":
        """The grammar, once the answer has begun."""
        return self._constraint if self.is_in_answer else None

    @property
    def is_plain(self) -> bool:
        """Whether the next token is drawn without look-ahead, steering or bans.

        That applies to reasoning, tool calls, and the choice of how to split healed whitespace.
        """
        splits_whitespace = self.unhealed != b" " and self.unhealed[-1:].isspace()
        return splits_whitespace or self._phases.is_plain(self._latest.phase)

    @property
    def committed(self) -> int:
        """How many of `tokens` no rewind can reach."""
        return len(self.tokens) - len(self._held)

    @property
    def forbidden(self) -> set[int]:
        """The tokens that were rejected at this position, and may not come next."""
        rejected = self._rejected.get(self.generated)
        return rejected.tokens if rejected else set()

    @property
    def discouraged(self) -> set[int]:
        """The tokens that backtracking rejected here. They come next only if nothing else can."""
        return self._backtracker.discouraged() if self._backtracker and not self.is_plain else set()

    @property
    def new_tokens(self) -> int:
        """`generated`, less the tokens that only restored the end of the prompt."""
        return self.generated - self._latest.healed

    @property
    def unhealed(self) -> bytes:
        """The bytes that token healing removed from the prompt, and that are still to come."""
        return self._latest.unhealed

    def piece_of(self, token: int) -> bytes:
        """What the token would add to the text."""
        piece = self._vocab.piece(token, special=token in self._phases.shown_tokens)
        return b"" if self.unhealed.startswith(piece) else piece.removeprefix(self.unhealed)

    def healing_mask(self) -> NDArray[np.bool_]:
        """The tokens that start with `unhealed`, or supply a part of it."""
        partial = [token for left, token in self._partial_tokens if left == len(self.unhealed)]
        mask = np.zeros(len(self._vocab), dtype=bool)
        mask[self._vocab.tokens_starting_with(self.unhealed) + partial] = True
        return mask

    def allowed(self) -> NDArray[np.bool_] | None:
        """The mask of the tokens that may come next, or None if all may."""
        mask = self._phases.allowed(self._latest.phase, self._constraint)
        if not self.unhealed or self._latest.phase.forced:
            return mask
        return self.healing_mask() if mask is None else mask & self.healing_mask()

    def append(self, generated: GeneratedToken) -> bool:
        """Returns False if the token completed a banned phrase, cliché or loop, and was rewound."""
        before, token, scan = self._latest, generated.step.token_id, Scan()
        phase = self._phases.after(before.phase, token)
        is_prose = self._phases.is_prose(before.phase, phase)
        if self._phrases and is_prose:
            text = self._text_for_bans(generated)
            scan = self._phrases.advance(before.scan, text, self.generated)
        piece = self._vocab.piece(token)
        is_prompt = bool(piece) and before.unhealed.startswith(piece)
        unhealed = before.unhealed.removeprefix(piece) if is_prompt else b""
        is_answer = self._phases.is_answer(before.phase, phase)
        prose_tokens, healed = before.prose_tokens + is_prose, before.healed + is_prompt
        after = _Snapshot(generated.state, scan, phase, prose_tokens, unhealed, healed)
        self.tokens.append(token)
        self._held.append((replace(generated, is_prompt=is_prompt, is_answer=is_answer), after))
        self.generated += 1
        self.draws += 1
        self.ends_in_last_draw = True
        if self._constraint is not None:
            for back in range(before.phase.answered - phase.answered, 0):
                self._constraint.accept(self.tokens[back])
        backtracker = self._backtracker if is_prose else None
        unwanted = backtracker.read(token, generated.piece, self._held_prose) if backtracker else 0
        if scan.found_at is None:
            return not self._backtrack(unwanted)
        # An earlier rewind can revive a phrase whose first tokens have since been sent.
        self._break_phrase(min(self.generated - scan.found_at, len(self._held)))
        while len(self.forbidden) >= _MAX_REJECTED_PER_POSITION and self._retreat():
            pass
        return False

    def revise_ending(self) -> bool:
        """Rewinds the last word if backtracking rejects it, and returns whether it did."""
        backtracker = None if self.is_plain else self._backtracker
        return self._backtrack(backtracker.read_end(self._held_prose) if backtracker else 0)

    def back_out(self) -> None:
        """Rewinds to try another continuation, since no token may come next."""
        if not self._retreat():
            self.is_stuck = True

    def rewind(self, count: int) -> None:
        """Removes tokens to draw them again. Too many rewinds without progress set `is_stuck`."""
        self.remove(count)
        self.rewinds += 1
        self._stalled_rewinds += 1
        self.is_stuck = self._stalled_rewinds >= _MAX_STALLED_REWINDS

    def remove(self, count: int) -> None:
        """Removes the last `count` tokens, which must be held, and the state after them."""
        before = self._latest
        del self.tokens[len(self.tokens) - count :], self._held[len(self._held) - count :]
        self.generated, self.ends_in_last_draw = self.generated - count, False
        self._rejected = {at: each for at, each in self._rejected.items() if at <= self.generated}
        if self._constraint and (answered := before.phase.answered - self._latest.phase.answered):
            self._constraint.rewind(answered)
        if self._backtracker and (prose := before.prose_tokens - self._latest.prose_tokens):
            self._backtracker.rewind(prose)

    def commit(self, *, final: bool = False, hold: int = 0) -> Iterator[GeneratedToken]:
        """Yields the tokens that can no longer be rewound. With `final`, that is all of them.

        Otherwise at least the last `hold` are held back.
        """
        open_from = self._latest.scan.open_from
        at_risk = 0 if open_from is None else self.generated - open_from
        if self._bans_in_grammar and self.generated - at_risk > self._furthest:
            # The margin is so wide that there can be progress long before a token is committed.
            self._furthest, self._stalled_rewinds = self.generated - at_risk, 0
        if self._backtracker and not self.is_plain:
            hold = max(hold, self._backtracker.at_risk)
        while len(self._held) > (0 if final else max(hold, at_risk + self._margin)):
            self._rejected.pop(self.generated - len(self._held), None)
            generated, self._last_committed = self._held.pop(0)
            self._stalled_rewinds = 0
            yield generated

    @property
    def _latest(self) -> _Snapshot:
        return self._held[-1][1] if self._held else self._last_committed

    @property
    def _held_prose(self) -> int:
        """How many of the held tokens the backtracker has seen."""
        return self._latest.prose_tokens - self._last_committed.prose_tokens

    def _backtrack(self, count: int) -> bool:
        """Unlike a ban's rewinds, these never set `is_stuck`."""
        if count:
            self.remove(count)
            self.rewinds += 1
        return count > 0

    def _text_for_bans(self, generated: GeneratedToken) -> bytes:
        """A control token adds no text, but a banned phrase can contain its name."""
        token = generated.step.token_id
        if generated.piece or self._vocab.piece(token):
            return generated.piece
        name = self._vocab.text(token)
        return name.encode() if self._phrases.mentions(name) else b""

    def _break_phrase(self, length: int) -> None:
        """Forbids the first of the last `length` tokens that had an alternative."""
        last_choice = 0
        for count in filter(self._had_alternative, range(length, 0, -1)):
            rejected = self._rejected.get(self.generated - count)
            if not (rejected and rejected.is_reopened):
                self._forbid(count, is_phrase_start=self._bans_in_grammar and count > 1)
                return
            last_choice = count
        if last_choice:
            self._forbid(last_choice)
        else:
            self.rewind(length)
            self.back_out()

    def _retreat(self) -> bool:
        """Reopens this position, or else forbids the last free choice. False if it cannot."""
        if (rejected := self._rejected.get(self.generated)) and rejected.reopen():
            return True
        count = next(filter(self._had_alternative, range(1, len(self._held) + 1)), 0)
        if count:
            self._forbid(count)
        return count > 0

    def _had_alternative(self, back: int) -> bool:
        """Whether the grammar allowed other text in place of the token `back` from the end."""
        if not (self._bans_in_grammar and self._constraint) or back > self._latest.phase.answered:
            return True
        return not was_forced(self._constraint, self._vocab, self.tokens[-back:])

    def _forbid(self, count: int, *, is_phrase_start: bool = False) -> None:
        """Rewinds `count` tokens, and forbids the first of them at its position."""
        token = self.tokens[-count]
        self.rewind(count)
        rejected = self._rejected.setdefault(self.generated, Rejected())
        rejected.add(token, is_phrase_start=is_phrase_start)
