"""Tracks a reply's phase (reasoning, answer or tool call), since each is sampled differently."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from entropy_sampler.chat.reasoning import THINK
from entropy_sampler.chat.replies import Reply, Start
from entropy_sampler.config.settings import Settings
from entropy_sampler.text.stream import start_of_partial
from llama_capi import Vocab

if TYPE_CHECKING:
    from entropy_sampler.grammar.constraint import Constraint

_TAIL_BYTES = 64
_OPENING_TOKENS = 6


@dataclass(frozen=True, slots=True)
class Phase:
    """The phase after a token. `gap` is the line break after the reasoning."""

    part: Start | Literal["gap", "call"]
    tail: bytes = b""
    """The last bytes, which may end in part of a tag."""
    undecided: tuple[int, ...] = ()
    """At the start, the tokens that may open either the reasoning or the answer."""
    reasoned: int = 0
    forced: tuple[int, ...] = ()
    """The tokens that have to come next, to close reasoning that has used up its budget."""
    answered: int = 0
    """How many of the last tokens belong to the answer. A grammar applies only to those."""

    @property
    def is_in_answer(self) -> bool:
        return self.part in ("header", "answer", "call")


class Phases:
    """The state machine. With `must_answer`, the reply may not start with reasoning."""

    def __init__(
        self, reply: Reply, settings: Settings, vocab: Vocab, *, must_answer: bool = False
    ) -> None:
        tags, calls = reply.reasoning or THINK, reply.tools and reply.tools.format
        self._vocab = vocab
        self._must_call = reply.must_call
        self._is_plain_reasoning = settings.plain_reasoning
        self._budget = 0 if reply.skips_reasoning else settings.reasoning_budget
        self._opening, self._closing = tags.opening.encode(), tags.closing.encode()
        self._closes_on_new_line = tags.closes_on_new_line
        self._opening_tokens = tuple(self._tokenize(tags.opening)) if reply.reasoning else ()
        self._header_end = tags.answer_header[tags.answer_header.rfind("<") :].encode()
        self._call_openings = [opening.encode() for opening in calls.openings] if calls else []
        self._calls_only_first = bool(calls and not (calls.start or tags.answer_header))
        self._early_call = calls.start.encode() if calls and calls.ends_reasoning else None
        marked = {token for text in reply.markers for token in self._tokenize(text)}
        self.shown_tokens = marked and (marked & vocab.control_tokens) - vocab.end_tokens
        """Control tokens that structure the reply, and so appear in the text by name."""
        self.start = Phase(
            "answer" if must_answer and reply.starts_in == "start" else reply.starts_in
        )
        if reply.starts_in == "reasoning":
            self.start = self._in_reasoning(b"", 0)

    def is_plain(self, phase: Phase) -> bool:
        """Whether the next token is drawn without look-ahead, steering or bans."""
        is_before_answer = phase.part in ("reasoning", "header")
        return phase.part == "call" or (is_before_answer and self._is_plain_reasoning)

    def is_prose(self, before: Phase, after: Phase) -> bool:
        """Whether bans and backtracking apply to the token between two phases."""
        is_in_tag = after.part == "start" and len(after.tail.strip()) > 1
        is_plain = self.is_plain(before) or self.is_plain(after)
        return not (is_plain or (is_in_tag and self._is_plain_reasoning))

    def is_answer(self, before: Phase, after: Phase) -> bool:
        """Whether the token between two phases is in the text of the answer."""
        if self._must_call or before.part in ("reasoning", "header"):
            return False
        is_space_before_it = self.start.part != "answer" and not after.tail.strip()
        return after.part in ("start", "answer") and not is_space_before_it

    def after(self, phase: Phase, token: int) -> Phase:
        piece = self._vocab.piece(token, special=True)
        tail = phase.tail + piece
        if phase.part == "start":
            if (bare := tail.lstrip()).startswith(self._opening):
                return self._in_reasoning(bare.removeprefix(self._opening), 0)
            if self._opening.startswith(bare):
                return Phase("start", bare, (*phase.undecided, token))
            return self._in_answer(None, tail, len(phase.undecided) + 1)
        if phase.part == "reasoning":
            _, is_closed, rest = tail.partition(self._closing)
            if is_closed:
                return self._in_answer(None, rest, 0) if rest or self._header_end else Phase("gap")
            if piece == self._early_call:
                return Phase("call", answered=1)
            if phase.forced[1:]:
                return replace(phase, tail=tail, forced=phase.forced[1:])
            return self._in_reasoning(tail, phase.reasoned + 1)
        if phase.part == "gap":
            return Phase("answer") if piece.isspace() else self._in_answer(None, piece, 1)
        return self._in_answer(phase, tail, phase.answered + 1)

    def allowed(self, phase: Phase, constraint: "Constraint | None") -> NDArray[np.bool_] | None:
        """The mask of the tokens that may come next, or None if all may."""
        if phase.forced:
            mask = np.zeros(len(self._vocab), dtype=bool)
            mask[phase.forced[0]] = True
            return mask
        if constraint is None or phase.is_in_answer:
            return constraint.allowed() if constraint else None
        if phase.part == "reasoning":
            return self._allowed_in_reasoning(phase)
        mask, count = constraint.allowed_after(phase.undecided), len(phase.undecided)
        if phase.part == "gap":
            mask[self._tokenize("\n")[-1:] + self._tokenize("\n\n")[-1:]] = True
        elif phase.undecided == self._opening_tokens[:count]:
            mask[list(self._opening_tokens[count : count + 1])] = True
        return mask

    def _allowed_in_reasoning(self, phase: Phase) -> NDArray[np.bool_]:
        """Masks end tokens, and tokens that would both close the reasoning and start the answer."""
        mask = np.ones(len(self._vocab), dtype=bool)
        mask[list(self._vocab.end_tokens)] = False
        if len(rest := self._rest_of_closing(phase.tail)) < len(self._closing):
            going_on = self._vocab.tokens_starting_with(rest)
            mask[[t for t in going_on if self._vocab.piece(t)[len(rest) :].strip()]] = False
        return mask

    def _in_reasoning(self, tail: bytes, count: int) -> Phase:
        tail, is_spent = tail[-_TAIL_BYTES:], 0 <= self._budget <= count
        forced = self._tokenize(self._to_close(tail).decode()) if is_spent else []
        return Phase("reasoning", tail, reasoned=count, forced=tuple(forced))

    def _to_close(self, tail: bytes) -> bytes:
        rest = self._rest_of_closing(tail)
        is_in_line = tail and rest == self._closing and not tail.endswith(b"\n")
        return b"\n" + rest if is_in_line and self._closes_on_new_line else rest

    def _in_answer(self, before: Phase | None, tail: bytes, count: int) -> Phase:
        part = before.part if before else "header" if self._header_end else "answer"
        may_call = count <= _OPENING_TOKENS or not self._calls_only_first
        if may_call and any(opening in tail for opening in self._call_openings):
            part = "call"
        elif part == "header" and (self._header_end in tail or len(tail) > _TAIL_BYTES):
            part = "answer"
        return Phase(part, tail[-_TAIL_BYTES:], answered=count)

    def _rest_of_closing(self, tail: bytes) -> bytes:
        start = start_of_partial(tail.decode("latin-1"), self._closing.decode("latin-1"))
        return self._closing[len(tail) - start :]

    def _tokenize(self, text: str) -> list[int]:
        tokens = self._vocab.tokenize(text, parse_special=True)
        is_padded = len(tokens) > 1 and self._vocab.piece(tokens[0]) == b" "  # By SentencePiece.
        return tokens[is_padded:]
