"""Restates what llguidance lacks of JSON Schema in terms that it has, or else leaves it out."""

import math
import re
from collections.abc import Iterator
from functools import partial

from entropy_sampler.grammar.subschemas import Schema, below, mapping, names, referred_to, walk

_UNENFORCED = (
    "uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "propertyNames",
    "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties",
    "not", "if", "then", "else",
)  # fmt: skip
_FORMATS = (
    "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri",
)  # fmt: skip
_FORMATS_OF_ANY_TEXT = ("path", "binary", "password")
_FORMAT_PATTERNS = {
    f"uuid{n}": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{n}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
    for n in range(1, 9)
} | {"base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"}
_NO_STRAY_DOTS = r"(?!\.)(?!.*\.\.)"  # Zod's pattern for an address; the format says as much.
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)
_BACK_REFERENCE = re.compile(r"\\[1-9k]")
_LARGEST = int(math.nextafter(2.0**63, 0))
_ANNOTATIONS = {"type", "title", "description", "$ref"}
_MAX_RESTATED = 100_000  # In characters. Many records may each refer to one long list of keys.


def relax(root: Schema) -> list[str]:
    """Changes it in place, and returns the names of what no longer binds."""
    relaxed: list[str] = []
    restated = 0
    for schema in walk([root], partial(below, root=root)):
        _narrow_bounds(schema)
        if restated < _MAX_RESTATED and (keys := _schema_of_keys(schema, root)) is not None:
            restated += len(str(keys))
            _restate_keys(schema, keys, root)
        _restate_trivia(schema)
        relaxed += [*_relax_pattern(schema), *_relax_format(schema)]
        for keyword in _UNENFORCED:
            if keyword in schema:
                del schema[keyword]
                relaxed.append(keyword)
    return list(dict.fromkeys(relaxed))


def relax_key_counts(root: Schema) -> list[str]:
    """As `relax`, for what depends on whether an object was closed."""
    schemas = walk([root], partial(below, root=root))
    return list(dict.fromkeys(name for schema in schemas for name in _relax_key_counts(schema)))


def _narrow_bounds(schema: Schema) -> None:
    """llguidance counts in 64 bits. What fits the narrower bounds fits the given ones."""
    for keyword in ("minimum", "exclusiveMinimum"):
        if isinstance(bound := schema.get(keyword), int | float) and bound < -_LARGEST:
            schema[keyword] = -_LARGEST
    highest = 2**63 - 1 if schema.get("type") == "integer" else _LARGEST
    for keyword in ("maximum", "exclusiveMaximum"):
        if isinstance(bound := schema.get(keyword), int | float) and bound > highest:
            schema[keyword] = highest


def _schema_of_keys(schema: Schema, root: Schema) -> Schema | None:
    if not isinstance(keys := schema.get("propertyNames"), dict):
        return None
    for target in referred_to(keys, root):
        keys = target | {keyword: value for keyword, value in keys.items() if keyword != "$ref"}
    return keys


def _restate_keys(schema: Schema, keys: Schema, root: Schema) -> None:
    """The `propertyNames` of a record: any string, one of a list, or one that fits a pattern."""
    if "$ref" in keys or keys.get("type", "string") != "string":
        return
    if demands := keys.keys() - _ANNOTATIONS:
        values, definitions = schema.get("additionalProperties", {}), mapping(root, "$defs")
        if "properties" in schema or "patternProperties" in schema:
            return
        if demands == {"enum"}:
            name = f"record-values-{len(definitions)}"  # Copies would multiply when nested.
            root["$defs"] = definitions
            definitions[name] = values
            schema["properties"] = {key: {"$ref": f"#/$defs/{name}"} for key in names(keys, "enum")}
        elif demands == {"pattern"} and _enforceable(str(keys["pattern"])) == keys["pattern"]:
            schema["patternProperties"] = {keys["pattern"]: values}
        else:
            return
        schema["additionalProperties"] = False
    del schema["propertyNames"]


def _restate_trivia(schema: Schema) -> None:
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if isinstance(schema.get("prefixItems"), dict):  # llama.cpp reads it so.
        schema["items"] = schema.get("items") or schema["prefixItems"]
        del schema["prefixItems"]
    if schema.get("not") == {}:  # Zod's `never`.
        schema.clear()
        schema["allOf"] = [False]


def _relax_pattern(schema: Schema) -> Iterator[str]:
    if isinstance(pattern := schema.get("pattern"), str):
        if schema.get("format") == "email":
            pattern = pattern.replace(_NO_STRAY_DOTS, "")
        schema["pattern"] = _enforceable(pattern)
        if schema["pattern"] != pattern:
            yield "a pattern's look-arounds, word boundaries or back-references"


def _enforceable(pattern: str) -> str:
    """A pattern with only regular parts, which matches all that this one does."""
    kept, depth = [], 0
    for part in _PATTERN_PART.findall(pattern):
        if depth or part.startswith("(?"):
            depth += part.startswith("(") - (part == ")")
        elif _BACK_REFERENCE.fullmatch(part):
            return ""
        elif part not in (r"\b", r"\B"):
            kept.append(part)
    return pattern if depth else "".join(kept)


def _relax_format(schema: Schema) -> Iterator[str]:
    name, kind = schema.get("format"), schema.get("type", "string")
    if not isinstance(name, str) or name in _FORMATS:
        return
    del schema["format"]
    is_text = "string" in (kind if isinstance(kind, list) else [kind])
    # Zod spells out each of its own formats as a pattern too.
    if is_text and "pattern" not in schema and name not in _FORMATS_OF_ANY_TEXT:
        if name in _FORMAT_PATTERNS:
            schema["pattern"] = _FORMAT_PATTERNS[name]
        else:
            yield f"the format {name[:40]!r}"


def _relax_key_counts(schema: Schema) -> Iterator[str]:
    """Beside optional keys, llguidance can count only to one more than the required."""
    required = set(names(schema, "required"))
    if mapping(schema, "properties").keys() <= required:
        return
    is_closed = schema.get("additionalProperties") is False
    for keyword in ("minProperties", "maxProperties"):
        if isinstance(count := schema.get(keyword), int):
            is_idle = keyword == "minProperties" and count <= len(required)
            if not is_idle and not (is_closed and count <= len(required) + 1):
                del schema[keyword]
                yield keyword
