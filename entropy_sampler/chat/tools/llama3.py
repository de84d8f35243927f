"""Llama 3's tool calls: the whole reply is `{"name": ..., "parameters": ...}`."""

from collections.abc import Mapping
from typing import Self

from entropy_sampler.chat.tools.calls import (
    Call,
    CallFormat,
    Lark,
    Schema,
    as_call,
    read_json,
    to_json,
)

_TAG = "<|python_tag|>"


class Llama3(CallFormat):
    openings = (_TAG, '{"name"', '{"type"')
    is_whole_reply = True

    @classmethod
    def detect(cls, template: str) -> Self | None:
        return cls() if "ipython" in template and '"parameters": ' in template else None

    def read(self, text: str, schemas: Mapping[str, Schema]) -> list[Call] | None:
        calls, rest = [], text.removeprefix(_TAG)
        while rest:
            value, rest = read_json(rest.removeprefix(";"))
            # Nothing else marks a call, so JSON that names no tool is an answer.
            if (call := as_call(value)) is None or call.name not in schemas:
                return None
            calls.append(call)
        return calls or None

    def write(self, call: Call) -> str:
        return to_json({"name": call.name, "parameters": call.arguments})

    def rule(self, name: str, schema: Schema, lark: Lark) -> str:
        head = f'{{"name": {to_json(name)}, "parameters": '
        return f'{lark.text(head)} {lark.json(schema)} "}}"'
