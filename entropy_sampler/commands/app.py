"""Puts the commands together, and turns failures into short messages."""

import errno
import functools
import io
import logging
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from entropy_sampler.commands.bench import OTHER_MODES, bench
from entropy_sampler.commands.chat import chat
from entropy_sampler.commands.doctor import doctor
from entropy_sampler.commands.fetch import pull, setup
from entropy_sampler.commands.generate import generate
from entropy_sampler.commands.help import GroupedHelp
from entropy_sampler.commands.profile import profile
from entropy_sampler.commands.serve import serve
from entropy_sampler.commands.tune import tune
from entropy_sampler.errors import EntropySamplerError
from entropy_sampler.terminal import notice

DEBUG_VARIABLE = "ENTROPY_SAMPLER_DEBUG"
_CLOSED_PIPE_STATUS = 141

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich alone takes longer to import than all of `--help` may.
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
    """Write with a sampler that looks one token ahead, and prefers to leave the text open."""


def _reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
            sys.stdout.flush()
        except BrokenPipeError:
            _discard_output()
            raise typer.Exit(_CLOSED_PIPE_STATUS) from None
        except (EntropySamplerError, OSError, MemoryError) as error:
            if os.environ.get(DEBUG_VARIABLE):
                raise
            _discard_output()
            notice(f"error: {_explain(error)}")
            raise typer.Exit(1) from None

    return run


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
    for name in ("stdout", "stderr"):  # Python gives None for one that the shell closed.
        if getattr(sys, name) is None:
            setattr(sys, name, io.StringIO())
    if os.environ.get(DEBUG_VARIABLE):
        logging.basicConfig()
        for name in ("llama_capi", "entropy_sampler"):
            logging.getLogger(name).setLevel(logging.DEBUG)
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="replace")
    # OpenBLAS's idle threads spin at start-up beside ggml's, and we give it no work.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    commands: tuple[Callable[..., None], ...] = (
        generate,
        chat,
        serve,
        tune,
        profile,
        bench,
        pull,
        setup,
        doctor,
    )
    # Typer builds every flag of every command that it is given, and there are many.
    named = [command for command in commands if sys.argv[1:2] == [command.__name__]]
    for command in named or commands:
        epilog = OTHER_MODES if command is bench else None
        app.command(cls=GroupedHelp, epilog=epilog)(_reporting_errors(command))
    app(prog_name="entropy-sampler")
