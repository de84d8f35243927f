"""Finds out how a chat template writes tools, calls and reasoning, by rendering examples."""

from collections.abc import Mapping, Sequence
from typing import Any

import regex

from entropy_sampler.chat.repair import Message
from entropy_sampler.chat.template import GREETING, ChatTemplate
from entropy_sampler.chat.tools.calls import CallFormat, Tools
from entropy_sampler.chat.tools.formats import FORMATS, HERMES
from entropy_sampler.chat.tools.parser import head_regex, parse_call
from entropy_sampler.chat.variables import tool_variables
from entropy_sampler.errors import PromptError

_NAME, _ID = "probe_tool", "a1b2c3d4e"
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"name": _NAME, "description": "A tool.", "parameters": _SCHEMA}
_TOOLS = tool_variables([{"type": "function", "function": _TOOL}])
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": {"key": "value"}}}
_CALLING: list[Message] = [
    *GREETING,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Done.", "tool_call_id": _ID, "name": _NAME},
]


def call_format_of(template: ChatTemplate) -> CallFormat:
    """The format that parses a call as the template renders it, or else Hermes's."""
    text = _rendered(template, _CALLING, _TOOLS).rpartition(GREETING[0]["content"])[2]
    usual = [(form, form) for form in FORMATS.values()]
    others = [(form, other) for form in FORMATS.values() for other in form.others]
    for form, each in usual + others:
        tools, pattern = Tools([], {_NAME: _SCHEMA}, form), head_regex(each, each.start)
        for head in regex.finditer(pattern, text, names=[_NAME], ignore_unused=True):
            name = head.groupdict().get("name") or ""
            call = parse_call(each, tools, name, text, head.end(), final=False)
            if call.end and call[:2] == (_NAME, '{"key": "value"}'):
                return form
    return HERMES


def teaches_calls(template: ChatTemplate, form: CallFormat) -> bool:
    """Whether the template tells the model of the tools, for calls in that format."""
    text = _rendered(template, GREETING, _TOOLS)
    return _NAME in text and (form is not HERMES or HERMES.start in text)


def source_and_example(template: ChatTemplate) -> str:
    """Its source, and a reply with reasoning, since some templates put their tags together."""
    reply = {"role": "assistant", "content": "Hi.", "reasoning_content": "Hm."}
    return template.source + _rendered(template, [*GREETING, reply], {})


def _rendered(
    template: ChatTemplate, messages: Sequence[Message], variables: Mapping[str, Any]
) -> str:
    try:
        return template.render(messages, "new", variables)
    except PromptError:
        return ""
