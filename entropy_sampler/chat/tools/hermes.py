"""Hermes, Qwen3 and SmolLM3: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""

from collections.abc import Mapping
from typing import Self

from entropy_sampler.chat.tools.calls import (
    Call,
    CallFormat,
    Lark,
    Schema,
    Tools,
    as_call,
    read_json,
    to_json,
)


class Hermes(CallFormat):
    openings: tuple[str, ...] = ("<tool_call>",)
    closing = "</tool_call>"

    @classmethod
    def detect(cls, template: str) -> Self | None:
        has_json = 'arguments":' in template.replace("\\", "")
        return cls() if "<tool_call>" in template and has_json else None

    def read(self, text: str, schemas: Mapping[str, Schema]) -> list[Call] | None:
        value, rest = read_json(text.removeprefix(self.openings[0]))
        call = as_call(value)
        return [call] if call and rest in ("", self.closing) else None

    def write(self, call: Call) -> str:
        return f"{self.openings[0]}\n{to_json(call._asdict())}\n{self.closing}"

    def rule(self, name: str, schema: Schema, lark: Lark) -> str:
        head = f'{self.openings[0]}\n{{"name": {to_json(name)}, "arguments": '
        return " ".join((lark.text(head), lark.json(schema), lark.text(f"}}\n{self.closing}")))

    def sequence(self, call: str, lark: Lark, *, is_parallel: bool) -> str:
        return f'{call} ("\\n" {call})*' if is_parallel else call


def instructions(tools: Tools) -> str:
    """A system prompt that teaches this format, for a template with no format that we parse."""
    listed = "\n".join(to_json(definition["function"]) for definition in tools.definitions)
    example = Hermes().write(Call("NAME", {"ARGUMENT": "VALUE"}))
    when = "Reply by calling one," if tools.is_required else "If you need one, call it"
    return f"You have these tools:\n{listed}\n\n{when} in this form:\n{example}"
