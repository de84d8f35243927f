"""The frontier plots."""

import io
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from entropy_sampler.tuning.findings import Findings, Row
from entropy_sampler.tuning.grid import GRID, LOOK_AHEAD, REFERENCE

# The Okabe-Ito palette, plus a marker each, for colour-blind readers.
_STYLES = {
    REFERENCE: ("#000000", "*"),
    LOOK_AHEAD: ("#D55E00", "o"),
    GRID: ("#8C510A", "h"),
    "min-p": ("#0072B2", "s"),
    "xtc": ("#009E73", "^"),
    "xtc-dry": ("#00664A", "<"),
    "asked": ("#7B3294", ">"),
    "top-p": ("#56B4E9", "D"),
    "tail-free": ("#CC79A7", "v"),
    "top-h": ("#E69F00", "P"),
    "entropix": ("#777777", "X"),
}
_AXIS_LABELS = {
    "variety": "variety (distinct n-grams; higher is more varied)",
    "similarity": "similarity of a prompt's samples (lower is more varied)",
    "rows_per_token": "rows decoded per token (lower is cheaper)",
}


def plot_frontiers(findings: Findings, measure: str = "variety", *, choosing: bool = False) -> str:
    output, figure = io.StringIO(), _draw_frontiers(findings, measure, choosing=choosing)
    with matplotlib.rc_context({"svg.hashsalt": "frontier", "svg.fonttype": "none"}):
        figure.savefig(output, format="svg", metadata={"Date": None, "Creator": None})
    return output.getvalue()


def figure_pdf(findings: Findings, numbered: Sequence[Row]) -> bytes:
    output, figure = io.BytesIO(), _draw_frontiers(findings, "variety", numbered=numbered)
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Publishers refuse Type 3 fonts.
        figure.savefig(output, format="pdf", metadata={"CreationDate": None})
    return output.getvalue()


def _draw_frontiers(
    findings: Findings, measure: str, *, choosing: bool = False, numbered: Sequence[Row] = ()
) -> Figure:
    """`measure` against coherence. Lines join the points that the choosing half picked."""

    def place(row: Row) -> tuple[float, float] | None:
        x, y = (
            row.choosing[name] if choosing else row.reporting[name].value
            for name in ("coherence", measure)
        )
        return None if x is None or y is None else (x, y)

    figure = Figure(figsize=(6.4, 4.6), layout="constrained")
    axes = figure.subplots()
    for heading, rows in findings.sections.items():
        chosen = sorted(p for row in rows if row.on_frontier and (p := place(row)))
        others = [p for row in rows if not row.on_frontier and (p := place(row))]
        _draw_family(axes, heading, chosen, others)
    for best in findings.best:
        if not choosing and (centre := place(best)):
            _draw_intervals(axes, best, centre, measure)
    for number, row in enumerate(numbered, 1):
        if centre := place(row):
            axes.annotate(str(number), centre, xytext=(5, 5), textcoords="offset points")
    if not numbered:  # A paper has its own caption.
        axes.set_title("The choosing half" if choosing else "The reporting half", loc="left")
    axes.set_xlabel("coherence (the scorer's log-likelihood, nats per token)")
    axes.set_ylabel(_AXIS_LABELS[measure])
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize="small")
    return figure


def _draw_family(
    axes: Axes,
    family: str,
    chosen: Sequence[tuple[float, float]],
    others: Sequence[tuple[float, float]],
) -> None:
    colour, marker = _STYLES[family]
    line, size = ("none", 12) if family == REFERENCE else ("-", 6)
    x, y = [x for x, _ in chosen], [y for _, y in chosen]
    axes.plot(x, y, color=colour, marker=marker, markersize=size, linestyle=line, label=family)
    x, y = [x for x, _ in others], [y for _, y in others]
    axes.plot(x, y, color=colour, marker=marker, linestyle="none", fillstyle="none", alpha=0.7)


def _draw_intervals(axes: Axes, row: Row, centre: tuple[float, float], measure: str) -> None:
    colour, _ = _STYLES[row.configuration.family]
    across, up = row.reporting["coherence"], row.reporting[measure]
    if across.low is not None and across.high is not None:
        axes.hlines(centre[1], across.low, across.high, color=colour, alpha=0.35, linewidth=1)
    if up.low is not None and up.high is not None:
        axes.vlines(centre[0], up.low, up.high, color=colour, alpha=0.35, linewidth=1)
