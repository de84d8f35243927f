"""Makes flags out of declared values."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer

from entropy_sampler.declared import Declared, describe_range, flag_names
from entropy_sampler.errors import SettingsError
from entropy_sampler.presets import PRESETS

Command = Callable[..., None]
Given = dict[str, Any]

PresetFlag = Annotated[
    str | None,
    typer.Option(metavar="NAME", help=f"One of {', '.join(PRESETS)}. Flags win over it."),
]
ChatTemplateFlag = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A Jinja template to replace the model's.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def with_flags(
    parameter: str, declared: type[Declared], *, only: Collection[str] | None = None
) -> Callable[[Command], Command]:
    """Replaces a command's `parameter` with flags; it then receives those that were given."""
    fields = [f for f in dataclasses.fields(declared) if only is None or f.name in only]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {
                field.name: _parse(field, value)
                for field in fields
                if (value := arguments.pop(field.name)) is not None
            }
            command(**arguments, **{parameter: given})

        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.name != parameter]
        parameters += map(_parameter, fields)
        run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate


def _parameter(field: "dataclasses.Field[Any]") -> inspect.Parameter:
    names, description = flag_names(field), field.metadata["description"]
    kind: Any = field.type
    metavar = None
    if kind is bool:
        names = (f"{names[0]}/--no-{names[0][2:]}",)
    elif get_origin(kind) in (tuple, Mapping):
        metavar = "ID=VALUE" if get_origin(kind) is Mapping else "TEXT"
        kind = list[str]
        description += " May be repeated."
    elif bounds := describe_range(field):
        is_open_ended = field.metadata["le"] >= 1_000_000
        description += f"  [{'' if is_open_ended else f'{bounds}; '}default {field.default}]"
    option = typer.Option(*names, help=description, metavar=metavar, show_default=False)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _parse(field: "dataclasses.Field[Any]", value: Any) -> Any:
    if get_origin(field.type) is not Mapping:
        return value
    if malformed := [pair for pair in value if "=" not in pair]:
        raise SettingsError(f"{flag_names(field)[0]} takes ID=VALUE, not {malformed[0]!r}.")
    return dict(pair.split("=", 1) for pair in value)
