"""Qwen3-Coder, Qwen3.5, Nemotron and Seed-OSS: `<function=NAME><parameter=KEY>`."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

from entropy_sampler.chat.tools.calls import Call, Lark, Schema, read_json, to_json
from entropy_sampler.chat.tools.hermes import Hermes
from entropy_sampler.text.subschemas import mapping, walk
from entropy_sampler.text.subschemas import parts as parts_of

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_NEXT_PARAMETER = re.compile(r"(?:\A|</parameter>)\s*(?:<parameter=([^>\n]+)>|\Z)")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_JSON_TYPES = {
    dict: {"object"}, list: {"array"}, bool: {"boolean"}, type(None): {"null"},
    int: {"integer", "number"}, float: {"integer", "number"}, str: {"string"},
}  # fmt: skip
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
_MAX_COPIED_CHARACTERS = 200_000  # Each parameter with a `$ref` gets a copy of all definitions.


class QwenXml(Hermes):
    """Strings are unquoted. A schema that this cannot express falls back to Hermes's JSON."""

    def __init__(self, tag: str = "tool_call") -> None:
        self.openings, self.closing = (f"<{tag}>",), f"</{tag}>"

    @classmethod
    def detect(cls, template: str) -> Self | None:
        tag = next((t for t in ("tool_call", "seed:tool_call") if f"<{t}>" in template), None)
        return cls(tag) if tag and "<function=" in template and "<parameter=" in template else None

    def read(self, text: str, schemas: Mapping[str, Schema]) -> list[Call] | None:
        inner = text.removeprefix(self.openings[0]).removesuffix(self.closing)
        if not (function := _FUNCTION.fullmatch(inner)):
            return super().read(text, schemas)
        before, *parts = _NEXT_PARAMETER.split(function[2])
        if before or parts[-2:] != [None, ""]:
            return None
        schema = dict(schemas.get(function[1], {}))
        arguments = {
            key: _value(value, _parameter_types(schema, key))
            for key, value in zip(parts[:-2:2], parts[1:-2:2], strict=True)
        }
        return [Call(function[1], arguments)]

    def write(self, call: Call) -> str:
        parameters = "".join(
            f"<parameter={key}>\n{value if isinstance(value, str) else to_json(value)}\n"
            "</parameter>\n"
            for key, value in call.arguments.items()
        )
        function = f"<function={call.name}>\n{parameters}</function>"
        return f"{self.openings[0]}\n{function}\n{self.closing}"

    def rule(self, name: str, schema: Schema, lark: Lark) -> str:
        if not _is_expressible(schema):
            return super().rule(name, schema, lark)
        parts, ending = [lark.text(f"{self.openings[0]}\n<function={name}>\n")], "\n</parameter>\n"
        for key, param in schema["properties"].items():
            if param.get("type") != "string":
                shared = _definitions(schema) if _has_ref(param) else {}
                value = f"{lark.json(shared | param)} {lark.text(ending)}"
            elif "enum" in param:
                value = f"({' | '.join(lark.text(choice + ending) for choice in param['enum'])})"
            else:
                value = lark.text_until(ending)
            head = lark.text(f"<parameter={key}>\n")
            optional = "" if key in schema.get("required", ()) else "?"
            parts.append(f"({head} {value}){optional}")
        return " ".join([*parts, lark.text(f"</function>\n{self.closing}")])


def _is_expressible(schema: Schema) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return False
    return (
        schema.keys() <= {"type", "properties", "required", "additionalProperties", *_ANNOTATIONS}
        and schema.get("additionalProperties") is False
        and all(isinstance(key, str) and key in properties for key in required)
        and all(re.fullmatch(r"[^>\n]+", key) and _is_simple(properties[key]) for key in properties)
        and not any(_is_indirect_string(schema, key) for key in properties)
        and sum(map(_has_ref, properties.values())) * len(to_json(_definitions(schema)))
        <= _MAX_COPIED_CHARACTERS
    )


def _definitions(schema: Schema) -> dict[str, Any]:
    return {key: schema[key] for key in ("$defs", "definitions") if key in schema}


def _has_ref(param: Schema) -> bool:
    return '"$ref"' in to_json(param)


def _is_simple(param: Any) -> bool:
    if not isinstance(param, dict) or '"#"' in to_json(param) or "#/properties" in to_json(param):
        return False
    choices = param.get("enum", [""])
    is_text = isinstance(choices, list) and choices and all(isinstance(c, str) for c in choices)
    return param.get("type") != "string" or bool(
        is_text and param.keys() <= {"type", "enum", *_ANNOTATIONS}
    )


def _is_indirect_string(schema: Schema, key: str) -> bool:
    """Whether it is a string only via `$ref` or the like. Its JSON rule would add quotes to it."""
    is_plain = schema["properties"][key].get("type") == "string"
    return not is_plain and _parameter_types(dict(schema), key) == {"string"}


def _value(written: str, allowed: set[str]) -> Any:
    """Parses a value as JSON if that gives an allowed type, and otherwise keeps it as a string."""
    text = written.removeprefix("\n").removesuffix("\n")
    if allowed == {"string"}:
        return text
    value, rest = read_json(_PYTHON_WORDS.get(text.strip(), text))
    is_json = text.strip() and not rest and (not allowed or allowed & _JSON_TYPES[type(value)])
    return value if is_json else text


def _parameter_types(root: dict[str, Any], key: str) -> set[str]:
    """The JSON types that a parameter may have; empty if the schema does not say."""
    described = partial(parts_of, root=root)
    declared = (mapping(each, "properties").get(key) for each in walk([root], described))
    types: set[str] = set()
    for schema in walk([each for each in declared if isinstance(each, dict)], described):
        named, values = schema.get("type", []), schema.get("enum")
        types.update(map(str, named if isinstance(named, list) else [named]))
        values = [schema["const"]] if "const" in schema else values
        for value in values if isinstance(values, list) else ():
            types |= _JSON_TYPES[type(value)]
    return types
