"""The findings as a table in the terminal."""

from rich.console import Console
from rich.table import Table

from entropy_sampler.terminal import printable
from entropy_sampler.tuning import summary
from entropy_sampler.tuning.findings import Findings
from entropy_sampler.tuning.judging import Judgement
from entropy_sampler.tuning.measures import MEASURES

_ESSENTIAL = ("variety", "coherence", "rows_per_token")
# Shown in this order, if the terminal is wide enough.
_OPTIONAL = (
    "slop", "sameness", "similarity", "loops", "long_loops", "non_words", "accuracy", "length",
    "gated", "overhead",
)  # fmt: skip
_DECIDING = ("variety", "coherence")
_RESERVED_WIDTH = 66  # For the labels and the `_DECIDING` columns.
_PIPE_WIDTH = 240


def print_findings(findings: Findings, judgement: Judgement | None) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    console.print(printable(summary.describe_run(findings)), end="\n\n")
    console.print(_table(findings, console.width))
    console.print("\nFigures are from the reporting half, except the last two columns.")
    console.print("* the family's best, + also on its frontier.", end="")
    console.print(summary.describe_intervals(findings), end="\n\n")
    lines = [summary.describe_comparison(findings.family, c) for c in findings.comparisons]
    lines += summary.describe_judgement(findings.family, judgement) if judgement else []
    lines += map(summary.describe_preference, findings.preferences)
    for line in [*lines, summary.describe_recommendation(findings)]:
        console.print(printable(line))


def _table(findings: Findings, width: int) -> Table:
    names = list(_ESSENTIAL)
    for name in _OPTIONAL:
        if _RESERVED_WIDTH + sum(len(MEASURES[n].heading) + 2 for n in [*names, name]) <= width:
            names.append(name)
    table = Table(box=None, pad_edge=False)
    table.add_column("")
    table.add_column("configuration", overflow="fold")
    for name in names:
        table.add_column(MEASURES[name].heading, justify="right", no_wrap=True)
    for name in _DECIDING:
        table.add_column(f"chosen by {name}", justify="right", max_width=9)
    for heading, rows in findings.sections.items():
        table.add_row("", heading, style="bold")
        for row in rows:
            table.add_row(
                row.marker,
                printable(row.configuration.label),
                *(MEASURES[name].show(row.reporting[name].value) for name in names),
                *(MEASURES[name].show(row.choosing[name]) for name in _DECIDING),
            )
    return table
