"""Parses a chat request's messages, tools and reasoning options into a `ChatPrompt`."""

import hashlib
import json
import re
import secrets
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from entropy_sampler.chat.renderer import ChatRenderer
from entropy_sampler.chat.tools.literals import as_json
from entropy_sampler.chat.variables import ChatOptions, Ending
from entropy_sampler.prompt.inputs import ChatPrompt
from entropy_sampler.server.apis.tool_fields import ToolFields
from entropy_sampler.server.bodies import Body, validate
from entropy_sampler.server.errors import ApiError
from entropy_sampler.server.options import MAX_MESSAGES, MAX_TOOLS

_CALL_ID_LENGTH = 9  # Mistral's templates require this length.
_TEXT_TYPES = (
    "text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal",
    "tool_reference",
)  # fmt: skip
_RESERVED_VARIABLES = {"messages", "add_generation_prompt", "tools", "bos_token", "eos_token"}


class Part(Body):
    type: str = Field(max_length=100)
    text: str | None = Field(
        None, validation_alias=AliasChoices("text", "refusal", "name", "tool_name")
    )

    def as_text(self) -> str:
        if self.type not in _TEXT_TYPES or self.text is None:
            message = f"only text is supported by this server, not a part of type {self.type!r}."
            raise ApiError(400, message, param="messages")
        return self.text


Role = Literal["system", "developer", "user", "assistant", "tool", "function"]
Content = str | Annotated[list[Part], Field(fail_fast=True)] | None


def text_of_content(content: Content, *, is_result: bool = False) -> str:
    """A tool's picture is not refused, since it would stay in the history and end the chat."""
    if isinstance(content, str):
        return content
    return "\n".join(
        f"[{part.type} left out: you read only text]"
        if is_result and part.type not in _TEXT_TYPES
        else part.as_text()
        for part in content or ()
    )


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    """A custom tool's text."""


class ToolCall(Body):
    id: str | None = None
    function: CalledFunction = Field(validation_alias=AliasChoices("function", "custom"))

    def for_template(self) -> dict[str, Any]:
        arguments = self.function.arguments or {}
        if self.function.input is not None:
            arguments = {"input": self.function.input}
        elif isinstance(arguments, str):
            # Templates need an object, and a malformed call must not end the conversation.
            text = as_json(arguments) or ""
            arguments = json.loads(text) if text.startswith("{") else {"text": arguments}
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": _short_id(self.id), "type": "function", "function": function}


class Message(Body):
    role: Role
    content: Content = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: list[ToolCall] | None = Field(None, max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None
    function_call: Any = None

    def for_template(self) -> dict[str, Any]:
        if self.role == "function" or self.function_call:
            message = "`function_call` is not supported by this server. Send `tool_calls`."
            raise ApiError(400, message, param="messages")
        extras = self.model_dump(include={"name", "reasoning_content"}, exclude_none=True)
        if isinstance(self.reasoning, str):
            extras.setdefault("reasoning_content", self.reasoning)
        if self.tool_calls and self.role == "assistant":
            extras["tool_calls"] = [call.for_template() for call in self.tool_calls]
        if self.role == "tool":
            extras["tool_call_id"] = _short_id(self.tool_call_id)
        text = text_of_content(self.content, is_result=self.role == "tool")
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text, **extras}


class TemplateFields(Body):
    """What every chat API takes beside its messages and tools."""

    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    # Clients turn reasoning on or off with different fields.
    enable_thinking: Any = None
    reasoning_effort: Any = None
    think: Any = None
    thinking: Any = None
    reasoning: Any = None

    def with_messages(self, **parts: Any) -> "ConversationFields":
        """These fields, with the messages and tools of another API in the chat API's form."""
        own = {name: getattr(self, name) for name in TemplateFields.model_fields}
        return validate(own | parts, ConversationFields)


class ConversationFields(TemplateFields, ToolFields):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)

    def _template_messages(self) -> list[dict[str, Any]]:
        """Some templates name the tool that a result is from. Calls with one id go in order."""
        messages = [message.for_template() for message in self.messages]
        unanswered: dict[str, list[str]] = {}
        for message in messages:
            calls = message.get("tool_calls", ())
            unanswered |= {call["id"]: [] for call in calls}
            for call in calls:
                unanswered[call["id"]].append(call["function"]["name"])
            if names := unanswered.get(message.get("tool_call_id", "")):
                message.setdefault("name", names.pop(0) if names[1:] else names[0])
        return messages

    def prompt(self, renderer: ChatRenderer) -> ChatPrompt:
        options = ChatOptions(self._variables(), self.offered_tools(renderer), self._ending())
        return ChatPrompt(self._template_messages(), options)

    def _variables(self) -> dict[str, Any]:
        given = (self.chat_template_kwargs or {}).items()
        variables = {k: v for k, v in given if k not in _RESERVED_VARIABLES and v is not None}
        nested = self.reasoning if isinstance(self.reasoning, dict) else {}
        efforts = (self.reasoning_effort, nested.get("effort"), self.think)
        effort = next((each for each in efforts if each in _EFFORTS), None)
        kind = self.thinking.get("type") if isinstance(self.thinking, dict) else self.thinking
        values = (
            variables.pop("enable_thinking", None),
            variables.get("thinking"),
            self.enable_thinking,
            self.think,
            kind,
            nested.get("enabled"),
            effort and effort != "none",
        )
        switches = (_BOOLEANS.get(str(value).lower()) for value in values)
        if (thinks := next((each for each in switches if each is not None), None)) is not None:
            variables["enable_thinking"] = thinks
        if effort not in (None, "none"):
            variables.setdefault("reasoning_effort", effort)
        return variables

    def _ending(self) -> Ending:
        if self.add_generation_prompt and self.continue_final_message:
            message = "add_generation_prompt and continue_final_message are both true. Give one."
            raise ApiError(400, message, param="continue_final_message")
        ends_with_reply = self.messages[-1].role == "assistant"
        if ends_with_reply and self.continue_final_message is not False:
            return "reply"
        return "none" if self.add_generation_prompt is False else "new"


_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_BOOLEANS = {
    **dict.fromkeys(("true", "1", "on", "yes", "enabled", "adaptive"), True),
    **dict.fromkeys(("false", "0", "off", "no", "disabled"), False),
}


def new_call_id() -> str:
    return secrets.token_hex(_CALL_ID_LENGTH)[:_CALL_ID_LENGTH]


def _short_id(given: str | None) -> str:
    """Maps any tool call id to one that Mistral's templates accept."""
    if re.fullmatch(f"[a-zA-Z0-9]{{{_CALL_ID_LENGTH}}}", given or ""):
        return str(given)
    return hashlib.sha256((given or "").encode()).hexdigest()[:_CALL_ID_LENGTH]
