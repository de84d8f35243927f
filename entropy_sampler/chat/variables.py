"""What a chat template is told beside the messages."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from entropy_sampler.chat.tools.calls import Tools

Ending = Literal["reply", "new", "none"]


@dataclass(frozen=True, slots=True)
class ChatOptions:
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the template, such as `enable_thinking`."""
    tools: Tools | None = None
    ending: Ending = "reply"
    """`reply` continues a last message of the assistant's, and `new` opens another turn."""


def tool_variables(definitions: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {"tools": definitions, "functions": json.dumps(definitions)}
