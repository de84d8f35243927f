"""Declaring a value once, with its type, range, default and help, and checking it."""

import dataclasses
import difflib
import reprlib
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Self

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
) -> Any:
    """A dataclass field. pydantic reads `ge` and `le`; `flags` replace the derived flag."""
    bounds = {} if ge is None else {"ge": ge, "le": le}
    metadata = {"description": description, "flags": flags, **bounds}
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
        return checked


@cache
def _adapter(declared: type) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(declared)
