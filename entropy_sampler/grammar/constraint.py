"""Masks tokens by a GBNF grammar or a JSON schema, through llguidance."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from entropy_sampler.chat.tools.calls import Tools
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import ConstraintError, PromptError
from entropy_sampler.grammar.compiler import Source, compiled, describe_error
from entropy_sampler.grammar.lark import LarkWriter
from entropy_sampler.grammar.token_classes import MAX_CLASSES
from entropy_sampler.grammar.tool_calls import calls_rule, text_or_calls_rule
from entropy_sampler.text.vocabulary import tokenize_continuation
from llama_capi import Vocab

_MAX_PARSES = 16
# llguidance's limits miss the work on duplicate parser items, which is cubic in the output's length
# for an ambiguous grammar. Every other request waits for that work, so it is timed.
_SECONDS_PER_MASK = 0.02
_SECONDS_PER_VOCAB_ENTRY = 4e-7
_SPARE_SECONDS = 0.5


class Constraint:
    """Tracks one completion's progress through the settings' grammar or schema.

    `prefill` is the start of the output, if the prompt holds it. `healed` is what token healing
    removed from the prompt, and is generated again. `header` precedes the output. Calls to `tools`
    may replace the output, and must if they are required. With no grammar or schema, the output is
    any text, which may have `tags`, and only a call is constrained.
    """

    def __init__(
        self,
        settings: Settings,
        vocab: Vocab,
        *,
        prefill: str = "",
        healed: str = "",
        header: str = "",
        tags: tuple[str, ...] = (),
        tools: Tools | None = None,
    ) -> None:
        lark, source = LarkWriter(vocab), Source(settings.grammar, settings.json_schema, "")
        if tools and tools.is_required:
            source, options = Source("", "", ""), [calls_rule(tools, lark)]
        elif tools and not settings.has_grammar:
            options = [text_or_calls_rule(tools, header, tags, lark)]
        else:
            options = [f"{lark.text(header)} @inner", *([calls_rule(tools, lark)] if tools else [])]
        prefill = prefill.lstrip() if settings.json_schema or prefill.isspace() else prefill
        before = "" if prefill else healed
        if before or header or tools:
            start = f"{lark.text(before)} ({' | '.join(options)})"
            source = source._replace(outer=lark.grammar(start))
        self._matchers: list[LLMatcher] = []
        """One per parse. Several only if a token matched both a token reference and text."""
        self._size = len(vocab)
        self._spare_seconds = _SPARE_SECONDS
        self._compile(vocab, source)
        if prefill:
            self._accept_prefill(vocab, source, prefill, healed)

    @property
    def is_complete(self) -> bool:
        """Whether nothing more can follow."""
        return all(matcher.is_stopped() for matcher in self._matchers) and self.is_satisfied

    @property
    def is_satisfied(self) -> bool:
        return any(matcher.is_accepting() for matcher in self._matchers)

    def allowed(self) -> NDArray[np.bool_]:
        mask = self._mask(self._matchers)
        self._check()
        return mask

    def allowed_after(self, tokens: Sequence[int]) -> NDArray[np.bool_]:
        """The mask that would follow `tokens`. It is all False if they do not fit the grammar."""
        return self._mask(self._after(tokens))

    def forced_after(self, tokens: Sequence[int]) -> list[int]:
        """The canonical tokens of the text that the grammar forces after `tokens`."""
        copies = [] if self._classes.virtual_tokens else self._after(tokens)
        return copies[0].compute_ff_tokens() if copies else []

    def accept(self, token: int) -> None:
        self._tokens.append(token)
        self._matchers = self._advanced(self._matchers, token)
        self._check()

    def rewind(self, count: int) -> None:
        del self._tokens[len(self._tokens) - count :]
        if self._classes.virtual_tokens:  # Replay from the start, to revive discarded parses.
            self._matchers = [self._start]
            self._matchers = self._after(self._tokens)
        else:
            self._matchers[0].rollback(count)
            # llguidance's mask cache survives a rollback and is keyed by length, so refresh it.
            self._mask(self._matchers)
        self._check()

    def _compile(self, vocab: Vocab, source: Source) -> None:
        self._start, self._classes = compiled(vocab, source)
        self._tokens: list[int] = []
        self._matchers = [self._start.deep_copy()]

    def _accept_prefill(self, vocab: Vocab, source: Source, prefill: str, healed: str) -> None:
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
        """Copies of the matchers after `tokens`, so that a bad draft cannot break the real ones."""
        copies = [matcher.deep_copy() for matcher in self._matchers]
        for token in tokens:
            copies = self._advanced(copies, token)
        return [each for each in copies if not each.is_error()]

    def _advanced(self, matchers: list[LLMatcher], token: int) -> list[LLMatcher]:
        if not self._classes.virtual_tokens:
            matchers[0].consume_token(token)
            return matchers
        advanced = []
        for matcher in matchers:
            ids = [id_ for id_ in self._classes.ids_for(token) if matcher.validate_tokens([id_])]
            forks = [matcher, *(matcher.deep_copy() for _ in ids[1:])]
            advanced += [f for f, id_ in zip(forks, ids, strict=False) if f.consume_token(id_)]
        if len(advanced) > _MAX_PARSES:
            raise ConstraintError(
                f"the grammar cannot be followed: the text can be read in more than "
                f"{_MAX_PARSES} ways as token references and characters."
            )
        return advanced

    def _mask(self, matchers: list[LLMatcher]) -> NDArray[np.bool_]:
        mask = np.zeros(self._size + MAX_CLASSES, dtype=bool)
        with self._time_limit():
            for matcher in matchers:
                mask |= np.frombuffer(matcher.compute_logit_bias(), dtype=np.uint8).astype(bool)
        return self._classes.real_tokens(mask)

    @contextmanager
    def _time_limit(self) -> Iterator[None]:
        """Raises if masks stay too slow, in thread CPU time, so that machine load cannot count."""
        allowance = _SECONDS_PER_MASK + _SECONDS_PER_VOCAB_ENTRY * self._size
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
        if not self._matchers:
            raise ConstraintError("the grammar cannot be followed: no text can match it.")
        for matcher in self._matchers:
            if matcher.is_error():
                raise ConstraintError(f"the grammar cannot be followed: {describe_error(matcher)}.")
