"""Sets `additionalProperties: false` on objects that list their `properties`, like llama.cpp.

JSON Schema allows extra keys by default, and a model then invents them endlessly.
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
_MAX_JOINED_KEYS = 100_000  # Bounds the work when many schemas include one large one.
_TYPES = {"properties": "object", "items": "array"}


def close_objects(root: Schema) -> None:
    """If several schemas describe one object, closes the outermost over all their keys."""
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
    """Adds the type that `properties` or `items` implies. Otherwise any number would be valid."""
    if not schema.keys() & {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}:
        kinds = [kind for keyword, kind in _TYPES.items() if keyword in schema]
        schema.update({"type": kinds} if kinds else {})


def _joined(schema: Schema, root: Schema) -> list[Schema]:
    """`schema`, with its subschemas if they combine rather than being alternatives."""
    terms = referred_to(schema, root) + listed(schema, "allOf")
    others = sum(keyword in schema for keyword in ("anyOf", "oneOf"))
    others += any(keyword in schema for keyword in ("properties", "required", "items"))
    if len(terms) + others < 2:
        return [schema]
    return list(islice(walk([schema], partial(parts, root=root)), _MAX_PARTS + 1))


def _described_twice(group: list[Schema]) -> list[Schema]:
    """Members that several parts describe. Closed separately, those would contradict each other."""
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
        minimum = part.get("minProperties")
        needs_more = isinstance(minimum, int) and minimum > len(keys)
        has_patterns = part is not schema and "patternProperties" in part
        if needs_more or has_patterns or "additionalProperties" in part:
            return
    if isinstance(own := schema.get("properties", {}), dict):
        schema["properties"] = {key: own.get(key, {}) for key in keys}
        schema["additionalProperties"] = False
