"""Rewrites JSON Schema keywords that llguidance lacks, and reports those that it cannot."""

import math
import re
from collections.abc import Iterator
from functools import partial

from entropy_sampler.text.subschemas import Schema, below, listed, mapping, names, referred_to, walk

_UNENFORCED = (
    "uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "propertyNames",
    "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties",
    "not", "if", "then", "else",
)  # fmt: skip
_FORMATS = (
    "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri",
)  # fmt: skip
_NARROWER_FORMATS = {"idn-email": "email", "idn-hostname": "hostname"} | dict.fromkeys(
    ("uri-reference", "iri", "iri-reference"), "uri"
)
_UNENFORCED_FORMATS = ("uri-template", "json-pointer", "relative-json-pointer", "regex")
_FORMAT_PATTERNS = {
    f"uuid{n}": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{n}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
    for n in range(1, 9)
} | {"base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"}
_NO_STRAY_DOTS = r"(?!\.)(?!.*\.\.)"  # In Zod's email pattern; `format` already implies it.
_NOT_ONLY_SIGNS = "(?!^[-+.]*$)"  # In Pydantic's pattern for a decimal, which a digit satisfies.
_UUID = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)
_IRREGULAR_PART = re.compile(r"\\[1-9kbB]|\(\?.+")
_LARGEST = int(math.nextafter(2.0**63, 0))
_ANNOTATIONS = {"type", "title", "description", "$ref"}
_MAX_REWRITTEN_CHARACTERS = 100_000  # Many objects may each refer to one long list of keys.


def rewrite_unsupported(root: Schema) -> list[str]:
    """Rewrites `root` in place, and returns the names of what cannot be enforced."""
    unenforced: list[str] = []
    rewritten = 0
    for schema in walk([root], partial(below, root=root)):
        _clamp_bounds(schema)
        if (
            rewritten < _MAX_REWRITTEN_CHARACTERS
            and (keys := _schema_of_keys(schema, root)) is not None
        ):
            rewritten += len(str(keys))
            _rewrite_property_names(schema, keys, root)
        _rewrite_simple_cases(schema)
        _require_discriminator(schema, root)
        unenforced += [*_rewrite_pattern(schema), *_rewrite_format(schema)]
        unenforced += [keyword for keyword in _UNENFORCED if keyword in schema]
    return list(dict.fromkeys(unenforced))


def unenforced_key_counts(root: Schema) -> list[str]:
    """The property-count keywords that cannot be enforced. Call it after `close_objects`."""
    schemas = walk([root], partial(below, root=root))
    return list(dict.fromkeys(name for schema in schemas for name in _key_counts(schema)))


def _clamp_bounds(schema: Schema) -> None:
    """Clamps numeric bounds to the 64 bits that llguidance supports."""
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


def _rewrite_property_names(schema: Schema, keys: Schema, root: Schema) -> None:
    """Rewrites a `propertyNames` that allows any string, an enum, a UUID or a pattern."""
    if "$ref" in keys or keys.get("type", "string") != "string":
        return
    if constraints := keys.keys() - _ANNOTATIONS:
        values, definitions = schema.get("additionalProperties", {}), mapping(root, "$defs")
        if "properties" in schema or "patternProperties" in schema:
            return
        if constraints == {"enum"}:
            name = f"record-values-{len(definitions)}"  # Copies would multiply when nested.
            root["$defs"] = definitions
            definitions[name] = values
            schema["properties"] = {key: {"$ref": f"#/$defs/{name}"} for key in names(keys, "enum")}
        elif constraints == {"format"} and keys["format"] == "uuid":
            schema["patternProperties"] = {_UUID: values}
        elif constraints == {"pattern"} and _is_regular(str(keys["pattern"])):
            schema["patternProperties"] = {keys["pattern"]: values}
        else:
            return
        schema["additionalProperties"] = False
    del schema["propertyNames"]


def _rewrite_simple_cases(schema: Schema) -> None:
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if isinstance(schema.get("prefixItems"), dict):  # llama.cpp treats this as `items`.
        schema["items"] = schema.get("items") or schema["prefixItems"]
        del schema["prefixItems"]
    if schema.get("not") == {}:  # Zod's `never`.
        schema.clear()
        schema["allOf"] = [False]


def _require_discriminator(schema: Schema, root: Schema) -> None:
    """Requires the discriminator. Pydantic marks it optional if it has a default, yet needs it."""
    tag = mapping(schema, "discriminator").get("propertyName")
    for option in listed(schema, "oneOf") if isinstance(tag, str) else ():
        for each in (option, *referred_to(option, root)):
            if tag in mapping(each, "properties") and tag not in names(each, "required"):
                each["required"] = [tag, *names(each, "required")]


def _rewrite_pattern(schema: Schema) -> Iterator[str]:
    if isinstance(pattern := schema.get("pattern"), str):
        if schema.get("format") == "email":
            schema["pattern"] = pattern = pattern.replace(_NO_STRAY_DOTS, "")
        if pattern.startswith(f"^{_NOT_ONLY_SIGNS}") and "allOf" not in schema:
            schema["pattern"] = pattern = pattern.replace(_NOT_ONLY_SIGNS, "", 1)
            schema["allOf"] = [{"pattern": "[0-9]"}]
        if not _is_regular(pattern):
            yield "a pattern's look-arounds, word boundaries or back-references"


def _is_regular(pattern: str) -> bool:
    return not any(map(_IRREGULAR_PART.fullmatch, _PATTERN_PART.findall(pattern)))


def _rewrite_format(schema: Schema) -> Iterator[str]:
    """Maps formats to supported ones. Those that JSON Schema does not define are dropped."""
    name, kind = schema.get("format"), schema.get("type", "string")
    if not isinstance(name, str) or name in _FORMATS:
        return
    del schema["format"]
    is_text = "string" in (kind if isinstance(kind, list) else [kind])
    if name in _NARROWER_FORMATS:
        schema["format"] = _NARROWER_FORMATS[name]
    elif is_text and name in _UNENFORCED_FORMATS:
        yield f"the format {name}"
    elif is_text and name in _FORMAT_PATTERNS:
        schema.setdefault("pattern", _FORMAT_PATTERNS[name])


def _key_counts(schema: Schema) -> Iterator[str]:
    """With optional keys, llguidance can count only to one more than the required keys."""
    required = set(names(schema, "required"))
    if mapping(schema, "properties").keys() <= required:
        return
    is_closed = schema.get("additionalProperties") is False
    for keyword in ("minProperties", "maxProperties"):
        if isinstance(count := schema.get(keyword), int):
            is_redundant = keyword == "minProperties" and count <= len(required)
            if not is_redundant and not (is_closed and count <= len(required) + 1):
                yield keyword
