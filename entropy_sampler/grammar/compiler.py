"""Compiles a grammar or a schema for llguidance."""

import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import llguidance

from entropy_sampler.errors import SettingsError
from entropy_sampler.grammar.gbnf import read_gbnf
from entropy_sampler.grammar.lark import ANY_JSON_LAYOUT, JSON_LAYOUT
from entropy_sampler.grammar.schemas import followable
from entropy_sampler.grammar.token_kinds import MAX_KINDS, TokenKinds
from entropy_sampler.grammar.translation import to_lark
from entropy_sampler.text.vocabulary import tokenize_continuation
from llama_capi import Vocab

_COMPILER_STACK_BYTES = 256 << 20
# Where lexemes are single characters, the parser works at every byte of every token.
_ITEMS_IN_A_ROW = 20_000
_ITEMS_A_MASK = 2_000_000
_FEW_ALTERNATIVES = 300
_FEWEST_ITEMS_A_MASK = 50_000  # llguidance's own default.
_PLAIN_FAULTS = {
    "parser error: Too many items": "too many of its rules apply at once",
    "NoExtensionBias": "no text can match it",
    "panic: assertion failed: grammar.symbols": "it has too many parts",
}


class Source(NamedTuple):
    grammar: str
    schema: str
    outer: str
    """A grammar in Lark that has the other as `@inner`, or that stands alone."""
    any_whitespace: bool = False
    """Whether JSON may have spaces and line breaks between its parts."""


class Compiled(NamedTuple):
    start: llguidance.LLMatcher
    """It is shared, so only copies of it may read tokens."""
    kinds: TokenKinds


class _Tokenizer:
    """A vocabulary in the form that llguidance reads."""

    def __init__(self, vocab: Vocab) -> None:
        self._vocab = weakref.proxy(vocab)
        self.tokens = [vocab.piece(token, special=True) for token in range(len(vocab))]
        self.special_token_ids = sorted(vocab.control_tokens | vocab.end_tokens)
        self.special_token_ids += range(len(vocab), len(vocab) + MAX_KINDS)
        self.tokens += [b"<token kind %d>" % kind for kind in range(MAX_KINDS)]
        self.eos_token_id = min(vocab.end_tokens)
        self.bos_token_id = None

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):  # This is how llguidance learns to pass strings.
            raise TypeError
        return tokenize_continuation(self._vocab, text)


@dataclass
class _Indexed:
    tokenizer: llguidance.LLTokenizer
    latest: tuple[Source, Compiled] | None = None


_indexed: weakref.WeakKeyDictionary[Vocab, _Indexed] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def index_vocabulary(vocab: Vocab) -> _Indexed:
    """It is done once for a vocabulary, and takes some tenths of a second."""
    if not vocab.end_tokens:
        raise SettingsError("this model has no end token, which a grammar needs.")
    with _lock:
        if vocab not in _indexed:
            wrapper = llguidance.TokenizerWrapper(_Tokenizer(vocab))
            ends = sorted(vocab.end_tokens)
            _indexed[vocab] = _Indexed(llguidance.LLTokenizer(wrapper, eos_token=ends))
        return _indexed[vocab]


def compiled(vocab: Vocab, source: Source) -> Compiled:
    """A request's choices compile their grammar once."""
    indexed = index_vocabulary(vocab)
    latest = indexed.latest
    if latest is None or latest[0] != source:
        latest = indexed.latest = source, _compile(vocab, indexed.tokenizer, *source)
    return latest[1]


def _compile(
    vocab: Vocab,
    tokenizer: llguidance.LLTokenizer,
    grammar: str,
    schema: str,
    outer: str,
    any_whitespace: bool,
) -> Compiled:
    rules = read_gbnf(grammar, vocab) if grammar else None
    kinds = TokenKinds(rules.token_references if rules else [], vocab)
    lark = ""
    if rules:
        lark = to_lark(rules, kinds)
        source = llguidance.LLMatcher.grammar_from_lark(lark)
    elif schema:
        schema = followable(schema)
        layout = ANY_JSON_LAYOUT if any_whitespace else JSON_LAYOUT
        try:
            source = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=layout)
        except ValueError as error:
            raise SettingsError(f"json_schema is not valid: {str(error)[:400]}.") from None
    else:
        source = llguidance.LLMatcher.grammar_from_lark(outer)
    if outer and (grammar or schema):
        (inner,) = [{"lark_grammar": source}] if grammar else json.loads(source)["grammars"]
        source = json.dumps({"grammars": [{"lark_grammar": outer}, inner | {"name": "inner"}]})
    # llguidance recurses along a chain of rules or references, and an overflow would abort.
    with ThreadPoolExecutor(1) as thread:
        with _lock:
            usual = threading.stack_size(_COMPILER_STACK_BYTES)
            try:
                built = thread.submit(
                    llguidance.LLMatcher, tokenizer, source, log_level=0, limits=_limits(lark)
                )
            finally:
                threading.stack_size(usual)
        matcher = built.result()
    if matcher.is_error():
        name = "grammar" if grammar else "json_schema" if schema else "a tool's parameters"
        raise SettingsError(f"{name} cannot be used: {fault_of(matcher)}.")
    return Compiled(matcher, kinds)


def _limits(lark: str) -> llguidance.LLParserLimits:
    """No mask can be interrupted, and each item costs more where a rule has many alternatives.

    Only rules count. A line that starts with a capital is a lexeme, which makes no items.
    """
    alternatives = sum(line.count(" | ") for line in lark.split("\n") if line[:1].islower())
    items = _ITEMS_A_MASK * _FEW_ALTERNATIVES // max(_FEW_ALTERNATIVES, alternatives)
    return llguidance.LLParserLimits(
        max_items_in_row=_ITEMS_IN_A_ROW,
        step_max_items=max(_FEWEST_ITEMS_A_MASK, items),
        verbose_errors=False,
    )


def fault_of(matcher: llguidance.LLMatcher) -> str:
    reason, *details = matcher.get_error().split("\n")
    if reason.endswith("regex parse error:"):  # The pattern comes next, and then the cause.
        causes = (line.removeprefix("error:") for line in details if line.startswith("error:"))
        reason = f"a pattern is faulty:{next(causes, ' it cannot be read')}"
    return next(
        (plain for start, plain in _PLAIN_FAULTS.items() if reason.startswith(start)), reason[:300]
    )
