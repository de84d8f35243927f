"""Turns a stored run into its report files."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from entropy_sampler.files.writing import write_atomically
from entropy_sampler.tuning import exports, paper
from entropy_sampler.tuning.findings import Findings, find
from entropy_sampler.tuning.judge_client import JudgeClient
from entropy_sampler.tuning.judging import Judgement, judge
from entropy_sampler.tuning.options import TuneOptions
from entropy_sampler.tuning.page import render_page
from entropy_sampler.tuning.plan import load_plan
from entropy_sampler.tuning.plots import figure_pdf, plot_frontiers
from entropy_sampler.tuning.preferences import preferences
from entropy_sampler.tuning.preset_files import RECOMMENDED, write_presets
from entropy_sampler.tuning.store import Store

PAGE_NAME = "report.html"


def report(
    store: Store, max_loss: float | None, client: JudgeClient | None
) -> tuple[Findings, Judgement | None, dict[str, Path]]:
    """Writes the reports, and returns the findings, the judgement and the presets' paths.

    Without `max_loss` or `client`, the stored value and the stored verdicts are used.
    """
    if max_loss is not None:
        store.set_fact("max_loss", max_loss)
    max_loss = TuneOptions().updated({"max_loss": store.fact("max_loss")}).max_loss
    plan = load_plan(store)
    scores = store.scores(plan.scorer_fingerprint)
    findings = find(store.fact("model")["name"], plan, store.samples(), scores, max_loss)
    scout = (store.fact("scout") or {}).get("name")
    findings = replace(findings, scout=scout, preferences=preferences(findings, store))
    try:
        if client:
            judge(findings, store, client.name, client.ask)
            store.set_fact("judge", client.name)
    finally:  # Write the other reports even if the judge fails.
        name = store.fact("judge")
        judgement = judge(findings, store, name, None) if name else None
        presets = write_presets(findings, store)
        _write_files(store, findings, judgement, presets.get(RECOMMENDED, Path()).name)
    return findings, judgement, presets


def _write_files(
    store: Store, findings: Findings, judgement: Judgement | None, preset_name: str
) -> None:
    files: dict[str, Iterable[str]] = {
        "results.json": [json.dumps(exports.results(findings, judgement), indent=1)],
        "results.csv": exports.as_csv(exports.result_records(findings)),
        "samples.jsonl": exports.as_json_lines(exports.sample_records(findings)),
        "samples.csv": exports.as_csv(exports.sample_records(findings), with_bom=True),
        "frontier.svg": [plot_frontiers(findings)],
        "table.md": [paper.table_markdown(findings)],
        "table.tex": [paper.table_tex(findings)],
        PAGE_NAME: [render_page(findings, judgement, preset_name)],
    }
    for name, pieces in files.items():
        exports.write_file(store.folder / name, pieces)
    with write_atomically(store.folder / "figure.pdf") as file:
        file.write(figure_pdf(findings, paper.shown_rows(findings)))
