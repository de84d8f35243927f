"""Mistral's tool calls: `[TOOL_CALLS]` and a JSON list, or `[TOOL_CALLS]NAME[ARGS]{...}`."""

import re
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

_TAG = "[TOOL_CALLS]"
_HEAD = re.compile(r"\[TOOL_CALLS\]\s*([^\s\[]+)\s*(?:\[CALL_ID\][^\[]*)?\[ARGS\]")


class Mistral(CallFormat):
    openings = (_TAG,)
    other_markers = ("[CALL_ID]", "[ARGS]")

    def __init__(self, *, is_list: bool) -> None:
        self._is_list = is_list

    @classmethod
    def detect(cls, template: str) -> Self | None:
        return cls(is_list="[ARGS]" not in template) if _TAG in template else None

    def read(self, text: str, schemas: Mapping[str, Schema]) -> list[Call] | None:
        entries, rest = [], text
        while head := _HEAD.match(rest):
            arguments, rest = read_json(rest[head.end() :])
            entries.append({"name": head[1], "arguments": arguments})
        if not entries:
            entries, rest = read_json(text.removeprefix(_TAG))
        calls = list(map(as_call, entries)) if isinstance(entries, list) and not rest else []
        return [call for call in calls if call] if calls and all(calls) else None

    def write(self, call: Call) -> str:
        if self._is_list:
            return _TAG + to_json([call._asdict()])
        return f"{_TAG}{call.name}[ARGS]{to_json(call.arguments)}"

    def rule(self, name: str, schema: Schema, lark: Lark) -> str:
        if self._is_list:
            head = f'{{"name": {to_json(name)}, "arguments": '
            return f'{lark.text(head)} {lark.json(schema)} "}}"'
        return f"{lark.text(f'{_TAG}{name}[ARGS]')} {lark.json(schema)}"

    def sequence(self, call: str, lark: Lark, *, is_parallel: bool) -> str:
        if not self._is_list:
            return f"{call}+" if is_parallel else call
        more = f'(", " {call})*' if is_parallel else ""
        return f'{lark.text(f"{_TAG}[")} {call} {more} "]"'
