"""`entropy-sampler bench`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from entropy_sampler.commands.flags import Given, JsonFlag, with_flags
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import SettingsError
from entropy_sampler.files.reading import read_text_file

Mode = Literal[
    "overhead", "startup", "resume", "memory", "cache", "chain", "serve", "soak", "sweep", "report",
    "manuscript", "rolling", "trimmed", "joins", "choices", "loops", "neighbours", "growth",
]  # fmt: skip
OTHER_MODES = """\b
The other modes are mostly for maintainers:
startup     time to --help, and to the first token
resume      time to the first token for a long prompt, with and without --prompt-cache
memory      peak memory along one long text
cache       the memory of the KV cache and recurrent states, beside llama-server's
manuscript  time to the first token for 500,000 words, beside the part that fits
rolling     time and memory over five context shifts, beside texts that need none
trimmed     what --cache-reuse saves in a chat that drops its oldest messages
joins       how well a --suffix follows the ending that was chosen, beside a fixed length
choices     the overlap of five texts for a prompt; --method is settings, as divergence=2
loops       how many long texts loop, and what the loop guard costs
chain       time for each token in penalties, filters and bans, beside libllama's
serve       throughput with one client and several, and what a cached chat saves
soak        mixed, dropped and malformed requests: failures, leaks and memory
neighbours  what a harmful request does to /health and to a short request beside it
growth      how the time and memory of a request grow with ten times the input
sweep       a tuning sweep's throughput, beside the server's
report      time and memory to report on a large tuning run
"""


@with_flags("options", LoadOptions)
@with_flags("settings", Settings, only=["alpha", "fork_width", "loop_guard", "profile_strength"])
def bench(
    mode: Annotated[
        Mode, typer.Argument(help="What to measure. --help-all lists the modes.")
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
            help="two-pass, exhaustive, lazy, default, draft, plain or prose, perhaps with "
            "settings, as in default:fork_width=2. May be repeated. Default: all but prose.",
        ),
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(
            "--tokens",
            "-n",
            min=2,
            help="Tokens in a text. Default: 32; serve, sweep 64; chain, memory, resume 2000.",
        ),
    ] = None,
    repeats: Annotated[
        int, typer.Option(min=1, max=1000, help="Runs, each with its own prompt and seed.")
    ] = 3,
    context: Annotated[
        int,
        typer.Option(
            min=0,
            help="For the times of overhead: tokens of other text before each prompt.",
        ),
    ] = 0,
    clients: Annotated[int, typer.Option(min=2, max=64, help="For serve, soak and sweep.")] = 8,
    requests: Annotated[int, typer.Option(min=5, max=1_000_000, help="For soak.")] = 1000,
    samples: Annotated[int, typer.Option(min=1, max=1_000_000, help="For report.")] = 10_000,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Prose, for joins and perhaps manuscript.")
    ] = None,
    baseline_lib: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="Another libllama to compare with: its bare decodes, and for serve the "
            "llama-server beside it.",
        ),
    ] = None,
    memory: Annotated[bool, typer.Option(help="Whether overhead measures memory too.")] = True,
    as_json: JsonFlag = False,
    settings: Given,
    options: Given,
) -> None:
    """Measure what look-ahead costs on this machine.

    It times each method beside a bare greedy loop, and measures its memory.

    \b
    entropy-sampler bench
    entropy-sampler bench --method lazy --method default --top-k 20 -n 100 --repeats 8
    """
    load = LoadOptions(fit="off").updated(options)
    Settings().updated(settings)  # A mistake is reported before the model loads.
    prose = read_text_file(text) if text else None

    from entropy_sampler.bench import tables

    # Each is imported only for its own mode: some bring the server's or tuning's packages.
    if mode == "overhead":
        from entropy_sampler.bench import methods, overhead

        is_usual = {"draft": load.max_draft_tokens, "prose": False}
        usual = [name for name in methods.METHODS if is_usual.get(name, True)]
        plan = overhead.Plan(
            options=load,
            methods=method or usual,
            top_ks=top_k or [4, 8, 12, 20, 50],
            tokens=tokens or 32,
            repeats=repeats,
            changes=settings,
            context=context,
            measures_memory=memory,
            baseline_lib=baseline_lib,
        )
        report = overhead.run(plan)
    elif mode in ("startup", "resume", "memory"):
        from entropy_sampler.bench import footprint

        if mode == "startup":
            report = footprint.startup(load, repeats)
        elif mode == "resume":
            report = footprint.resume(load, tokens or 2000, repeats)
        else:
            report = footprint.memory(load, tokens or 2000)
    elif mode in ("manuscript", "rolling", "trimmed"):
        from entropy_sampler.bench import long_texts

        if mode == "manuscript":
            report = long_texts.manuscript(load, prose, repeats)
        elif mode == "rolling":
            report = long_texts.rolling(load, settings)
        else:
            report = long_texts.trimmed_chat(load)
    elif mode == "cache":
        from entropy_sampler.bench import caches

        report = caches.run(load)
    elif mode == "joins":
        from entropy_sampler.bench import joins

        if prose is None:
            raise SettingsError("bench joins needs a --text to cut sentences from.")
        report = joins.run(load, prose)
    elif mode == "choices":
        from entropy_sampler.bench import choices

        report = choices.run(load, method or list(choices.METHODS), tokens or 100, repeats)
    elif mode == "loops":
        from entropy_sampler.bench import loops

        report = loops.run(load, settings, tokens or 700, repeats)
    elif mode == "chain":
        from entropy_sampler.bench import chain

        report = chain.run(load, tokens or 2000)
    elif mode == "serve":
        from entropy_sampler.bench import serving

        report = serving.run(load, clients, tokens or 64, repeats, baseline_lib)
    elif mode == "neighbours":
        from entropy_sampler.bench import neighbours

        report = neighbours.run(load)
    elif mode == "growth":
        from entropy_sampler.bench import growth

        report = growth.run(load, repeats)
    elif mode == "soak":
        from entropy_sampler.bench import soak

        report = soak.run(load, clients, requests)
    else:
        from entropy_sampler.bench import sweeps

        if mode == "sweep":
            report = sweeps.throughput(load, clients, tokens or 64, repeats)
        else:
            report = sweeps.reporting(samples)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        tables.print_report(report)
