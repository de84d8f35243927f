"""Masks tokens by a GBNF grammar or a JSON schema, through llguidance."""

import threading
import weakref
from dataclasses import dataclass
from typing import Any

import llguidance
import numpy as np
from llguidance.gbnf_to_lark import gbnf_to_lark
from numpy.typing import NDArray

from entropy_sampler.errors import ConstraintError, SettingsError
from entropy_sampler.sampling.vocabulary import tokenize_continuation
from entropy_sampler.settings import Settings
from llama_capi import Vocab

# With free white space, a small model may write nothing else.
_JSON_LAYOUT: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
}


class Constraint:
    """Follows one text through the settings' grammar or schema."""

    def __init__(self, settings: Settings, vocab: Vocab) -> None:
        self._matcher = _fresh_matcher(vocab, settings.grammar, settings.json_schema)
        self._size = len(vocab)

    @property
    def is_complete(self) -> bool:
        """Whether nothing more can follow."""
        return self._matcher.is_stopped() and self._matcher.is_accepting()

    def allowed(self) -> NDArray[np.bool_]:
        mask = np.frombuffer(self._matcher.compute_logit_bias(), dtype=np.uint8)
        self._check()
        return mask[: self._size].astype(bool)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def take_back(self, count: int) -> None:
        self._matcher.rollback(count)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().splitlines()[0][:200]
            raise ConstraintError(f"the grammar cannot be followed: {reason}. Simplify it.")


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
    latest: tuple[tuple[str, str], llguidance.LLMatcher] | None = None


_compiled: weakref.WeakKeyDictionary[Vocab, _Compiled] = weakref.WeakKeyDictionary()
_indexing = threading.Lock()


def _fresh_matcher(vocab: Vocab, grammar: str, schema: str) -> llguidance.LLMatcher:
    """A vocabulary is indexed once, and a request's choices compile their grammar once."""
    if not vocab.end_tokens:
        raise SettingsError("this model has no end token, which a grammar needs.")
    with _indexing:
        if vocab not in _compiled:
            wrapper = llguidance.TokenizerWrapper(_Tokenizer(vocab))
            ends = sorted(vocab.end_tokens)
            _compiled[vocab] = _Compiled(llguidance.LLTokenizer(wrapper, eos_token=ends))
        compiled = _compiled[vocab]
    latest = compiled.latest
    if latest is None or latest[0] != (grammar, schema):
        latest = compiled.latest = (grammar, schema), _compile(compiled.tokenizer, grammar, schema)
    return latest[1].deep_copy()


def _compile(tokenizer: llguidance.LLTokenizer, grammar: str, schema: str) -> llguidance.LLMatcher:
    name = "grammar" if grammar else "json_schema"
    try:
        if grammar:
            source = llguidance.LLMatcher.grammar_from_lark(gbnf_to_lark(grammar))
        else:
            source = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=_JSON_LAYOUT)
    except RecursionError:
        raise SettingsError(f"{name} is nested too deeply.") from None
    except Exception as error:  # The GBNF parser raises the base class.
        raise SettingsError(f"{name} is not valid: {str(error)[:400]}") from None
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(tokenizer, source, log_level=0, limits=limits)
    if matcher.is_error():
        raise SettingsError(f"{name} cannot be used: {matcher.get_error()[:400].strip()}")
    return matcher
