"""`entropy-sampler bench`."""

import json
from typing import Annotated

import typer

from entropy_sampler.commands.flags import Given, JsonFlag, with_flags
from entropy_sampler.options import LoadOptions
from entropy_sampler.settings import Settings


@with_flags("options", LoadOptions)
@with_flags("settings", Settings, only=["fork_width"])
def bench(
    *,
    top_k: Annotated[
        list[int] | None,
        typer.Option(min=2, max=127, help="May be repeated. Default: 4, 8, 12, 20 and 50."),
    ] = None,
    method: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="two-pass, exhaustive, lazy, default or plain. May be repeated. Default: all.",
        ),
    ] = None,
    tokens: Annotated[int, typer.Option("--tokens", "-n", min=2, help="Tokens in a text.")] = 32,
    repeats: Annotated[
        int, typer.Option(min=1, help="Texts for each row, each with its own prompt and seed.")
    ] = 3,
    as_json: JsonFlag = False,
    settings: Given,
    options: Given,
) -> None:
    """Measure what look-ahead costs beside a bare greedy loop.

    \b
    entropy-sampler bench
    entropy-sampler bench --method lazy --method default --top-k 20 -n 100 --repeats 8
    """
    from entropy_sampler.bench import overhead, tables

    plan = overhead.Plan(
        options=LoadOptions().updated(options),
        methods=method or list(overhead.METHODS),
        top_ks=top_k or [4, 8, 12, 20, 50],
        tokens=tokens,
        repeats=repeats,
        fork_width=Settings().updated(settings).fork_width,
    )
    report = overhead.run(plan)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        tables.print_report(report)
