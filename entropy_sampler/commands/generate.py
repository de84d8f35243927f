"""`entropy-sampler generate`."""

import dataclasses
import json
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from entropy_sampler.commands.flags import ChatTemplateFlag, Given, JsonFlag, PresetFlag, with_flags
from entropy_sampler.errors import PromptError
from entropy_sampler.events import Event, Finished, PromptProgress, Result, Step, Token
from entropy_sampler.options import LoadOptions
from entropy_sampler.settings import Settings
from entropy_sampler.terminal import notice, printable, progress
from entropy_sampler.text.files import read_text, read_text_file


@with_flags("options", LoadOptions)
@with_flags("settings", Settings)
def generate(
    prompt: Annotated[
        str | None, typer.Argument(help="The prompt. Without it, stdin is read.")
    ] = None,
    *,
    prompt_file: Annotated[
        Path | None,
        typer.Option("--prompt-file", "-f", metavar="FILE", help="Read the prompt from a file."),
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    chat_template: ChatTemplateFlag = None,
    preset: PresetFlag = None,
    as_json: JsonFlag = False,
    settings: Given,
    options: Given,
) -> None:
    """Write a text for a prompt.

    \b
    entropy-sampler generate "Write the opening of a ghost story."
    entropy-sampler generate --raw --alpha 0.5 -n 200 < chapter.txt
    """
    text = _read_prompt(prompt, prompt_file)
    if raw and (system is not None or chat_template is not None):
        raise PromptError("--raw uses no template. Drop it, or --system and --chat-template.")
    if not text and (raw or prompt is None):
        raise PromptError("the prompt is empty. Give it as an argument, in a file or on stdin.")
    template = read_text_file(chat_template) if chat_template else None

    from entropy_sampler.sampler import EntropySampler

    with EntropySampler(chat_template=template, preset=preset, **options, **settings) as sampler:
        events = _with_prompt_progress(
            sampler.stream(text, system=system, raw=raw, candidates=as_json)
        )
        result = _print_json(events) if as_json else _print_text(events)
    if result.is_stuck:
        notice("warning: the text ended early, because the bans or the grammar left no way on.")
    notice(_summary(result))


def _read_prompt(prompt: str | None, file: Path | None) -> str:
    if prompt is not None and file is not None:
        raise PromptError("there is a prompt and a --prompt-file. Give one of them.")
    if prompt not in (None, "-"):
        return str(prompt)
    if file is not None and str(file) != "-":
        text = read_text_file(file)
    elif sys.stdin is None or (sys.stdin.isatty() and prompt is None and file is None):
        text = ""
    else:
        text = read_text(sys.stdin.buffer, "stdin")
    # Editors and `echo` add it, and it would make the model start a new line.
    return text.removesuffix("\n")


def _with_prompt_progress(events: Iterable[Event]) -> Iterable[Event]:
    with ExitStack() as bar:
        show = None
        for event in events:
            if isinstance(event, PromptProgress):
                show = show or bar.enter_context(progress("Reading the prompt"))
                show(event.read / event.total)
            else:
                if show:
                    show(1)
                    show = None
                    bar.close()
                yield event


def _print_text(events: Iterable[Event]) -> Result:
    escape = printable if sys.stdout.isatty() else str
    last = "\n"
    try:
        for event in events:
            last = event.text or last
            print(escape(event.text), end="", flush=True)
    finally:
        if not last.endswith("\n"):
            print(flush=True)
    assert isinstance(event, Finished)
    return event.result


def _print_json(events: Iterable[Event]) -> Result:
    steps: list[Step] = []
    for event in events:
        if isinstance(event, Token):
            steps.append(event.step)
    assert isinstance(event, Finished)
    report = {**dataclasses.asdict(event.result), "steps": steps}
    print(json.dumps(report, default=dataclasses.asdict), flush=True)
    return event.result


def _summary(result: Result) -> str:
    count, stats = len(result.token_ids), result.stats
    parts = [f"{count} token{'s' * (count != 1)}"]
    if count > 1:
        parts += [f"{count / stats.seconds:.1f} tokens/s", f"{stats.rows / count:.2f} rows/token"]
    return ", ".join([*parts, f"seed {result.seed}", f"finish: {result.finish_reason}"])
