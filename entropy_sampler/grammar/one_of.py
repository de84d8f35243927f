"""Checks that a `oneOf` can be treated as `anyOf`, which is all that a grammar can enforce."""

from collections.abc import Mapping
from functools import partial
from itertools import permutations
from typing import Any

from entropy_sampler.text.subschemas import (
    Schema,
    allowed_values,
    below,
    json_type,
    listed,
    mapping,
    named_types,
    names,
    referred_to,
    walk,
)

_MAX_STEPS = 200_000
_MAX_DEPTH = 16
_BOUNDS = (("minimum", "maximum"), ("minLength", "maxLength"), ("minItems", "maxItems"))


def has_overlapping_one_of(root: Schema, originals: Mapping[int, Schema]) -> bool:
    """Whether a value generated for one alternative might also match another.

    `root` has been rewritten for generation. `originals` maps each subschema's `id` to its content
    before that.
    """
    check = _Check(root, originals)
    for schema in walk([root], partial(below, root=root)):
        options = schema["oneOf"] if isinstance(schema.get("oneOf"), list) else []
        values = (each["const"] for each in listed(schema, "oneOf") if "const" in each)
        constants = {value for value in values if not isinstance(value, dict | list)}
        if len(constants) == len(options):  # The usual way to give each value a title.
            continue
        # Constraints shared by all alternatives can also make them disjoint.
        shared = {key: value for key, value in schema.items() if key in ("type", "required")}
        for one, other in permutations(options, 2):
            if not check.excludes({"allOf": [one, shared]}, other, _MAX_DEPTH):
                return True
    return False


class _Check:
    def __init__(self, root: Schema, originals: Mapping[int, Schema]) -> None:
        self._root = root
        self._originals = originals
        self._steps = 0

    def excludes(self, generated: Any, other: Any, depth: int) -> bool:
        """Whether no value of `generated` fits `other`. False if that cannot be shown."""
        if generated is False or other is False:
            return True
        if not (depth and isinstance(generated, dict) and isinstance(other, dict)):
            return False
        ours, theirs = self._terms(generated), self._terms(other)
        self._steps += len(ours) * len(theirs)
        if self._steps > _MAX_STEPS:
            return False
        theirs = [self._originals.get(id(term), term) for term in theirs]
        required = {key for term in ours for key in names(term, "required")}
        is_object = any(_types(term) == {"object"} for term in ours)
        excludes = partial(self.excludes, depth=depth - 1)
        for one in ours:
            for term in theirs:
                if _values_differ(one, term):
                    return True
                if is_object and _lacks_required_key(one, term):
                    return True
                for key in required if is_object else ():
                    self._steps += 1
                    if excludes(mapping(one, "properties").get(key, {}), _member(term, key)):
                        return True
        return any(
            options and all(excludes(option, other) for option in options)
            for options in map(_alternatives, ours)
        ) or any(
            options and all(excludes(generated, option) for option in options)
            for options in map(_alternatives, theirs)
        )

    def _terms(self, schema: Schema) -> list[Schema]:
        """The schema and those that it includes through `$ref` and `allOf`."""
        return list(walk([schema], lambda s: referred_to(s, self._root) + listed(s, "allOf")))


def _alternatives(schema: Schema) -> list[Any]:
    options = schema.get("anyOf", schema.get("oneOf"))
    return options if isinstance(options, list) else []


def _member(schema: Schema, key: str) -> Any:
    fallback = True if "patternProperties" in schema else schema.get("additionalProperties", True)
    return mapping(schema, "properties").get(key, fallback)


def _lacks_required_key(generated: Schema, other: Schema) -> bool:
    return any(_member(generated, key) is False for key in names(other, "required"))


def _values_differ(one: Schema, other: Schema) -> bool:
    types, other_types = _types(one), _types(other)
    if types and other_types and not types & other_types:
        return True
    values, other_values = allowed_values(one), allowed_values(other)
    if values and other_values and not any(value in other_values for value in values):
        return True
    return any(
        types == {kind} and (_is_below(one, other, *bounds) or _is_below(other, one, *bounds))
        for kind, bounds in zip(("number", "string", "array"), _BOUNDS, strict=True)
    )


def _is_below(one: Schema, other: Schema, minimum: str, maximum: str) -> bool:
    top, bottom = one.get(maximum), other.get(minimum)
    return isinstance(top, int | float) and isinstance(bottom, int | float) and top < bottom


def _types(schema: Schema) -> set[str]:
    """The allowed types; empty if the schema does not say. Integers count as numbers."""
    types = set[str]().union(*map(json_type, allowed_values(schema))) or named_types(schema)
    return {"number" if name == "integer" else name for name in types}
