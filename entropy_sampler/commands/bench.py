"""`entropy-sampler bench`."""

import json
import pkgutil
from pathlib import Path
from typing import Annotated, Literal

import typer

from entropy_sampler.commands.flags import Given, JsonFlag, with_flags
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.settings import Settings
from entropy_sampler.files.reading import read_text_file
from entropy_sampler.terminal import notice

# Each mode's function in `entropy_sampler.bench`, and its help. Only the chosen one is imported,
# because some need the server's or the tuner's dependencies.
_MODES = {
    "overhead": ("overhead:run", "time and memory of each method, against a greedy loop"),
    "host": ("host:run", "our own time per token, outside decodes, which is what counts on a GPU"),
    "startup": ("footprint:startup", "time to --help, and to the first token"),
    "resume": ("footprint:resume", "time to the first token, with and without --prompt-cache"),
    "memory": ("footprint:memory", "peak memory during one long completion"),
    "cache": ("caches:run", "KV cache and recurrent state memory, against llama-server"),
    "manuscript": ("long_texts:manuscript", "the cost of truncating a 500,000-word prompt"),
    "rolling": ("long_texts:rolling", "the time and memory that context shifts cost"),
    "trimmed": ("long_texts:trimmed_chat", "what --cache-reuse saves when old messages drop out"),
    "joins": ("joins:run", "how well a --suffix follows the generated text"),
    "choices": ("choices:run", "overlap among five completions; --method is, say, divergence=2"),
    "loops": ("loops:run", "how many long completions loop, and what the loop guard costs"),
    "chain": ("chain:run", "time per token in penalties, filters and bans, against libllama"),
    "serve": ("serving:run", "server throughput, and what the prefix cache saves"),
    "soak": ("soak:run", "failures and leaks under mixed, dropped and malformed requests"),
    "neighbours": ("neighbours:run", "how an expensive request delays other requests"),
    "growth": ("growth:run", "how a request's time and memory grow with ten times the input"),
    "sweep": ("sweeps:throughput", "a tuning sweep's throughput, against the server"),
    "report": ("sweeps:reporting", "time and memory to report on a large tuning run"),
}
_Mode = Literal[*_MODES]  # type: ignore[valid-type]
_DEFAULT_TOKENS = {
    "overhead": 32, "host": 64, "serve": 64, "sweep": 64, "choices": 100, "loops": 700,
    "chain": 2000, "memory": 2000, "resume": 2000,
}  # fmt: skip
_MODES_WITH_SETTINGS = ("overhead", "host", "memory", "rolling", "choices", "loops")
MODES_HELP = "\b\nModes (all but the first are mostly for maintainers):\n" + "\n".join(
    f"{mode:<12}{summary}" for mode, (_, summary) in _MODES.items()
)


@with_flags("options", LoadOptions)
@with_flags("settings", Settings, only=["alpha", "fork_width", "loop_guard", "profile_strength"])
def bench(
    mode: Annotated[
        _Mode, typer.Argument(help="What to measure. --help-all lists the modes.")
    ] = "overhead",
    *,
    top_k: Annotated[
        list[int] | None,
        typer.Option(min=2, max=127, help="May be repeated. Default: 4, 8, 12, 20 and 50."),
    ] = None,
    method: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="two-pass, exhaustive, lazy, default, draft, plain, prose or prose-draft, "
            "optionally with settings, as in default:fork_width=2. May be repeated. Default: all "
            "but the last two.",
        ),
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(
            "--tokens",
            "-n",
            min=2,
            help="Tokens per run. Default: "
            f"{', '.join(f'{mode} {count}' for mode, count in _DEFAULT_TOKENS.items())}.",
        ),
    ] = None,
    repeats: Annotated[
        int, typer.Option(min=1, max=1000, help="Runs, each with its own prompt and seed.")
    ] = 3,
    context: Annotated[
        int, typer.Option(min=0, help="For overhead and host: tokens of filler before the prompt.")
    ] = 0,
    clients: Annotated[
        int, typer.Option(min=2, max=64, help="For host, serve, soak and sweep.")
    ] = 8,
    requests: Annotated[int, typer.Option(min=5, max=1_000_000, help="For soak.")] = 1000,
    samples: Annotated[int, typer.Option(min=1, max=1_000_000, help="For report.")] = 10_000,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="English prose, for joins or manuscript.")
    ] = None,
    baseline_lib: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="Another libllama to compare with. serve also times the llama-server next to it.",
        ),
    ] = None,
    memory: Annotated[bool, typer.Option(help="Whether overhead measures memory too.")] = True,
    as_json: JsonFlag = False,
    settings: Given,
    options: Given,
) -> None:
    """Measure what look-ahead costs on this machine.

    Times each method against a bare greedy loop, and measures its peak memory.

    \b
    entropy-sampler bench
    entropy-sampler bench --method lazy --method default --top-k 20 -n 100 --repeats 8
    """
    from entropy_sampler.bench.common import Arguments
    from entropy_sampler.bench.tables import print_report

    Settings().updated(settings)  # Report a mistake before the model loads.
    if settings and mode not in _MODES_WITH_SETTINGS:
        notice(f"warning: bench {mode} has its own settings, so the sampling flags have no effect.")
    arguments = Arguments(
        options=LoadOptions(fit="off").updated(options),
        settings=settings,
        methods=method or [],
        top_ks=top_k or [4, 8, 12, 20, 50],
        tokens=tokens or _DEFAULT_TOKENS.get(mode, 0),
        repeats=repeats,
        context=context,
        clients=clients,
        requests=requests,
        samples=samples,
        text=read_text_file(text) if text else None,
        baseline_lib=baseline_lib,
        measures_memory=memory,
    )
    function, _ = _MODES[mode]
    report = pkgutil.resolve_name(f"entropy_sampler.bench.{function}")(arguments)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
