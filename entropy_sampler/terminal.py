"""Notices and progress on stderr, with control characters escaped."""

import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
ShowProgress = Callable[[float], None]

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LOG_INTERVAL_SECONDS = 15


def printable(text: str) -> str:
    """`text` with control characters, other than newline and tab, spelt out."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def counted(number: int, noun: str) -> str:
    """Such as "1 prompt" or "1,200 prompts"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


def notice(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def progress(label: str, *, time_left: bool = False) -> Iterator[ShowProgress]:
    """Yields a function to call with the fraction done. Shows a bar on a terminal, else lines."""
    started = time.monotonic()

    def remark(share: float) -> str:
        if not (time_left and 0 < share < 1):
            return ""
        return f"about {_duration((time.monotonic() - started) * (1 - share) / share)} left"

    # Two bars would overwrite each other, so work in the background gets lines.
    if not sys.stderr.isatty() or threading.current_thread() is not threading.main_thread():
        yield _progress_lines(label, remark)
        return

    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.fields[remark]}"),
    )
    with bars.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(printable(label), total=1, remark="")
        yield lambda share: bar.update(task, completed=share, remark=remark(share))


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _progress_lines(label: str, remark: Callable[[float], str]) -> ShowProgress:
    notice(f"{label}...")
    last_shown = time.monotonic()

    def show(share: float) -> None:
        nonlocal last_shown
        if time.monotonic() - last_shown >= _LOG_INTERVAL_SECONDS:
            last_shown = time.monotonic()
            notice(f"{label}: {share:.0%}, {remark(share)}".removesuffix(", "))

    return show


def with_progress(label: str, items: Iterable[T], count: int) -> Iterator[T]:
    """Yields `count` items, while a bar shows how many are done and the time that is left."""
    with progress(label, time_left=True) as show:
        for done, item in enumerate(items, 1):
            yield item
            show(done / count)
