"""Holds an object that lists its `properties` to those keys, as llama.cpp does.

JSON Schema allows others unless told not to, and a model then invents them without end.
"""

from collections import defaultdict
from functools import partial
from itertools import islice

from entropy_sampler.text.subschemas import (
    Schema,
    below,
    listed,
    mapping,
    members,
    names,
    parts,
    referred_to,
    walk,
)

_MAX_PARTS = 64
_MAX_JOINED_KEYS = 100_000  # Many schemas may each join the same large one.
_TYPES = {"properties": "object", "items": "array"}


def close_objects(root: Schema) -> None:
    """Where several schemas describe one object, the outermost is closed, on the keys of all."""
    schemas = list(walk([root], partial(below, root=root)))
    groups = {id(schema): _joined(schema, root) for schema in schemas}
    inner = [part for group in groups.values() for part in group[1:]]
    sizes = {id(schema): len([*members(schema), *names(schema, "required")]) for schema in schemas}
    if sum(sizes[id(part)] for part in inner) > _MAX_JOINED_KEYS:
        return
    shared = [member for group in groups.values() for member in _described_twice(group)]
    left_open = {id(schema) for schema in walk(shared, partial(below, root=root))}
    left_open.update(map(id, walk(inner, partial(parts, root=root))))
    for schema in schemas:
        if id(schema) not in left_open and len(groups[id(schema)]) <= _MAX_PARTS:
            _infer_type(schema)
            _close(schema, groups[id(schema)])


def _infer_type(schema: Schema) -> None:
    """Without a type, any number would fit, which nobody who lists keys or items means."""
    if not schema.keys() & {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}:
        kinds = [kind for keyword, kind in _TYPES.items() if keyword in schema]
        schema.update({"type": kinds} if kinds else {})


def _joined(schema: Schema, root: Schema) -> list[Schema]:
    """`schema`, and its parts if they add to each other rather than stand as alternatives."""
    terms = referred_to(schema, root) + listed(schema, "allOf")
    others = sum(keyword in schema for keyword in ("anyOf", "oneOf"))
    others += any(keyword in schema for keyword in ("properties", "required", "items"))
    if len(terms) + others < 2:
        return [schema]
    return list(islice(walk([schema], partial(parts, root=root)), _MAX_PARTS + 1))


def _described_twice(group: list[Schema]) -> list[Schema]:
    """Closed each on its own keys, two schemas for one member would shut each other out."""
    owners: defaultdict[str | None, set[int]] = defaultdict(set)
    for part in group:
        for name, _ in members(part):
            owners[name].add(id(part))
    return [member for part in group for name, member in members(part) if len(owners[name]) > 1]


def _close(schema: Schema, group: list[Schema]) -> None:
    if not any(isinstance(part.get("properties"), dict) for part in group):
        return
    keys = dict.fromkeys(key for part in group for key in mapping(part, "properties"))
    keys |= dict.fromkeys(key for part in group for key in names(part, "required"))
    for part in group:
        fewest = part.get("minProperties")
        needs_more = isinstance(fewest, int) and fewest > len(keys)
        has_patterns = part is not schema and "patternProperties" in part
        if needs_more or has_patterns or "additionalProperties" in part:
            return
    if isinstance(own := schema.get("properties", {}), dict):
        schema["properties"] = {key: own.get(key, {}) for key in keys}
        schema["additionalProperties"] = False
