"""Masks tokens by a GBNF grammar or a JSON schema, through llguidance."""

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from entropy_sampler.chat.tools.calls import Tools
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import ConstraintError, PromptError
from entropy_sampler.grammar.compiler import Source, compiled, fault_of
from entropy_sampler.grammar.lark import LarkWriter
from entropy_sampler.grammar.token_kinds import MAX_KINDS
from entropy_sampler.text.vocabulary import tokenize_continuation
from llama_capi import Vocab

_MAX_READINGS = 16
# llguidance counts the items that it makes, but not the work on those that it makes again, which
# for an ambiguous grammar grows with the cube of the text. Every other text waits for that work.
_SECONDS_A_MASK = 0.02
_SECONDS_A_MASK_AND_ENTRY = 4e-7
_SPARE_SECONDS = 0.5


class Constraint:
    """Follows one text through the settings' grammar or schema.

    `prefill` is the start of that text, if the prompt holds it. `healed` is what token healing took
    from the prompt, which the first tokens write again. `header` comes before the text.
    Calls of `tools` may stand in its place, or must.
    """

    def __init__(
        self,
        settings: Settings,
        vocab: Vocab,
        *,
        prefill: str = "",
        healed: str = "",
        header: str = "",
        tools: Tools | None = None,
    ) -> None:
        lark, source = LarkWriter(vocab), Source(settings.grammar, settings.json_schema, "")
        options = [f"{lark.text(header)} @inner", *([tools.grammar(lark)] if tools else [])]
        if tools and tools.is_required:
            source, options = Source("", "", ""), options[1:]
        prefill = prefill.lstrip() if settings.json_schema or prefill.isspace() else prefill
        before = "" if prefill else healed
        if before or header or tools:
            start = f"{lark.text(before)} ({' | '.join(options)})"
            source = source._replace(outer=lark.grammar(start))
        self._readings: list[LLMatcher] = []
        """More than one only where a token fitted both a token reference and some text."""
        self._size = len(vocab)
        self._spare_seconds = _SPARE_SECONDS
        self._compile(vocab, source)
        if prefill:
            self._read_prefill(vocab, source, prefill, healed)

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork._tokens, fork._readings = (
            self._tokens[:],
            [each.deep_copy() for each in self._readings],
        )
        return fork

    @property
    def is_complete(self) -> bool:
        """Whether nothing more can follow."""
        return all(reading.is_stopped() for reading in self._readings) and self.is_satisfied

    @property
    def is_satisfied(self) -> bool:
        return any(reading.is_accepting() for reading in self._readings)

    def allowed(self) -> NDArray[np.bool_]:
        mask = self._mask(self._readings)
        self._check()
        return mask

    def allowed_after(self, tokens: Sequence[int]) -> NDArray[np.bool_]:
        """`allowed`, if `tokens` came first. It allows none if they cannot."""
        return self._mask(self._after(tokens))

    def forced_after(self, tokens: Sequence[int]) -> list[int]:
        """The usual tokens for the text that has to follow `tokens`."""
        others = [] if self._kinds.stand_ins else self._after(tokens)
        return others[0].compute_ff_tokens() if others else []

    def accept(self, token: int) -> None:
        self._tokens.append(token)
        self._readings = self._advanced(self._readings, token)
        self._check()

    def take_back(self, count: int) -> None:
        del self._tokens[len(self._tokens) - count :]
        if self._kinds.stand_ins:  # Readings that have died since come back.
            self._readings = [self._start]
            self._readings = self._after(self._tokens)
        else:
            self._readings[0].rollback(count)
            # llguidance keeps its last mask through a rollback, and would give it again for
            # another text of that length.
            self._mask(self._readings)
        self._check()

    def _compile(self, vocab: Vocab, source: Source) -> None:
        self._start, self._kinds = compiled(vocab, source)
        self._tokens: list[int] = []
        self._readings = [self._start.deep_copy()]

    def _read_prefill(self, vocab: Vocab, source: Source, prefill: str, healed: str) -> None:
        whole = tokenize_continuation(vocab, prefill)
        if source.schema and not self._after(whole):
            self._compile(vocab, source._replace(any_whitespace=True))
        if not self._after(whole):
            name = "JSON schema" if source.schema else "grammar"
            raise PromptError(
                f"the assistant's last message is not the start of a text that fits the {name}. "
                "Change it, or leave it out."
            )
        for token in tokenize_continuation(vocab, prefill.removesuffix(healed)):
            self.accept(token)

    def _after(self, tokens: Sequence[int]) -> list[LLMatcher]:
        """Copies, so that a guess which passes a limit of the parser cannot end the real text."""
        others = [reading.deep_copy() for reading in self._readings]
        for token in tokens:
            others = self._advanced(others, token)
        return [other for other in others if not other.is_error()]

    def _advanced(self, readings: list[LLMatcher], token: int) -> list[LLMatcher]:
        if not self._kinds.stand_ins:
            readings[0].consume_token(token)
            return readings
        advanced = []
        for reading in readings:
            ways = [way for way in self._kinds.readings(token) if reading.validate_tokens([way])]
            forks = [reading, *(reading.deep_copy() for _ in ways[1:])]
            advanced += [f for f, way in zip(forks, ways, strict=False) if f.consume_token(way)]
        if len(advanced) > _MAX_READINGS:
            raise ConstraintError(
                f"the grammar cannot be followed: the text can be read in more than "
                f"{_MAX_READINGS} ways as token references and characters."
            )
        return advanced

    def _mask(self, readings: list[LLMatcher]) -> NDArray[np.bool_]:
        mask = np.zeros(self._size + MAX_KINDS, dtype=bool)
        with self._keeping_pace():
            for reading in readings:
                mask |= np.frombuffer(reading.compute_logit_bias(), dtype=np.uint8).astype(bool)
        return self._kinds.real_tokens(mask)

    @contextmanager
    def _keeping_pace(self) -> Iterator[None]:
        """It counts this thread's own time, so a busy machine ends no text."""
        allowance = _SECONDS_A_MASK + _SECONDS_A_MASK_AND_ENTRY * self._size
        started = time.thread_time()
        yield
        saved = allowance - (time.thread_time() - started)
        self._spare_seconds = min(self._spare_seconds + saved, _SPARE_SECONDS)
        if self._spare_seconds < 0:
            raise ConstraintError(
                f"the grammar cannot be followed: it keeps taking more than {allowance * 1000:.0f} "
                "ms a token. Rules that match one text in many ways are the usual cause."
            )

    def _check(self) -> None:
        if not self._readings:
            raise ConstraintError("the grammar cannot be followed: no text can match it.")
        for reading in self._readings:
            if reading.is_error():
                raise ConstraintError(f"the grammar cannot be followed: {fault_of(reading)}.")
