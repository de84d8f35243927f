"""The HTML report: one file, with no script and nothing to fetch."""

import base64
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from entropy_sampler.terminal import printable
from entropy_sampler.tuning import summary
from entropy_sampler.tuning.findings import Findings, Row
from entropy_sampler.tuning.grid import GRID, LOOK_AHEAD, show_value
from entropy_sampler.tuning.judging import Judgement
from entropy_sampler.tuning.measures import MEASURES
from entropy_sampler.tuning.plots import plot_frontiers
from entropy_sampler.tuning.store import Key

_HEATMAP_MEASURES = ("variety", "coherence", "rows_per_token")
_DEFAULT_AXES = ("alpha", "confidence_threshold")
_SHOWN_PROMPTS, _SHOWN_SEEDS = 50, 2


@dataclass(frozen=True, slots=True)
class _Heatmap:
    """The user's grid over two of its axes, averaged over any others."""

    down: str
    across: str | None
    columns: list[str]
    tables: dict[str, dict[str, list[tuple[str, float]]]]
    """By measure and row: each cell's text, and its shade from 0 to 1."""
    is_averaged: bool


def render_page(findings: Findings, judgement: Judgement | None, preset_name: str) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    template = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    plots = {
        "Variety against coherence on the reporting half": plot_frontiers(findings),
        "Variety against coherence on the choosing half": plot_frontiers(findings, choosing=True),
    }
    if findings.plan.seeds > 1:
        plots["Similarity against coherence"] = plot_frontiers(findings, "similarity")
    plots["Cost against coherence"] = plot_frontiers(findings, "rows_per_token")
    grid = [row for row in findings.rows if row.configuration.family in (LOOK_AHEAD, GRID)]
    return template.render(
        findings=findings,
        judgement=judgement,
        preset_name=preset_name,
        summary=summary,
        measures=MEASURES,
        plots={name: base64.b64encode(svg.encode()).decode() for name, svg in plots.items()},
        map=_heatmap(grid),
        shown=findings.reporting[:_SHOWN_PROMPTS],
        seeds=range(min(findings.plan.seeds, _SHOWN_SEEDS)),
        sample=lambda row, prompt, repeat: findings.samples[Key(row.settings_id, prompt, repeat)],
    )


def _heatmap(rows: Sequence[Row]) -> _Heatmap:
    points = [{n: show_value(v) for n, v in row.configuration.point.items()} for row in rows]
    values = {name: list(dict.fromkeys(point[name] for point in points)) for name in points[0]}
    down, *rest = sorted(
        values, key=lambda name: (len(values[name]) < 2, name not in _DEFAULT_AXES)
    )
    across = rest[0] if rest else None
    columns = values[across] if across else [""]
    tables = {}
    for name in _HEATMAP_MEASURES:
        cells: dict[tuple[str, str], list[float]] = {}
        for row, point in zip(rows, points, strict=True):
            if (value := row.reporting[name].value) is not None:
                cells.setdefault((point[down], point[across] if across else ""), []).append(value)
        means = {place: statistics.fmean(found) for place, found in cells.items()}
        low, high = min(means.values(), default=0), max(means.values(), default=0)
        tables[name] = {
            label: [
                (
                    MEASURES[name].show(means.get((label, column))),
                    (means.get((label, column), low) - low) / (high - low or 1),
                )
                for column in columns
            ]
            for label in values[down]
        }
    return _Heatmap(down, across, columns, tables, any(len(values[name]) > 1 for name in rest[1:]))
