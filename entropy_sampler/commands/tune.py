"""`entropy-sampler tune`."""

import json
import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from entropy_sampler.commands.flags import Given, JsonFlag, PresetFlag, with_flags
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.presets import build_settings
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import SettingsError
from entropy_sampler.terminal import notice
from entropy_sampler.tuning.options import (
    JUDGE_KEY_VARIABLE,
    BallotKind,
    TuneOptions,
    require_extra,
)

_SWEEP_OPTIONS = {
    "rivals",
    "seeds",
    "scorer",
    "scored_seeds",
    "scheduler",
    "slop_list",
    "suite",
    "suite_size",
    "books",
}


@with_flags("options", LoadOptions)
@with_flags("settings", Settings)
@with_flags("tuning", TuneOptions)
def tune(
    *,
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="FOLDER", help="Where the run is stored.")
    ] = Path("run"),
    grid: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=A,B",
            help="A setting (or `preset`) and the values to try. May be repeated. "
            "Default: a grid of alpha and confidence_threshold.",
        ),
    ] = None,
    prompts: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Your prompts: one per line, CSV, or JSON Lines."),
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompts, with no chat template.")
    ] = False,
    report_only: Annotated[
        bool, typer.Option("--report-only", help="Report on the stored run; load no model.")
    ] = False,
    ballots: Annotated[
        BallotKind | None,
        typer.Option(
            help="Write blind A/B ballots. choosing and reporting use that half of the prompts. "
            "On all prompts, all compares each configuration with the reference, and first "
            "compares the grid's first configuration with each of the others."
        ),
    ] = None,
    verdicts: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Read one judge's filled-in ballots. May be repeated."),
    ] = None,
    preset: PresetFlag = None,
    as_json: JsonFlag = False,
    tuning: Given,
    settings: Given,
    options: Given,
) -> None:
    """Find good settings, and see whether look-ahead beats other samplers.

    The sampling flags apply to settings that are not in the grid. Samples are 100 tokens long
    unless -n is given. To resume an interrupted run, repeat the command.

    \b
    entropy-sampler tune --out run
    entropy-sampler tune --grid alpha=-0.5,0,0.5 --grid min_p=0.02,0.1 --rivals min-p,xtc
    entropy-sampler tune --suite writing --books novels/ --grid preset=prose --rivals none
    entropy-sampler tune --out run --report-only --ballots choosing
    """
    chosen, load = TuneOptions().updated(tuning), LoadOptions().updated(options)
    build_settings(preset, settings)  # Report a mistake before the model loads.
    if report_only and (grid or prompts or raw or preset or settings or _SWEEP_OPTIONS & {*tuning}):
        raise SettingsError("--report-only cannot change the stored sweep. Drop the sweep's flags.")
    if chosen.suite and (prompts or raw):
        raise SettingsError("--suite has its own prompts. Drop it, or --prompts and --raw.")
    if (chosen.books or chosen.suite_size) and not chosen.suite:
        raise SettingsError("--books and --suite-size are for a suite. Give --suite writing.")
    if chosen.judge_model and not chosen.judge:
        raise SettingsError("--judge-model needs the judge's URL, as --judge.")
    require_extra()

    from entropy_sampler.tuning import cluster, console, exports, reporting
    from entropy_sampler.tuning.ballots import INSTRUCTIONS, read_verdicts, write_ballots
    from entropy_sampler.tuning.grid import DEFAULT_GRID, parse_axes, parse_rivals
    from entropy_sampler.tuning.judge_client import JudgeClient
    from entropy_sampler.tuning.preset_files import PREFERRED, RECOMMENDED
    from entropy_sampler.tuning.prompts import read_prompts
    from entropy_sampler.tuning.store import open_store
    from entropy_sampler.tuning.sweep import Sweep

    sweep = Sweep(
        options=load,
        tuning=chosen,
        prompts=read_prompts(*prompts, raw=raw) if prompts else None,
        raw=raw,
        preset=preset,
        changes=settings,
        axes=parse_axes(grid or DEFAULT_GRID),
        rivals=parse_rivals(chosen.rivals),
    )
    with ExitStack() as stack:
        judge = None
        if chosen.judge:  # Connect first, so that a wrong URL fails before the sweep.
            judge = JudgeClient(chosen.judge, chosen.judge_model, os.getenv(JUDGE_KEY_VARIABLE))
            stack.callback(judge.close)
        if chosen.scheduler:
            sweep = replace(sweep, client=stack.enter_context(cluster.connect(chosen.scheduler)))
        store = stack.enter_context(open_store(out, create=not report_only))
        if not report_only:
            sweep.run(store)
        for path in verdicts or ():
            notice(f"Read {read_verdicts(store, path):,} verdicts from {path}.")
        findings, judgement, presets = reporting.report(store, tuning.get("max_loss"), judge)
        if ballots:
            path = write_ballots(findings, store, ballots)
            notice(f"Ballots: {path}, and the same as .jsonl. {INSTRUCTIONS}")
    if as_json:
        print(json.dumps(exports.results(findings, judgement)))
    else:
        console.print_findings(findings, judgement)
    notice(f"Report: {out / reporting.PAGE_NAME}")
    if findings.recommended:
        notice(f"Settings: --preset {presets[RECOMMENDED]}")
    if findings.has_favourites:
        notice(f"What the ballots preferred: --preset {presets[PREFERRED]}")
