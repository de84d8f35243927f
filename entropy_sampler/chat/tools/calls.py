"""The interface and helpers shared by all tool-call formats."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

Schema = Mapping[str, Any]


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Lark(Protocol):
    """Builds rule fragments in llguidance's Lark syntax."""

    def text(self, text: str) -> str:
        """Exactly this text. Control-token text matches the control token."""

    def json(self, schema: Schema) -> str:
        """A JSON value that fits the schema."""

    def text_until(self, ending: str) -> str:
        """Any text, and then `ending`."""


class CallFormat:
    openings: tuple[str, ...]
    """Calls start with one of these."""
    closing = ""
    """The text that ends a call. Without it, calls run to the end of the reply."""
    other_markers: tuple[str, ...] = ()
    """Other text in a call that may be a control token."""
    is_whole_reply = False
    """Whether an opening counts only at the answer's start."""

    @classmethod
    def detect(cls, template: str) -> Self | None:
        raise NotImplementedError

    def read(self, text: str, schemas: Mapping[str, Schema]) -> list[Call] | None:
        """The calls in `text`, which starts with an opening. None if it is malformed."""
        raise NotImplementedError

    def write(self, call: Call) -> str:
        """The call as text. Used for chat history, if the template cannot render `tool_calls`."""
        raise NotImplementedError

    def rule(self, name: str, schema: Schema, lark: Lark) -> str:
        """The grammar of one call."""
        raise NotImplementedError

    def sequence(self, call: str, lark: Lark, *, is_parallel: bool) -> str:
        """The grammar of all the calls in a reply, given the grammar of one."""
        return call


@dataclass(frozen=True)
class Tools:
    """The tools that a request offers, and how the model may use them."""

    definitions: Sequence[Mapping[str, Any]]
    """As in OpenAI's API, for the chat template."""
    schemas: Mapping[str, Schema]
    """The parameters of each tool that may be called."""
    format: CallFormat
    is_required: bool
    is_parallel: bool

    def grammar(self, lark: Lark) -> str:
        rules = (self.format.rule(name, schema, lark) for name, schema in self.schemas.items())
        return self.format.sequence(f"({' | '.join(rules)})", lark, is_parallel=self.is_parallel)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_json(text: str) -> tuple[Any, str]:
    """The JSON value at the start of `text`, and the rest. `(None, text)` if there is none."""
    try:
        # Models put real line breaks in strings.
        value, end = json.JSONDecoder(strict=False).raw_decode(text.lstrip())
        # NaN, 1e999 and lone surrogates could not be sent to the client.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return None, text
    return value, text.lstrip()[end:].strip()


def as_call(value: object) -> Call | None:
    """The call that a JSON object with a name and arguments describes, else None."""
    if not (isinstance(value, dict) and isinstance(name := value.get("name"), str) and name):
        return None
    arguments = value.get("arguments", value.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = read_json(arguments)[0]
    return Call(name, arguments) if isinstance(arguments, dict) else None
