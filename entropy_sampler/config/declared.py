"""Declaring a value once, with its type, range, default and help, and checking it."""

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


def declare(
    default: Any,
    description: str,
    *,
    ge: float | None = None,
    le: float | None = None,
    flags: tuple[str, ...] = (),
    most: int | None = None,
    longest: int | None = None,
    from_file: bool = False,
) -> Any:
    """A dataclass field. pydantic reads `ge` and `le`; `flags` replace the derived flag.

    `most` limits a list's items, and `longest` each string. `from_file` adds a flag `--NAME-file`.
    """
    bounds = {} if ge is None else {"ge": ge, "le": le}
    metadata = {"description": description, "flags": flags, **bounds}
    metadata |= {"most": most, "longest": longest, "from_file": from_file}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def flag_names(field: "dataclasses.Field[Any]") -> tuple[str, ...]:
    return field.metadata["flags"] or (f"--{field.name.replace('_', '-')}",)


def describe_range(field: "dataclasses.Field[Any]") -> str:
    return f"{field.metadata['ge']} to {field.metadata['le']}" if "ge" in field.metadata else ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Declared:
    """Plain dataclasses keep pydantic, which is slow to import, out of `--help`."""

    __pydantic_config__: ClassVar[Any] = {"allow_inf_nan": False}

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A checked copy with these changes. None leaves a value as it is."""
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
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            if bounds := describe_range(fields[name]):
                kind = "whole number" if "int" in str(fields[name].type) else "number"
                demand = f" must be a {kind} from {bounds}"
            else:
                demand = f": {fault['msg'].lower()}"
            raise SettingsError(f"{name}{demand}, not {reprlib.repr(fault['input'])}.") from None
        for name in changes:
            _check_texts(fields[name], getattr(checked, name))
        return checked


def _check_texts(field: "dataclasses.Field[Any]", value: object) -> None:
    texts = value if isinstance(value, tuple) else [value] if isinstance(value, str) else []
    if (most := field.metadata["most"]) and len(texts) > most:
        raise SettingsError(f"{field.name} has {len(texts)} items; the limit is {most}.")
    length, longest = max(map(len, texts), default=0), field.metadata["longest"]
    if longest and length > longest:
        raise SettingsError(
            f"{field.name} has a text of {length} characters; the limit is {longest}."
        )
    if (most or longest) and re.search("[\ud800-\udfff]", "".join(texts)):
        raise SettingsError(f"{field.name} is not valid Unicode. Give it as UTF-8.")


@cache
def _adapter(declared: type) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(declared)
