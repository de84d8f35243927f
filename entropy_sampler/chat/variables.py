"""The inputs to a chat template, other than the messages."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from entropy_sampler.chat.tools.calls import Tools

Ending = Literal["reply", "new", "none"]


@dataclass(frozen=True, slots=True)
class ChatOptions:
    variables: Mapping[str, Any] = field(default_factory=dict)
    """Extra template variables, such as `enable_thinking`."""
    tools: Tools | None = None
    ending: Ending = "reply"
    """`reply` continues a final assistant message or else adds the generation prompt.

    `new` always adds the generation prompt, and `none` never does.
    """


def tool_variables(definitions: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {"tools": definitions, "functions": json.dumps(definitions)}


def simplified(schema: Any) -> Any:
    """Without a list of types, and with defaults as text: some templates fail on the others."""
    if isinstance(schema, list):
        return list(map(simplified, schema))
    if not isinstance(schema, dict):
        return schema
    changed = {key: simplified(value) for key, value in schema.items()}
    if isinstance(types := changed.get("type"), list) and types:
        changed["type"] = next((each for each in types if each != "null"), "null")
    if not isinstance(default := changed.get("default", ""), str | dict):
        changed["default"] = json.dumps(default)
    return changed
