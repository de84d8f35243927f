"""Finds the schemas within a JSON schema."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
_BY_NAME = ("properties", "patternProperties")
_JSON_TYPES = {
    dict: {"object"}, list: {"array"}, bool: {"boolean"}, type(None): {"null"},
    int: {"integer", "number"}, float: {"integer", "number"}, str: {"string"},
}  # fmt: skip
_BY_PLACE = ("items", "prefixItems", "additionalItems", "additionalProperties")


def referred_to(schema: Schema, root: Schema) -> list[Schema]:
    """The target of the schema's `$ref`, if that points into `root`."""
    pointer = schema.get("$ref")
    if not isinstance(pointer, str) or pointer.partition("/")[0] != "#":
        return []
    target: Any = root
    for step in unquote(pointer).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        try:
            target = target[int(name) if isinstance(target, list) else name]
        except (LookupError, TypeError, ValueError):
            return []
    return _schemas(target) if isinstance(target, dict) else []


def listed(schema: Schema, *keywords: str) -> list[Schema]:
    return [each for keyword in keywords for each in _schemas(schema.get(keyword))]


def parts(schema: Schema, root: Schema) -> list[Schema]:
    """The schemas that describe the same value."""
    return referred_to(schema, root) + listed(schema, "allOf", "anyOf", "oneOf")


def members(schema: Schema) -> Iterator[tuple[str | None, Schema]]:
    """The schemas of an object's or array's members, each with its key if that is known."""
    for keyword in _BY_NAME:
        for name, member in mapping(schema, keyword).items():
            if isinstance(member, dict):
                yield name, member
    yield from ((None, member) for member in listed(schema, *_BY_PLACE))


def below(schema: Schema, root: Schema) -> list[Schema]:
    return parts(schema, root) + [member for _, member in members(schema)]


def mapping(schema: Schema, keyword: str) -> dict[str, Any]:
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def names(schema: Schema, keyword: str) -> list[str]:
    value = schema.get(keyword)
    return [name for name in value if isinstance(name, str)] if isinstance(value, list) else []


def walk(starts: Iterable[Schema], step: Callable[[Schema], list[Schema]]) -> Iterator[Schema]:
    """Each schema once, in the order written. One may be changed before `step` sees it."""
    waiting, seen = list(starts)[::-1], dict[int, Schema]()
    while waiting:
        if id(schema := waiting.pop()) not in seen:
            seen[id(schema)] = schema
            yield schema
            waiting += reversed(step(schema))


def member_schemas(schemas: list[Schema], key: str | None, root: Schema) -> list[Schema]:
    """What describes the member `key` of an object with these schemas, or an array's items."""
    described = walk(schemas, partial(parts, root=root))
    found = (
        s.get("items") if key is None else mapping(s, "properties").get(key) for s in described
    )
    return _schemas(list(found))


def types_of(schemas: list[Schema], root: Schema) -> set[str]:
    """The JSON types that a value with these schemas may have; empty if they do not say."""
    types: set[str] = set()
    for schema in walk(schemas, partial(parts, root=root)):
        types = types.union(named_types(schema), *map(json_type, allowed_values(schema)))
    return types


def named_types(schema: Schema) -> set[str]:
    named = schema.get("type", [])
    return set(map(str, named if isinstance(named, list) else [named]))


def allowed_values(schema: Schema) -> list[Any]:
    """Its `const` or `enum`; empty if it has neither."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def json_type(value: object) -> set[str]:
    return _JSON_TYPES[type(value)]


def _schemas(value: object) -> list[Schema]:
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, dict)]
