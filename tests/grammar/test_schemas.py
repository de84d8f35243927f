"""JSON schemas as Pydantic, Zod and people write them."""

import json
from collections import Counter
from decimal import Decimal
from enum import StrEnum
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Literal
from uuid import UUID

import jsonschema_rs
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import Field
from support.tiny import IM_END

from entropy_sampler import Settings, SettingsError
from entropy_sampler.grammar import schemas
from entropy_sampler.grammar.compiler import describe_error
from entropy_sampler.grammar.constraint import Constraint
from entropy_sampler.grammar.lark import LarkWriter

Colour = StrEnum("Colour", ["red", "blue"])
ID = "123e4567-e89b-42d3-a456-426614174000"
TEXT, COUNT = {"type": "string"}, {"type": "integer"}
A, B = {"properties": {"a": COUNT}}, {"properties": {"b": COUNT}}
NEEDS_A, NEEDS_B = ({"type": "object", "properties": {k: COUNT}, "required": [k]} for k in "ab")
ADDRESS = r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.[a-z]{2,}$"


class Tree(pydantic.BaseModel):
    name: str
    branches: list["Tree"] = []


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


def of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


def record(keys):
    return {"type": "object", "propertyNames": keys, "additionalProperties": COUNT}


def allows(tiny, schema, *values):
    constraint = Constraint(Settings(json_schema=json.dumps(schema)), tiny.vocab)
    return [constraint.allowed_after(json.dumps(value).encode())[IM_END] for value in values]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (of(Path), "a/b", 1),
        (of(pydantic.SecretStr), "a", 1),
        (of(pydantic.UUID4), ID, ID.replace("-4", "-1")),
        (of(pydantic.Base64Str), "YQ==", "YQ"),
        (of(Annotated[int, Field(ge=-(2**63), le=2**63 - 1)]), -(2**62), 2**64),
        (of(Annotated[float, Field(ge=-1.7e308, le=1.7e308)]), -1.5, "1"),
        (of(dict[Colour, int]), {"blue": 1}, {"green": 1}),
        (of(dict[Literal["a", "b"], dict[Colour, int]]), {"b": {"red": 1}}, {"b": {"a": 1}}),
        (of(Counter[str]), {"any": 1}, {"any": "1"}),
        (record(TEXT), {"any": 1}, {"any": "1"}),
        (record(TEXT | {"pattern": "^[a-z]+$"}), {"any": 1}, {"ANY": 1}),
        (TEXT | {"format": "email", "pattern": ADDRESS}, "a.b@c.de", "a..b@c.de"),
        (TEXT | {"format": "cuid2", "pattern": "^[0-9a-z]+$"}, "a1", "A"),
        ({"anyOf": [{"not": {}}, TEXT]}, "a", 1),
        ({"type": "array", "prefixItems": TEXT, "uniqueItems": False}, ["a", "a"], [1]),
        ({"items": COUNT}, [1], 1),
        ({"properties": {"not": TEXT, "format": COUNT}}, {"not": "a", "format": 1}, 1),
        ({"const": {"uniqueItems": True}}, {"uniqueItems": True}, {}),
        (TEXT | {"$defs": {"unused": {"uniqueItems": True}}}, "a", 1),
        # An object has the keys that it declares, unless it says otherwise.
        (of(Tree), {"name": "a", "branches": [{"name": "b"}]}, {"name": "a", "x": 1}),
        (of(list[Tree | None]), [{"name": "a"}, None], [{"name": "a", "x": 1}]),
        ({"type": "object", "properties": {}}, {}, {"x": 1}),
        ({"type": "object"}, {"x": 1}, []),
        (A | {"additionalProperties": True}, {"a": 1, "x": 1}, {"a": "1"}),
        (A | {"required": ["a", "x"]}, {"a": 1, "x": 1}, {"a": 1, "x": 1, "y": 1}),
        (A | {"required": ["a"], "minProperties": 2}, {"a": 1, "x": 1}, {"a": 1}),
        (A | {"minProperties": 1}, {"a": 1}, {}),
        ({"properties": {"a": COUNT, "b": COUNT}, "maxProperties": 1}, {"b": 1}, {"a": 1, "b": 1}),
        (A | {"patternProperties": {"^x": TEXT}}, {"a": 1, "x1": "s"}, {"a": 1, "y": "s"}),
        ({"anyOf": [A, B]}, {"b": 1}, {"a": 1, "b": 1}),
        ({"allOf": [A, B]}, {"a": 1, "b": 1}, {"a": 1, "x": 1}),
        (A | {"anyOf": [B, {"required": ["a"]}]}, {"a": 1, "b": 1}, {"a": 1, "x": 1}),
        (of(dict[UUID, int]), {ID: 1}, {"a": 1}),
        (TEXT | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "1.5", "."),
        (of(pydantic.IPvAnyAddress), "::1", 1),
        (of(Annotated[Cat | Dog, Field(discriminator="kind")]), {"kind": "dog"}, {"kind": "cow"}),
        ({"oneOf": [TEXT, COUNT]}, 1, None),
        ({"oneOf": [{"const": n, "title": "A"} for n in range(900)]}, 899, 900),
        ({"oneOf": [COUNT | {"maximum": 3}, COUNT | {"minimum": 5}]}, 5, 4),
        ({"oneOf": [NEEDS_A, NEEDS_B]}, {"a": 1}, {"a": 1, "b": 1}),
        (A | {"$ref": "#/$defs/b", "$defs": {"b": B}}, {"a": 1, "b": 1}, {"a": 1, "x": 1}),
        (
            {"allOf": [{"properties": {"in": A}}, {"properties": {"in": B}}]},
            {"in": {"a": 1, "b": 1}},
            {"x": 1},
        ),
    ],
)
def test_what_is_enforced(tiny, schema, good, bad):
    assert allows(tiny, schema, good, bad) == [True, False]


@pytest.mark.parametrize(
    ("schema", "name"),
    [
        (of(set[str]), "uniqueItems"),
        (record(TEXT | {"minLength": 2}), "propertyNames"),
        (TEXT | {"format": "regex"}, "format regex"),
        (TEXT | {"pattern": r"^(?!(0|[)]))\d+$"}, "look-arounds"),
        (TEXT | {"pattern": r"^(a|b)\1$"}, "back-references"),
        (COUNT | {"if": {"minimum": 5}, "then": {"maximum": 9}}, "if, then"),
        ({"properties": dict.fromkeys("abc", COUNT), "minProperties": 2}, "minProperties"),
        ({"oneOf": [COUNT, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [{"const": 1}, {"const": 1.0}]}, "oneOf"),
        ({"oneOf": [NEEDS_A, B]}, "oneOf"),
        ({"oneOf": [TEXT, True]}, "oneOf"),
        ({"oneOf": [TEXT, A]}, "oneOf"),  # Without a type, A fits any string too.
        ({"items": A | {"oneOf": [B, {"required": ["a"]}]}}, "oneOf"),
        ({"oneOf": [{"$ref": "#"}, {"$ref": "#"}]}, "oneOf"),
    ],
)
def test_the_rest_is_refused_by_name(tiny, schema, name):
    with pytest.raises(SettingsError, match=f"cannot be enforced: .*{name}"):
        allows(tiny, schema)


LEAVES = [TEXT, COUNT, {"const": 1}, {"enum": ["a", 2]}, COUNT | {"minimum": 2}, {"maximum": 1}, {}]
OBJECTS = st.fixed_dictionaries(
    {"properties": st.dictionaries(st.sampled_from("ab"), st.sampled_from(LEAVES))},
    optional={
        "type": st.just("object"),
        "required": st.lists(st.sampled_from("ab"), unique=True),
        "additionalProperties": st.booleans(),
    },
)
VALUES = [1, 2, "a", "b", {}, *({key: value} for key in "ab" for value in (1, 2, "a"))]
VALUES += [{"a": a, "b": b} for a in (1, 2, "a") for b in (1, 2, "a")]


@settings(max_examples=400)
@given(st.lists(OBJECTS | st.sampled_from(LEAVES), min_size=2, max_size=2))
def test_what_an_accepted_one_of_lets_through_is_valid(options):
    schema = {"oneOf": options}
    try:
        adapted = json.loads(schemas.adapt_schema(json.dumps(schema)))
    except SettingsError:
        return
    for value in VALUES:
        if jsonschema_rs.is_valid({"anyOf": adapted["oneOf"]}, value):
            assert jsonschema_rs.is_valid(schema, value), value


def test_a_decimal_is_served(tiny):
    assert allows(tiny, of(Decimal), "1.5", 2, None) == [True, True, False]


def test_a_tools_parameters_are_read_the_same_way(tiny):
    lark = LarkWriter(tiny.vocab)
    grammar = lark.grammar(lark.json({"properties": {"path": of(Path)}}))
    schema = json.loads(grammar.partition("%json")[2])
    assert schema["additionalProperties"] is False
    assert "format" not in schema["properties"]["path"]
    with pytest.raises(SettingsError, match="uniqueItems"):
        lark.json({"properties": {"tags": of(set[str])}})


def test_a_schema_may_be_pasted_with_its_fence():
    assert schemas.adapt_schema(f"```json\n{json.dumps(A)}\n```\n") == schemas.adapt_schema(
        json.dumps(A)
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"type": "string",}', "no comma before }"),
        ('{\n\xa0"type": "string"}', "no-break space.*line 2"),
        ('{"const": NaN}', "NaN is out of range"),
    ],
)
def test_a_slip_in_a_schema_is_named(text, cause):
    with pytest.raises(SettingsError, match=cause):
        schemas.adapt_schema(text)


def test_a_long_list_of_keys_is_not_copied_into_any_number_of_records():
    keys = {"$defs": {"keys": {"enum": [f"key {n}" for n in range(2000)]}}}
    few, many = (keys | {"prefixItems": [record({"$ref": "#/$defs/keys"})] * n} for n in (3, 30))
    assert "propertyNames" not in schemas.adapt_schema(json.dumps(few))
    with pytest.raises(SettingsError, match="cannot be enforced: propertyNames"):
        schemas.adapt_schema(json.dumps(many))


def test_a_faulty_pattern_has_its_cause_named(tiny):
    with pytest.raises(SettingsError, match="a pattern is faulty: unclosed group"):
        allows(tiny, TEXT | {"pattern": "(a"})


def test_running_out_of_symbols_is_said_plainly():
    """A schema that really does so takes seconds to compile."""
    error = "panic: assertion failed: grammar.symbols.len() < u16::MAX as usize - 10"
    assert describe_error(SimpleNamespace(get_error=lambda: error)) == "it has too many parts"


def test_a_union_whose_tags_have_defaults_is_generated_with_its_tag():
    cat, dog = (pydantic.create_model(name, kind=(Literal[name], name)) for name in ("cat", "dog"))
    schema = of(Annotated[cat | dog, Field(discriminator="kind")])
    adapted = json.loads(schemas.adapt_schema(json.dumps(schema)))
    assert [each["required"] for each in adapted["$defs"].values()] == [["kind"], ["kind"]]
