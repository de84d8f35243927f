"""Compiles a grammar or a schema for llguidance."""

import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import llguidance

from entropy_sampler.errors import SettingsError
from entropy_sampler.grammar.gbnf import parse_gbnf
from entropy_sampler.grammar.lark import ANY_JSON_LAYOUT, JSON_LAYOUT
from entropy_sampler.grammar.schemas import adapt_schema
from entropy_sampler.grammar.token_classes import MAX_CLASSES, TokenClasses
from entropy_sampler.grammar.translation import to_lark
from entropy_sampler.text.vocabulary import tokenize_continuation
from llama_capi import Vocab

_COMPILER_STACK_BYTES = 255 << 20  # On Windows, Python refuses 256 MiB.
# With single-character lexemes, the Earley parser runs at every byte of every token.
_MAX_ITEMS_PER_ROW = 20_000
_MAX_ITEMS_PER_MASK = 2_000_000
_FEW_ALTERNATIVES = 300
_MIN_ITEMS_PER_MASK = 50_000  # llguidance's own default.
_FRIENDLY_ERRORS = {
    "parser error: Too many items": "too many of its rules apply at once",
    "NoExtensionBias": "no text can match it",
    "panic: assertion failed: grammar.symbols": "it has too many parts",
}


class Source(NamedTuple):
    grammar: str
    schema: str
    outer: str
    """A Lark grammar that stands alone, or that embeds the grammar or schema as `@inner`."""
    any_whitespace: bool = False
    """Whether JSON may have spaces and line breaks between its parts."""


class Compiled(NamedTuple):
    start: llguidance.LLMatcher
    """Shared between requests: copy it before consuming tokens."""
    classes: TokenClasses


class _Tokenizer:
    """Adapts a vocabulary to llguidance's tokenizer interface."""

    def __init__(self, vocab: Vocab) -> None:
        self._vocab = weakref.proxy(vocab)
        self.tokens = [vocab.piece(token, special=True) for token in range(len(vocab))]
        self.special_token_ids = sorted(vocab.control_tokens | vocab.end_tokens)
        self.special_token_ids += range(len(vocab), len(vocab) + MAX_CLASSES)
        self.tokens += [b"<token kind %d>" % number for number in range(MAX_CLASSES)]
        self.eos_token_id = min(vocab.end_tokens)
        self.bos_token_id = None

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):  # llguidance probes with bytes, and then passes strings.
            raise TypeError
        return tokenize_continuation(self._vocab, text)


@dataclass
class _VocabCache:
    tokenizer: llguidance.LLTokenizer
    latest: tuple[Source, Compiled] | None = None


_caches: weakref.WeakKeyDictionary[Vocab, _VocabCache] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def index_vocabulary(vocab: Vocab) -> _VocabCache:
    """Builds llguidance's tokenizer, once per vocabulary. Takes a few tenths of a second."""
    if not vocab.end_tokens:
        raise SettingsError("this model has no end token, which a grammar needs.")
    with _lock:
        if vocab not in _caches:
            wrapper = llguidance.TokenizerWrapper(_Tokenizer(vocab))
            ends = sorted(vocab.end_tokens)
            _caches[vocab] = _VocabCache(llguidance.LLTokenizer(wrapper, eos_token=ends))
        return _caches[vocab]


def compiled(vocab: Vocab, source: Source) -> Compiled:
    """Compiles `source`. The last result is cached, for the other choices of a request."""
    cache = index_vocabulary(vocab)
    latest = cache.latest
    if latest is None or latest[0] != source:
        latest = cache.latest = source, _compile(vocab, cache.tokenizer, *source)
    return latest[1]


def _compile(
    vocab: Vocab,
    tokenizer: llguidance.LLTokenizer,
    grammar: str,
    schema: str,
    outer: str,
    any_whitespace: bool,
) -> Compiled:
    rules = parse_gbnf(grammar, vocab) if grammar else None
    classes = TokenClasses(rules.token_references if rules else [], vocab)
    lark = ""
    if rules:
        lark = to_lark(rules, classes)
        source = llguidance.LLMatcher.grammar_from_lark(lark)
    elif schema:
        schema = adapt_schema(schema)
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
    # llguidance recurses through rules and references, so give it a thread with a large stack.
    with ThreadPoolExecutor(1) as thread:
        with _lock:
            previous_size = threading.stack_size(_COMPILER_STACK_BYTES)
            try:
                built = thread.submit(
                    llguidance.LLMatcher, tokenizer, source, log_level=0, limits=_limits(lark)
                )
            finally:
                threading.stack_size(previous_size)
        matcher = built.result()
    if matcher.is_error():
        name = "grammar" if grammar else "json_schema" if schema else "a tool's parameters"
        raise SettingsError(f"{name} cannot be used: {describe_error(matcher)}.")
    return Compiled(matcher, classes)


def _limits(lark: str) -> llguidance.LLParserLimits:
    """Limits the parser's work per mask, since computing a mask cannot be interrupted.

    Each item costs more when rules have many alternatives. Lexemes (capitalised) make no items.
    """
    alternatives = sum(line.count(" | ") for line in lark.split("\n") if line[:1].islower())
    items = _MAX_ITEMS_PER_MASK * _FEW_ALTERNATIVES // max(_FEW_ALTERNATIVES, alternatives)
    return llguidance.LLParserLimits(
        max_items_in_row=_MAX_ITEMS_PER_ROW,
        step_max_items=max(_MIN_ITEMS_PER_MASK, items),
        verbose_errors=False,
    )


def describe_error(matcher: llguidance.LLMatcher) -> str:
    reason, *details = matcher.get_error().split("\n")
    if reason.endswith("regex parse error:"):  # The pattern comes next, and then the cause.
        causes = (line.removeprefix("error:") for line in details if line.startswith("error:"))
        reason = f"a pattern is faulty:{next(causes, ' it cannot be read')}"
    friendly = (text for start, text in _FRIENDLY_ERRORS.items() if reason.startswith(start))
    return next(friendly, reason[:300])
