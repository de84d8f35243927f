"""gpt-oss's tool calls: a message addressed `to=functions.NAME`."""

import re
from collections.abc import Mapping
from typing import Self

from entropy_sampler.chat.tools.calls import Call, CallFormat, Lark, Schema, read_json, to_json

_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")


class Harmony(CallFormat):
    openings = ("to=functions.",)
    other_markers = ("<|constrain|>",)

    @classmethod
    def detect(cls, template: str) -> Self | None:
        return cls() if "<|channel|>commentary" in template else None

    def read(self, text: str, schemas: Mapping[str, Schema]) -> list[Call] | None:
        header, _, body = text.partition("<|message|>")
        recipient, (arguments, rest) = _RECIPIENT.search(header), read_json(body)
        if not recipient or rest or not isinstance(arguments, dict):
            return None
        return [Call(recipient[1], arguments)]

    def write(self, call: Call) -> str:
        return f"I called functions.{call.name} with {to_json(call.arguments)}."

    def rule(self, name: str, schema: Schema, lark: Lark) -> str:
        header = f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
        return f"{lark.text(header)} {lark.json(schema)}"
