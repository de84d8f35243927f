"""`entropy-sampler generate`."""

import dataclasses
import json
import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from entropy_sampler.commands import flags
from entropy_sampler.commands.flags import Given, with_flags
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import PromptError
from entropy_sampler.events import Finished, Step, Token
from entropy_sampler.files.manuscripts import (
    Appender,
    files_of,
    join_chapters,
    read_manuscript,
    without_final_newline,
)
from entropy_sampler.files.prompts import read_prompt_file
from entropy_sampler.files.reading import read_text
from entropy_sampler.terminal import notice


@with_flags("options", LoadOptions)
@with_flags("settings", Settings)
def generate(
    prompt: Annotated[
        str | None, typer.Argument(help="The prompt. If omitted, it is read from stdin.")
    ] = None,
    *,
    prompt_file: Annotated[
        list[Path] | None,
        typer.Option(
            "--prompt-file",
            "-f",
            metavar="FILE",
            help="Read the prompt from a text file, a .docx or a folder of chapters. Several are "
            "joined by blank lines.",
        ),
    ] = None,
    append: Annotated[
        bool, typer.Option("--append", help="Add the text to the last -f file. Implies --raw.")
    ] = False,
    prompts: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Complete each prompt in a text, CSV or JSONL file."),
    ] = None,
    parallel: Annotated[
        int, typer.Option("--parallel", "-np", min=1, max=64, help="Concurrent --prompts.")
    ] = 8,
    suffix: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="The text that follows the completion. Implies --raw."),
    ] = None,
    suffix_file: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Read --suffix from a file."),
    ] = None,
    system: flags.SystemFlag = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    chat_template: flags.ChatTemplateFlag = None,
    preset: flags.PresetFlag = None,
    prompt_cache: flags.PromptCacheFlag = None,
    trace: flags.TraceFlag = False,
    trace_steps: flags.TraceStepsFlag = False,
    as_json: flags.JsonFlag = False,
    settings: Given,
    options: Given,
) -> None:
    """Generate text from a prompt.

    \b
    entropy-sampler generate "Write the opening of a ghost story."
    entropy-sampler generate --raw --alpha 0.5 -n 200 < chapter.txt
    entropy-sampler generate -f chapters/ --append --recall -n 300
    entropy-sampler generate -f before.txt --suffix-file after.txt
    entropy-sampler generate --prompts prompts.csv --json > stories.jsonl
    """
    if append and (not prompt_file or str(prompt_file[-1]) == "-" or suffix or suffix_file):
        raise PromptError("--append continues the end of a file. Give -f FILE, and no suffix.")
    appender = Appender(files_of(prompt_file[-1])[-1]) if append and prompt_file else None
    raw |= append
    if raw and (system is not None or chat_template is not None):
        raise PromptError("--raw uses no template. Drop it, or --system and --chat-template.")
    if suffix is not None and suffix_file is not None:
        raise PromptError("--suffix and --suffix-file conflict. Give one of them.")
    if prompts and (prompt is not None or prompt_file or trace or trace_steps):
        raise PromptError("--prompts takes no other prompt and no trace. Drop one of them.")
    suffix = join_chapters(map(read_manuscript, suffix_file)) if suffix_file else suffix
    listed = [p for path in prompts or () for p in read_prompt_file(path, raw=raw).values()]
    text = "" if listed else _read_prompt(prompt, prompt_file or [])
    if not (text or listed) and (raw or prompt is None):
        raise PromptError("the prompt is empty. Give it as an argument, in a file or on stdin.")
    template = flags.read_chat_template(chat_template)

    from entropy_sampler.console import display
    from entropy_sampler.console.trace import Trace
    from entropy_sampler.sampler import EntropySampler

    with EntropySampler(
        chat_template=template, preset=preset, prompt_cache=prompt_cache, **options, **settings
    ) as sampler:
        if listed:
            texts, raws = zip(*((p.text, p.raw) for p in listed), strict=True)
            results = sampler.generate_many(
                texts, system=system, raw=raws, suffix=suffix, parallel=parallel
            )
            display.print_results(results, texts, as_json=as_json)
            return
        tracing = Trace(sampler.settings, trace_steps) if trace or trace_steps else None
        candidates = as_json or bool(tracing)
        events = display.with_prompt_progress(
            sampler.stream(text, system=system, raw=raw, suffix=suffix, candidates=candidates)
        )
        if not as_json:
            events = display.with_text(events, tracing)
        elif tracing:
            events = tracing.showing(events, sys.stderr)
        steps: list[Step] = []
        with closing(events):
            for number, event in enumerate(events):
                if number == 0:  # Save now, so that an interruption does not lose the prefill.
                    sampler.save_prompt_cache()
                if as_json and isinstance(event, Token):
                    steps.append(event.step)
    assert isinstance(event, Finished)
    if as_json:
        report = {**dataclasses.asdict(event.result), "steps": steps}
        print(json.dumps(report, default=dataclasses.asdict), flush=True)
    display.report_ending(event.result)
    if appender and event.result.text:
        appender.append(event.result.text)


def _read_prompt(prompt: str | None, files: list[Path]) -> str:
    if prompt is not None and files:
        raise PromptError("a prompt and --prompt-file conflict. Give one of them.")
    if prompt is not None and prompt != "-":
        if os.path.isfile(prompt):  # noqa: PTH113 - Path.is_file raises for a long text
            notice(f"warning: the prompt is the name of a file. To read it, give -f {prompt}")
        return prompt
    if prompt is None and not files and sys.stdin and sys.stdin.isatty():
        return ""
    return without_final_newline(join_chapters(map(_read_file, files or [Path("-")])))


def _read_file(file: Path) -> str:
    if str(file) != "-":
        return read_manuscript(file)
    return read_text(sys.stdin.buffer, "stdin") if sys.stdin else ""
