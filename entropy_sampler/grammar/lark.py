"""Builds the Lark grammar around a request's own grammar: the reply header and tool calls."""

import json
import re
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
_BRACKETED = re.compile(r"(<[^<>\s]+>|\[[A-Z_/]+\])")


class LarkWriter:
    def __init__(self, vocab: Vocab) -> None:
        self._vocab = vocab
        self._rules: dict[str, str] = {}  # Maps each definition to its rule name.

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(name + rule for rule, name in self._rules.items())])

    def text(self, text: str) -> str:
        parts = [""]
        for part in _BRACKETED.split(text):
            if (token := self._control_token(part)) is None:
                parts[-1] += part
            else:
                parts += [f"<[{token}]>", ""]
        written = (p if i % 2 else json.dumps(p, ensure_ascii=False) for i, p in enumerate(parts))
        return " ".join(each for each in written if each != '""')

    def json(self, schema: Mapping[str, Any]) -> str:
        source = adapt_schema(json.dumps({**schema, "x-guidance": JSON_LAYOUT}))
        return self._define(f": %json {source}")

    def text_until(self, ending: str) -> str:
        return self._define(rf"[suffix={json.dumps(ending)}]: /(.|\n)*/")

    def _define(self, rule: str) -> str:
        return self._rules.setdefault(rule, f"part_{len(self._rules)}")

    def _control_token(self, text: str) -> int | None:
        tokens = self._vocab.tokenize(text, parse_special=True)
        return tokens[0] if len(tokens) == 1 and tokens[0] in self._vocab.control_tokens else None
