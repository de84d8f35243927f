"""Flags that commands share, and flags generated from the fields of settings and options."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer

from entropy_sampler.config.declared import Declared, describe_range, flag_names
from entropy_sampler.config.presets import BUILT_IN
from entropy_sampler.config.settings import BAN
from entropy_sampler.errors import SettingsError
from entropy_sampler.files.phrase_lists import parse_phrase_list, phrase_warnings
from entropy_sampler.files.reading import read_text_file, without_fence
from entropy_sampler.terminal import notice

Command = Callable[..., None]
Given = dict[str, Any]
"""The values of the flags that the user gave, by field name."""

_GROUPS = {"settings": "Sampling", "options": "Model", "server": "Server", "tuning": "Tuning"}
_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\\\": "\\"}  # The same escapes as in llama.cpp's flags.
_LIKELY_MISTAKES = {
    r'^\[\s*"': "For several texts, repeat the flag.",
    r"\w\.(txt|json|csv)$": "A file of phrases goes to --banned-strings-file.",
}

PresetFlag = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="A TOML file, a SillyTavern JSON or text-generation-webui YAML preset, the name of "
        f"one that you saved, or: {', '.join(BUILT_IN)}. Flags override it.",
        rich_help_panel=_GROUPS["settings"],
    ),
]
ChatTemplateFlag = Annotated[
    Path | None,
    typer.Option(
        "--chat-template",
        "--chat-template-file",
        metavar="FILE",
        help="A Jinja template to replace the model's, or a name such as chatml.",
    ),
]
SystemFlag = Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")]
PromptCacheFlag = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Save the prompt's KV cache here, to skip prefill next time."
    ),
]
TraceFlag = Annotated[
    bool, typer.Option("--trace", help="Colour each token by its future entropy.")
]
TraceStepsFlag = Annotated[
    bool, typer.Option("--trace-steps", help="List each step's candidates, with p, H and score.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def read_chat_template(given: Path | None) -> str | None:
    """The file's text, or a name for libllama to look up."""
    if given is None:
        return None
    is_name = re.fullmatch(r"([a-z0-9_-]|\.\d)+", str(given)) and not given.exists()
    if is_name:
        return str(given)
    text = read_text_file(given)
    if re.match(r"\s*```", text):  # A template itself may end in a fence.
        text = without_fence(text).removeprefix("\n").removesuffix("\n")
    if re.match(r'\s*\{\s*"', text):
        raise SettingsError(
            f"{given} is JSON, and not a Jinja template. Give the model's chat_template.jinja."
        )
    return text


def with_flags(
    parameter: str, declared: type[Declared], *, only: Collection[str] | None = None
) -> Callable[[Command], Command]:
    """Adds a flag for each field of `declared`. The command gets their values in `parameter`."""
    fields = [f for f in dataclasses.fields(declared) if only is None or f.name in only]
    in_files = [field for field in fields if field.metadata["from_file"]]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {
                field.name: _parse(field, value)
                for field in fields
                if (value := arguments.pop(field.name)) is not None
            }
            for field in in_files:
                for path in arguments.pop(f"{field.name}_file") or ():
                    given |= _from_file(field, given, path)
            command(**arguments, **{parameter: given})

        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.name != parameter]
        for field in fields:
            parameters += [_parameter(field, _GROUPS[parameter])]
            parameters += [_file_parameter(field, _GROUPS[parameter])] if field in in_files else []
        run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate


def _parameter(field: "dataclasses.Field[Any]", group: str) -> inspect.Parameter:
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
    option = typer.Option(
        *names, help=description, metavar=metavar, show_default=False, rich_help_panel=group
    )
    return _optional(field.name, Annotated[kind | None, option])


def _file_parameter(field: "dataclasses.Field[Any]", group: str) -> inspect.Parameter:
    layout = "" if field.type is str else ": one to a line, or a JSON list"
    description = f"Read {flag_names(field)[0]} from a file{layout}."
    option = typer.Option(metavar="FILE", help=description, rich_help_panel=group)
    return _optional(f"{field.name}_file", Annotated[list[Path] | None, option])


def _optional(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _from_file(field: "dataclasses.Field[Any]", given: Given, path: Path) -> Given:
    if field.type is not str:
        return _with_bans(given, path)
    if field.name == "notes":
        from entropy_sampler.files.lorebooks import read_notes

        return {"notes": f"{given.get('notes', '')}\n\n{read_notes(path)}".lstrip()}
    if field.name in given:
        raise SettingsError(f"{flag_names(field)[0]} is given twice. Give one of them.")
    if not (text := read_text_file(path)).strip():
        raise SettingsError(f"{path} is empty.")
    return {field.name: text}


def _with_bans(given: Given, path: Path) -> Given:
    phrases, token_ids = parse_phrase_list(read_text_file(path), str(path))
    if not (phrases or token_ids):
        notice(f"warning: {path} has no phrases, so it bans nothing.")
    for doubt in phrase_warnings(phrases, str(path)):
        notice(doubt)
    changes: Given = {"banned_strings": [*given.get("banned_strings", ()), *phrases]}
    if token_ids:
        changes["logit_bias"] = given.get("logit_bias", {}) | dict.fromkeys(token_ids, BAN)
    return changes


def _warn_of_mistakes(flag: str, texts: list[str]) -> None:
    """A JSON list or a file name is matched literally, so it would silently never match."""
    for text in texts:
        for pattern, hint in _LIKELY_MISTAKES.items():
            if re.search(pattern, text):
                notice(f"warning: {flag} {text[:60]} is taken literally. {hint}")


def _parse(field: "dataclasses.Field[Any]", value: Any) -> Any:
    if field.name in ("stop", "banned_strings"):
        _warn_of_mistakes(flag_names(field)[0], value)
    if field.name in ("stop", "banned_strings", "dry_sequence_breakers"):
        return [re.sub(r"\\[nt\\]", lambda escape: _ESCAPES[escape[0]], text) for text in value]
    if get_origin(field.type) is not Mapping:
        return value
    if malformed := [pair for pair in value if "=" not in pair]:
        raise SettingsError(f"{flag_names(field)[0]} takes ID=VALUE, not {malformed[0]!r}.")
    return dict(pair.split("=", 1) for pair in value)
