"""Dataclasses whose fields declare their type, range, default and help text in one place."""

import dataclasses
import difflib
import re
import reprlib
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Self, get_origin

from entropy_sampler.errors import SettingsError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

INT32_MAX = 2**31 - 1


def declare(
    default: Any,
    description: str,
    *,
    ge: float | None = None,
    le: float | None = None,
    flags: tuple[str, ...] = (),
    max_items: int | None = None,
    max_characters: int | None = None,
    from_file: bool = False,
) -> Any:
    """A dataclass field with help text and limits.

    `ge` and `le` bound a number, `max_items` a list, and `max_characters` each string. `flags`
    replace the flag derived from the field's name, and `from_file` adds `--NAME-file`.
    """
    bounds = {} if ge is None else {"ge": ge, "le": le}
    metadata = {"description": description, "flags": flags, **bounds}
    metadata |= {"max_items": max_items, "max_characters": max_characters, "from_file": from_file}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def flag_names(field: "dataclasses.Field[Any]") -> tuple[str, ...]:
    return field.metadata["flags"] or (f"--{field.name.replace('_', '-')}",)


def describe_range(field: "dataclasses.Field[Any]") -> str:
    return f"{field.metadata['ge']} to {field.metadata['le']}" if "ge" in field.metadata else ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Declared:
    """Base of the settings classes. Not a pydantic model, whose import would slow `--help`."""

    __pydantic_config__: ClassVar[Any] = {"allow_inf_nan": False}

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A validated copy with these changes. None leaves a value unchanged."""
        from pydantic import ValidationError

        fields = {field.name: field for field in dataclasses.fields(self)}
        if unknown := next((name for name in changes if name not in fields), None):
            close = difflib.get_close_matches(unknown, fields, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"There are: {', '.join(fields)}."
            raise SettingsError(f"there is no setting {unknown!r}. {hint}")
        values = {name: getattr(self, name) for name in fields}
        values |= {name: value for name, value in changes.items() if value is not None}
        for name, value in changes.items():
            if isinstance(value, str) and get_origin(fields[name].type) is tuple:
                values[name] = [value]
        declared: type = type(self)
        try:
            checked: Self = _adapter(declared).validate_python(values)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            if bounds := describe_range(fields[name]):
                kind = "whole number" if "int" in str(fields[name].type) else "number"
                problem = f" must be a {kind} from {bounds}"
            else:
                problem = f": {first['msg'].lower()}"
            raise SettingsError(f"{name}{problem}, not {reprlib.repr(first['input'])}.") from None
        for name in changes:
            _check_strings(fields[name], getattr(checked, name))
        return checked


def _check_strings(field: "dataclasses.Field[Any]", value: object) -> None:
    texts = value if isinstance(value, tuple) else [value] if isinstance(value, str) else []
    max_items, max_characters = field.metadata["max_items"], field.metadata["max_characters"]
    if max_items and len(texts) > max_items:
        raise SettingsError(f"{field.name} has {len(texts)} items; the limit is {max_items}.")
    if max_characters and (length := max(map(len, texts), default=0)) > max_characters:
        raise SettingsError(
            f"{field.name} has a text of {length} characters; the limit is {max_characters}."
        )
    if (max_items or max_characters) and re.search("[\ud800-\udfff]", "".join(texts)):
        raise SettingsError(f"{field.name} is not valid Unicode. Give it as UTF-8.")


@cache
def _adapter(declared: type) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(declared)
