"""Registers the commands, and turns exceptions into short error messages."""

import errno
import functools
import io
import logging
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from entropy_sampler.commands.bench import MODES_HELP, bench
from entropy_sampler.commands.chat import chat
from entropy_sampler.commands.doctor import doctor
from entropy_sampler.commands.fetch import models, pull, setup
from entropy_sampler.commands.generate import generate
from entropy_sampler.commands.help import GroupedHelp
from entropy_sampler.commands.profile import profile
from entropy_sampler.commands.serve import serve
from entropy_sampler.commands.tune import tune
from entropy_sampler.errors import EntropySamplerError
from entropy_sampler.terminal import notice

DEBUG_VARIABLE = "ENTROPY_SAMPLER_DEBUG"
_CLOSED_PIPE_STATUS = 141
_COMMANDS = (generate, chat, serve, tune, profile, bench, pull, models, setup, doctor)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Importing rich would make `--help` slow.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"entropy-sampler {version('entropy-sampler')}")
        raise typer.Exit


@app.callback(epilog=f"Set {DEBUG_VARIABLE}=1 for tracebacks and libllama's log.")
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Generate text with a sampler that looks ahead, and steers away from flat prose."""


def _reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
            sys.stdout.flush()
        except (EntropySamplerError, OSError, MemoryError) as error:
            if _is_closed_pipe(error):
                _discard_output()
                raise typer.Exit(_CLOSED_PIPE_STATUS) from None
            if os.environ.get(DEBUG_VARIABLE):
                raise
            _discard_output()
            notice(f"error: {_explain(error)}")
            raise typer.Exit(1) from None

    return run


def _is_closed_pipe(error: Exception) -> bool:
    """Windows reports a write to a closed pipe as an invalid argument."""
    codes = (errno.EPIPE, errno.EINVAL) if sys.platform == "win32" else (errno.EPIPE,)
    is_write = not (getattr(error, "filename", None) or getattr(error, "winerror", None))
    return isinstance(error, OSError) and error.errno in codes and is_write


def _explain(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "out of memory. Lower --ctx-size, or use a smaller model."
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        where = f", so {error.filename} was not written" if error.filename else ""
        return f"the disk is full{where}. Free some space, or send the output elsewhere."
    return str(error)


def _discard_output() -> None:
    """Python flushes stdout at exit, and would report the same failure again."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main() -> None:
    for name in ("stdout", "stderr"):  # These are None if the shell closed them.
        if getattr(sys, name) is None:
            setattr(sys, name, io.StringIO())
    if os.environ.get(DEBUG_VARIABLE):
        logging.basicConfig()
        for name in ("llama_capi", "entropy_sampler"):
            logging.getLogger(name).setLevel(logging.DEBUG)
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors=errors)
    # We do not use OpenBLAS, but its idle threads would spin at start-up and compete with ggml's.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Typer is slow to build so many flags, so register only the command that was named.
    named = [command for command in _COMMANDS if sys.argv[1:2] == [command.__name__]]
    for command in named or _COMMANDS:
        epilog = MODES_HELP if command is bench else None
        app.command(cls=GroupedHelp, epilog=epilog)(_reporting_errors(command))
    # On Windows, Click would expand *, ~ and $NAME in every argument, a prompt included.
    app(prog_name="entropy-sampler", windows_expand_args=False)
