"""Masks tokens by a GBNF grammar or a JSON schema, through llguidance."""

import json
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import llguidance
import numpy as np
from numpy.typing import NDArray

from entropy_sampler.errors import ConstraintError, SettingsError
from entropy_sampler.grammar.gbnf import to_lark
from entropy_sampler.grammar.lark import JSON_LAYOUT, LarkWriter
from entropy_sampler.grammar.schemas import check_schema
from entropy_sampler.sampling.vocabulary import tokenize_continuation
from entropy_sampler.settings import Settings
from entropy_sampler.text.tools.calls import Tools
from llama_capi import Vocab

_COMPILER_STACK_BYTES = 256 << 20


class _Source(NamedTuple):
    grammar: str
    schema: str
    outer: str
    """A grammar in Lark that has the other as `@inner`, or that stands alone."""


class Constraint:
    """Follows one text through the settings' grammar or schema.

    With `after_space`, its first token also holds a space that token healing took from the prompt.
    `header` comes before the text. Calls of `tools` may stand in its place, or must.
    """

    def __init__(
        self,
        settings: Settings,
        vocab: Vocab,
        *,
        after_space: bool = False,
        header: str = "",
        tools: Tools | None = None,
    ) -> None:
        lark, source = LarkWriter(vocab), _Source(settings.grammar, settings.json_schema, "")
        options = [f"{lark.text(header)} @inner", *([tools.grammar(lark)] if tools else [])]
        if tools and tools.is_required:
            source, options = _Source("", "", ""), options[1:]
        if after_space or header or tools:
            start = f"{lark.text(' ' * after_space)} ({' | '.join(options)})"
            source = source._replace(outer=lark.grammar(start))
        self._matcher = _fresh_matcher(vocab, source)
        self._size = len(vocab)

    @property
    def is_complete(self) -> bool:
        """Whether nothing more can follow."""
        return self._matcher.is_stopped() and self.is_satisfied

    @property
    def is_satisfied(self) -> bool:
        return self._matcher.is_accepting()

    def allowed(self) -> NDArray[np.bool_]:
        mask = np.frombuffer(self._matcher.compute_logit_bias(), dtype=np.uint8)
        self._check()
        return mask[: self._size].astype(bool)

    def allowed_after(self, tokens: Sequence[int]) -> NDArray[np.bool_]:
        """`allowed`, if `tokens` came first. It allows none if they cannot."""
        other = self._after(tokens)
        if other is None:
            return np.zeros(self._size, dtype=bool)
        return np.frombuffer(other.compute_logit_bias(), dtype=np.uint8)[: self._size].astype(bool)

    def forced_after(self, tokens: Sequence[int]) -> list[int]:
        """The usual tokens for the text that has to follow `tokens`."""
        other = self._after(tokens)
        return other.compute_ff_tokens() if other else []

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def take_back(self, count: int) -> None:
        self._matcher.rollback(count)
        self._check()

    def _after(self, tokens: Sequence[int]) -> llguidance.LLMatcher | None:
        """A copy, so that a guess which passes a limit of the parser cannot end the real text."""
        other = self._matcher.deep_copy()
        return other if other.consume_tokens(list(tokens)) else None

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ConstraintError(f"the grammar cannot be followed: {_fault(self._matcher)}.")


class _Tokenizer:
    """A vocabulary in the form that llguidance reads."""

    def __init__(self, vocab: Vocab) -> None:
        self._vocab = weakref.proxy(vocab)
        self.tokens = [vocab.piece(token, special=True) for token in range(len(vocab))]
        self.special_token_ids = sorted(vocab.control_tokens | vocab.end_tokens)
        self.eos_token_id = min(vocab.end_tokens)
        self.bos_token_id = None

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):  # This is how llguidance learns to pass strings.
            raise TypeError
        return tokenize_continuation(self._vocab, text)


@dataclass
class _Compiled:
    tokenizer: llguidance.LLTokenizer
    latest: tuple[_Source, llguidance.LLMatcher] | None = None


_compiled: weakref.WeakKeyDictionary[Vocab, _Compiled] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def _fresh_matcher(vocab: Vocab, source: _Source) -> llguidance.LLMatcher:
    """A vocabulary is indexed once, and a request's choices compile their grammar once."""
    if not vocab.end_tokens:
        raise SettingsError("this model has no end token, which a grammar needs.")
    with _lock:
        if vocab not in _compiled:
            wrapper = llguidance.TokenizerWrapper(_Tokenizer(vocab))
            ends = sorted(vocab.end_tokens)
            _compiled[vocab] = _Compiled(llguidance.LLTokenizer(wrapper, eos_token=ends))
        compiled = _compiled[vocab]
    latest = compiled.latest
    if latest is None or latest[0] != source:
        latest = compiled.latest = source, _compile(compiled.tokenizer, *source)
    return latest[1].deep_copy()


def _compile(
    tokenizer: llguidance.LLTokenizer, grammar: str, schema: str, outer: str
) -> llguidance.LLMatcher:
    if grammar:
        source = llguidance.LLMatcher.grammar_from_lark(to_lark(grammar))
    elif schema:
        check_schema(schema)
        try:
            schema = "{}" if schema.strip() == "true" else schema
            source = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=JSON_LAYOUT)
        except ValueError as error:
            raise SettingsError(f"json_schema is not valid: {str(error)[:400]}.") from None
    else:
        source = llguidance.LLMatcher.grammar_from_lark(outer)
    if outer and (grammar or schema):
        (inner,) = [{"lark_grammar": source}] if grammar else json.loads(source)["grammars"]
        source = json.dumps({"grammars": [{"lark_grammar": outer}, inner | {"name": "inner"}]})
    limits = llguidance.LLParserLimits(verbose_errors=False)
    # llguidance recurses along a chain of rules or references, and an overflow would abort.
    with ThreadPoolExecutor(1) as thread:
        with _lock:
            usual = threading.stack_size(_COMPILER_STACK_BYTES)
            try:
                built = thread.submit(
                    llguidance.LLMatcher, tokenizer, source, log_level=0, limits=limits
                )
            finally:
                threading.stack_size(usual)
        matcher = built.result()
    if matcher.is_error():
        name = "grammar" if grammar else "json_schema" if schema else "a tool's parameters"
        raise SettingsError(f"{name} cannot be used: {_fault(matcher)}.")
    return matcher


def _fault(matcher: llguidance.LLMatcher) -> str:
    reason = matcher.get_error().partition("\n")[0][:300]
    return "no text can match it" if reason == "NoExtensionBias" else reason
