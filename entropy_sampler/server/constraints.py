"""The request fields that constrain the output. Each is enforced, or the request is refused."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, ConfigDict, Field

from entropy_sampler.server.bodies import Body
from entropy_sampler.server.errors import ApiError, unsupported

_Schema = dict[str, Any] | str | None
_Choices = Annotated[list[str], Field(fail_fast=True)] | None
_ANY_OBJECT = {"type": "object"}
# Constraints of vLLM, SGLang, TabbyAPI and llama.cpp that this server cannot enforce.
_UNSUPPORTED = (
    "guided_regex", "regex", "regex_pattern", "ebnf", "structural_tag", "allowed_token_ids",
    "grammar_lazy",
)  # fmt: skip
# Options of vLLM's grammar backends, which are safe to ignore.
_IGNORED_OPTIONS = (
    "disable_fallback", "disable_any_whitespace", "disable_additional_properties",
    "whitespace_pattern",
)  # fmt: skip


class NamedSchema(Body):
    definition: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(Body):
    """OpenAI nests the schema in `json_schema`. llama.cpp and TGI put it beside `type`."""

    model_config = ConfigDict(extra="allow")

    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: NamedSchema | None = None
    definition: dict[str, Any] | None = Field(
        None, validation_alias=AliasChoices("schema", "value")
    )

    def schemas(self) -> list[dict[str, Any]]:
        nested = self.json_schema.definition if self.json_schema else None
        found = [schema for schema in (nested, self.definition) if schema is not None][:1]
        is_unknown = self.model_extra and (self.type is None or "properties" in self.model_extra)
        if not found and (self.type == "json_schema" or self.json_schema or is_unknown):
            message = "response_format needs json_schema.schema."
            raise ApiError(400, message, param="response_format")
        return found


class StructuredOutputs(Body):
    """vLLM's `structured_outputs` field."""

    model_config = ConfigDict(extra="allow")

    json_schema: _Schema = Field(None, alias="json")
    json_object: bool | None = None
    choice: _Choices = None
    grammar: str | None = None


class ConstraintFields(Body):
    grammar: str | None = None
    json_schema: _Schema = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: _Schema = None
    guided_choice: _Choices = None
    guided_grammar: str | None = None
    grammar_string: str | None = None
    format: dict[str, Any] | Literal["json", "text", ""] | None = None

    def constraint(self) -> dict[str, Any]:
        """Reduces these fields to the settings `grammar` and `json_schema`, ignoring empty ones."""
        nested, form = self.structured_outputs or StructuredOutputs(json=None), self.response_format
        extra = nested.model_extra or {}
        if name := next((n for n in extra if extra[n] and n not in _IGNORED_OPTIONS), None):
            raise unsupported("structured_outputs", f"`{name[:40]}` in structured_outputs is")
        choices = [_choice_grammar(each) for each in (self.guided_choice, nested.choice) if each]
        grammars = [self.grammar, self.guided_grammar, self.grammar_string, nested.grammar]
        schemas = [self.json_schema, self.guided_json, nested.json_schema]
        schemas.append(self.format if isinstance(self.format, dict) else None)
        found: list[dict[str, Any]] = [{"grammar": each} for each in grammars + choices if each]
        found += [{"json_schema": each} for each in schemas if each]
        found += [{"json_schema": each} for each in (form.schemas() if form else ())]
        wants_json = nested.json_object or self.format == "json"
        wants_json = wants_json or (form is not None and form.type == "json_object")
        if wants_json and not any("json_schema" in each for each in found):
            found.append({"json_schema": _ANY_OBJECT})
        if any(each != found[0] for each in found):
            raise ApiError(400, "the request has several grammars or schemas. Give one of them.")
        return {"grammar": None, "json_schema": None} | (found[0] if found else {})


def reject_unsupported_constraints(body: dict[str, Any]) -> None:
    if name := next(filter(body.get, _UNSUPPORTED), None):
        raise unsupported(name, f"`{name}` is")
    nvidia = body.get("nvext")
    if isinstance(nvidia, dict) and any(nvidia[key] for key in nvidia if key.startswith("guided_")):
        raise unsupported("nvext", "a constraint in `nvext` is")


def _choice_grammar(choices: list[str]) -> str:
    literals = (
        "".join(c if c >= " " and c not in '"\\' else f"\\x{ord(c):02x}" for c in choice)
        for choice in choices
    )
    return "root ::= " + " | ".join(f'"{literal}"' for literal in literals)
