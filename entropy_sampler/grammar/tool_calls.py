"""Builds the Lark grammar of a reply's tool calls, from their format and their schemas."""

import re
from collections.abc import Mapping
from typing import Any

from entropy_sampler.chat.tools.calls import (
    PLACEHOLDER,
    CallFormat,
    Parameters,
    Schema,
    Tools,
    to_json,
    without_optional,
)
from entropy_sampler.grammar.lark import ANY_TEXT, LarkWriter
from entropy_sampler.text.subschemas import mapping, names, types_of

_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
_MAX_COPIED_CHARACTERS = 200_000  # Each parameter with a `$ref` gets a copy of all definitions.


def calls_rule(tools: Tools, lark: LarkWriter) -> str:
    form = tools.format
    return f"{lark.text(form.start)} {_after_start(form, tools.schemas, tools.is_parallel, lark)}"


def text_or_calls_rule(tools: Tools, header: str, tags: tuple[str, ...], lark: LarkWriter) -> str:
    """Any text, until a call begins. The text may have a `header`, and `tags` in it."""
    schemas = {n: s if n in tools.strict else _types_only(s) for n, s in tools.schemas.items()}
    tokens = " | ".join(lark.text(tag) for tag in tags if lark.has_control_token(tag))
    text = f"({ANY_TEXT} ({tokens}))*" if tokens else ""
    if not tools.format.start:
        answer = f"{lark.text(header)} {text} {ANY_TEXT}" if header else r"/\s*[^\s{](.|\n)*/"
        return f"{answer} | {_after_start(tools.format, schemas, tools.is_parallel, lark)}"
    forms = {form.start: form for form in reversed(tools.format.variants)}
    calls = (
        f"{lark.text_until(start)} {_after_start(form, schemas, tools.is_parallel, lark)}"
        for start, form in forms.items()
    )
    opening = f"({lark.text(header)})?" if header else ""
    return f"{opening} {text} ({' | '.join([ANY_TEXT, *calls])})"


def _after_start(
    form: CallFormat, schemas: Mapping[str, Schema], is_parallel: bool, lark: LarkWriter
) -> str:
    def one(name: str, schema: Schema) -> str:
        if form.parameters and _is_expressible(schema):
            arguments = _parameters(form.parameters, schema, lark)
        else:
            arguments = lark.json(schema)
        before, after = form.expanded_call.split("$arguments")
        return f"{_pattern(before, lark, name=name)} {arguments} {_pattern(after, lark)}"

    call = lark.rule(" | ".join(one(name, schema) for name, schema in schemas.items()))
    may_repeat = is_parallel and form.between is not None
    more = f"({_pattern(form.between or '', lark)} {call})*" if may_repeat else ""
    return f"{call} {more} {_pattern(form.end, lark)}"


def _pattern(pattern: str, lark: LarkWriter, **values: str) -> str:
    """A line break is optional, since the models of one family differ in that."""
    filled = PLACEHOLDER.sub(lambda found: values.get(found[0][1:], found[0]), pattern)
    rules = {"\n": r'"\n"?', "$id": "/[0-9a-zA-Z]{1,24}/"}
    return " ".join(rules.get(part) or lark.text(part) for part in re.split(r"(\n|\$id)", filled))


def _parameters(form: Parameters, schema: Schema, lark: LarkWriter) -> str:
    """In the schema's order. `rest` is the rule for those after one that was written."""
    first = rest = ""
    for key, param in reversed(schema["properties"].items()):
        one = lark.rule(_parameter(form, key, param, schema, lark))
        is_optional = key not in schema.get("required", ())
        first = lark.rule(f"{one} {rest} | {first}" if is_optional else f"{one} {rest}")
        rest = lark.rule(f"({lark.text(form.separator)} {one}){'?' if is_optional else ''} {rest}")
    return first


def _parameter(form: Parameters, key: str, param: Schema, root: Schema, lark: LarkWriter) -> str:
    is_string, kind = param.get("type") == "string", param.get("type")
    kind = "number" if kind == "integer" else kind if isinstance(kind, str) else "object"
    kind = form.type_names[not is_string] if form.type_names else kind
    before, after = without_optional(form.pattern).split("$value")
    head = _pattern(before.rstrip("\n"), lark, key=key, type=kind)
    head += " " + lark.text(before[len(before.rstrip("\n")) :])
    ending = after.replace("$key", key).rstrip("\n")
    if not is_string or not (after or form.quote):
        shared = _definitions(root) if _has_ref(param) else {}
        value = f"{lark.json(shared | dict(param))} {lark.text(ending)}"
    elif "enum" in param:
        choices = (form.quote + choice + form.quote + ending for choice in param["enum"])
        value = f"({' | '.join(map(lark.text, choices))})"
    else:
        value = f"{lark.text(form.quote)} {lark.text_until(form.quote + ending)}"
    return f"{head} {value} {_pattern(after[len(after.rstrip()) :], lark)}"


def _types_only(schema: Schema) -> Schema:
    """For a tool that is not strict: what any schema allows to be enforced."""
    if not (properties := mapping(dict(schema), "properties")):
        return {"type": "object"}
    required = [key for key in names(dict(schema), "required") if key in properties]
    types = {
        key: types_of([p] if isinstance(p, dict) else [], dict(schema))
        for key, p in properties.items()
    }
    loose = {key: {"type": "string"} if kinds == {"string"} else {} for key, kinds in types.items()}
    return {
        "type": "object",
        "properties": loose,
        "required": required,
        "additionalProperties": False,
    }


def _is_expressible(schema: Schema) -> bool:
    """Whether it can be enforced parameter by parameter. If not, the arguments are JSON."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return False
    return (
        schema.keys() <= {"type", "properties", "required", "additionalProperties", *_ANNOTATIONS}
        and schema.get("additionalProperties") is False
        and all(isinstance(key, str) and key in properties for key in required)
        and all(re.fullmatch(r"[\w.-]{1,200}", key) for key in properties)
        and all(_is_simple(param, schema) for param in properties.values())
        and sum(map(_has_ref, properties.values())) * len(to_json(_definitions(schema)))
        <= _MAX_COPIED_CHARACTERS
    )


def _definitions(schema: Schema) -> dict[str, Any]:
    return {key: schema[key] for key in ("$defs", "definitions") if key in schema}


def _has_ref(param: Schema) -> bool:
    return '"$ref"' in to_json(param)


def _is_simple(param: Any, root: Schema) -> bool:
    if not isinstance(param, dict) or '"#"' in to_json(param) or "#/properties" in to_json(param):
        return False
    if param.get("type") != "string":  # JSON's rule would put quotes around a bare string.
        return types_of([param], dict(root)) != {"string"}
    choices = param.get("enum", [""])
    is_text = isinstance(choices, list) and choices and all(isinstance(c, str) for c in choices)
    return bool(is_text and param.keys() <= {"type", "enum", *_ANNOTATIONS})
