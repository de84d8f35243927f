"""Writes the rules of the Lark grammar that surrounds a request's own grammar."""

import json
from collections.abc import Mapping
from typing import Any

from entropy_sampler.grammar.schemas import adapt_schema
from llama_capi import Vocab

# Given free whitespace, a small model may generate nothing else.
JSON_LAYOUT: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,  # `adapt_schema` has checked that the alternatives exclude each other.
}
ANY_JSON_LAYOUT: Any = {"whitespace_pattern": r"[ \t\n]{0,40}", "coerce_one_of": True}
ANY_TEXT = r"/(.|\n)*/"


class LarkWriter:
    def __init__(self, vocab: Vocab) -> None:
        self._vocab = vocab
        self._rules: dict[str, str] = {}  # Maps each definition to its rule name.

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(name + rule for rule, name in self._rules.items())])

    def text(self, text: str) -> str:
        """Exactly this text. A control token's name stands for that token."""
        parts = filter(lambda part: part != "", self._split(text))
        return " ".join(f"<[{p}]>" if isinstance(p, int) else literal(p) for p in parts)

    def json(self, schema: Mapping[str, Any]) -> str:
        source = adapt_schema(json.dumps({**schema, "x-guidance": JSON_LAYOUT}))
        return self._define(f": %json {source}")

    def rule(self, body: str) -> str:
        return self._define(f": {body}")

    def text_until(self, ending: str) -> str:
        """Any text, and then `ending`."""
        if not self.has_control_token(ending):
            return self._define(f"[lazy]: {ANY_TEXT} {literal(ending)}")
        plain = str(self._split(ending)[0])
        # One lexeme, since any text would take in the plain start of the ending too.
        lexeme = "/(.|\\n)*" + "".join(f"\\x{{{ord(each):x}}}" for each in plain) + "/"
        return f"{lexeme} {self.text(ending.removeprefix(plain))}"

    def has_control_token(self, text: str) -> bool:
        return len(self._split(text)) > 1

    def _define(self, rule: str) -> str:
        return self._rules.setdefault(rule, f"part_{len(self._rules)}")

    def _split(self, text: str) -> list[str | int]:
        """Plain text and control tokens by turns."""
        parts: list[str | int] = []
        for token in self._vocab.tokenize(text, parse_special=True):
            if token in self._vocab.control_tokens and (name := self._vocab.text(token)) in text:
                before, _, text = text.partition(name)
                parts += [before, token]
        return [*parts, text]


def literal(text: str) -> str:
    """Lark's strings are JSON's, except that they cannot hold a bare DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
