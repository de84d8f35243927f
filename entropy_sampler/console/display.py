"""Prints completions, their progress and their statistics."""

import dataclasses
import json
import os
import sys
import textwrap
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack

from entropy_sampler.console.trace import Trace
from entropy_sampler.events import Event, PromptProgress, Result
from entropy_sampler.terminal import counted, notice, printable, progress

_ENDINGS = {
    "stop_string": "The text ended at the stop string {result.stop_string!r}.",
    "max_tokens": "The text was cut at --max-tokens {count}.",
    "context": "The text was cut at the context's end. "
    "To continue, give --context-shift with a --keep that leaves room, or a larger --ctx-size.",
    "grammar": "The text ended because the grammar allows no more.",
    "stuck": "warning: the text ended early, because the bans or the grammar left no way on.",
}


def with_prompt_progress(events: Iterable[Event]) -> Generator[Event, None, None]:
    """Removes the prefill events from the stream, and shows them as a progress bar."""
    with ExitStack() as bar:
        show = None
        for event in events:
            if isinstance(event, PromptProgress):
                show = show or bar.enter_context(progress("Processing the prompt"))
                show(event.read / event.total)
            else:
                if show:
                    show(1)
                    show = None
                    bar.close()
                yield event


def with_text(events: Iterable[Event], trace: Trace | None) -> Generator[Event, None, None]:
    """Prints the text of each event, and passes the event on.

    A trace replaces the text on a terminal, and goes to stderr if stdout is a pipe.
    """
    if trace and (sys.stdout.isatty() or _is_one_stream()):
        yield from trace.showing(events, sys.stdout)
        return
    escape = printable if sys.stdout.isatty() else str
    last = "\n"
    try:
        for event in trace.showing(events, sys.stderr) if trace else events:
            last = event.text or last
            print(escape(event.text), end="", flush=True)
            yield event
    finally:
        if not last.endswith("\n"):
            print(flush=True)


def print_results(
    results: Iterable[tuple[int, Result]], prompts: Sequence[str], *, as_json: bool
) -> None:
    """Prints each completion as it finishes, with a line of progress on stderr."""
    escape = printable if sys.stdout.isatty() else str
    notice(f"Generating {counted(len(prompts), 'completion')}...")
    for done, (index, result) in enumerate(results, 1):
        if as_json:
            record = {"index": index, "prompt": prompts[index], **dataclasses.asdict(result)}
            print(json.dumps(record), flush=True)
        else:
            heading = textwrap.shorten(prompts[index], 70, placeholder="...")
            print(escape(f"## {index + 1}. {heading}\n\n{result.text}\n"), flush=True)
        notice(
            f"{done:,} of {len(prompts):,}: prompt {index + 1}, "
            f"{counted(len(result.token_ids), 'token')}, seed {result.seed}, "
            f"finish: {result.finish_cause}"
        )


def _is_one_stream() -> bool:
    """Whether stdout is stderr, as after `2>&1`, where text and trace would interleave."""
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except OSError:
        return False


def report_ending(result: Result) -> None:
    if ending := _ENDINGS.get(result.finish_cause):
        notice(ending.format(result=result, count=len(result.token_ids)))
    count, stats = len(result.token_ids), result.stats
    parts = [counted(count, "token")]
    if count > 1:
        parts += [f"{count / stats.seconds:.1f} tokens/s", f"{stats.rows / count:.2f} rows/token"]
    if stats.drafted_tokens:
        parts += [f"{stats.kept_draft_tokens} of {stats.drafted_tokens} draft tokens accepted"]
    if stats.cached_tokens:
        parts += [f"{stats.cached_tokens} of {len(result.prompt_token_ids)} prompt tokens cached"]
    if stats.dropped_tokens:
        parts += [f"{stats.dropped_tokens:,} tokens left the window"]
    notice(", ".join([*parts, f"seed {result.seed}", f"finish: {result.finish_reason}"]))
