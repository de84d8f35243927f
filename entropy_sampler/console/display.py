"""Shows a text as it is written."""

import os
import sys
from collections.abc import Generator, Iterable
from contextlib import ExitStack

from entropy_sampler.console.trace import Trace
from entropy_sampler.events import Event, PromptProgress, Result
from entropy_sampler.terminal import notice, printable, progress


def with_prompt_progress(events: Iterable[Event]) -> Generator[Event, None, None]:
    """Takes the prompt's events out of the stream, and shows them as a bar."""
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


def with_text(events: Iterable[Event], trace: Trace | None) -> Generator[Event, None, None]:
    """Prints the text. A terminal gets the trace in its place; a pipe gets the text alone."""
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


def _is_one_stream() -> bool:
    """After `2>&1`, the text and its trace would be written into each other."""
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except OSError:
        return False


def report_ending(result: Result) -> None:
    if result.is_stuck:
        notice("warning: the text ended early, because the bans or the grammar left no way on.")
    count, stats = len(result.token_ids), result.stats
    parts = [f"{count} token{'s' * (count != 1)}"]
    if count > 1:
        parts += [f"{count / stats.seconds:.1f} tokens/s", f"{stats.rows / count:.2f} rows/token"]
    if count > 1 and stats.scout_rows:
        parts += [f"{stats.scout_rows / count:.2f} scout rows/token"]
    if stats.cached_tokens:
        parts += [f"{stats.cached_tokens} of {len(result.prompt_token_ids)} prompt tokens cached"]
    notice(", ".join([*parts, f"seed {result.seed}", f"finish: {result.finish_reason}"]))
