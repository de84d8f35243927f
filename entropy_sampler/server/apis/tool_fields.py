"""Parses a request's tools, as OpenAI's chat API has them."""

import re
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from entropy_sampler.chat.renderer import ChatRenderer
from entropy_sampler.chat.tools.calls import Tools
from entropy_sampler.server.bodies import Body
from entropy_sampler.server.errors import ApiError, unsupported
from entropy_sampler.server.options import MAX_TOOL_NAME_LENGTH, MAX_TOOLS


class Function(Body):
    name: str = Field(max_length=MAX_TOOL_NAME_LENGTH)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not re.fullmatch(r'[^\s<>\[\]"\\$]+', name):
            raise ValueError(f'a tool needs a name without spaces or <>[]"\\$, not {name!r}')
        return name

    def for_template(self) -> dict[str, Any]:
        parameters = {"type": "object", "properties": {}, **(self.parameters or {})}
        function = {"name": self.name, "description": self.description or ""}
        return {"type": "function", "function": {**function, "parameters": parameters}}

    def schema_of_arguments(self) -> dict[str, Any]:
        """The tool's schema, with `additionalProperties` false unless the schema sets it."""
        schema = {**(self.parameters or {"properties": {}}), "type": "object"}
        is_listed = "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf"}
        return {"additionalProperties": False, **schema} if is_listed else schema


class Custom(Function):
    """A tool that takes free text. The model is shown its grammar, and is not held to it."""

    format: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _with_one_parameter(self) -> Self:
        nested = (self.format or {}).get("grammar")
        grammar = (nested if isinstance(nested, dict) else self.format or {}).get("definition")
        about = f"Text that follows this grammar:\n{grammar}" if grammar else "Any text."
        properties = {"input": {"type": "string", "description": about}}
        self.parameters = {"properties": properties, "required": ["input"]}
        return self


class Tool(Body):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    def as_function(self, path: str = "tool_choice") -> Function:
        if (function := self.custom if self.type == "custom" else self.function) is None:
            message = f"{path}: a tool of type {self.type} needs `{self.type}`."
            raise ApiError(400, message, param=path.partition(".")[0])
        return function


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class ToolSubset(Body):
    allowed_tools: AllowedTools


class ToolFields(Body):
    tools: list[Tool] | None = Field(None, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required", "any"] | ToolSubset | Tool | None = Field(
        None, union_mode="left_to_right"
    )
    parallel_tool_calls: bool | None = None
    functions: Any = None

    def offered_tools(self, renderer: ChatRenderer) -> Tools | None:
        functions = [tool.as_function(f"tools.{n}") for n, tool in enumerate(self.tools or ())]
        choice = self.tool_choice
        if self.functions and choice != "none":
            raise unsupported("functions", "that older form of `tools` is")
        is_required, allowed = choice not in (None, "none", "auto"), functions
        if isinstance(choice, Tool):
            allowed = [each for each in functions if each.name == choice.as_function().name]
        elif isinstance(choice, ToolSubset):
            is_required = choice.allowed_tools.mode == "required"
            names = {tool.as_function().name for tool in choice.allowed_tools.tools}
            allowed = functions = [each for each in functions if each.name in names]
        if is_required and not allowed:
            message = "tool_choice asks for a tool that `tools` does not list."
            raise ApiError(400, message, param="tool_choice")
        if choice == "none" or not allowed:
            return None
        return Tools(
            [function.for_template() for function in functions],
            {function.name: function.schema_of_arguments() for function in allowed},
            renderer.call_format,
            is_required,
            self.parallel_tool_calls is not False and not isinstance(choice, Tool),
            frozenset(each.name for each in allowed if each.strict),
            frozenset(each.name for each in allowed if isinstance(each, Custom)),
        )
