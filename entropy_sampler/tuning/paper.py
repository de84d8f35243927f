"""A table for a paper. A row's number is its point's in the figure."""

import re

from entropy_sampler.terminal import printable
from entropy_sampler.tuning.findings import Findings, Row
from entropy_sampler.tuning.summary import with_interval

_HEADER = ("#", "Sampler", "Settings", "Variety", "Coherence", "Rows per token")
_MAX_LABEL = 60
_TEX_NAMES = {
    "\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum", "<": "textless",
    ">": "textgreater", "|": "textbar",
}  # fmt: skip


def table_markdown(findings: Findings) -> str:
    rows = [[re.sub(r"([\\|*_`<\[&])", r"\\\1", cell) for cell in row] for row in _cells(findings)]
    rows.insert(1, ["---"] * len(_HEADER))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def table_tex(findings: Findings) -> str:
    """It needs the package booktabs."""
    header, *rows = (" & ".join(map(_as_tex, row)) + r" \\" for row in _cells(findings))
    lines = [r"\begin{tabular}{rllrrr}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def shown_rows(findings: Findings) -> list[Row]:
    """Each family's best, and all of the user's frontier."""
    return [
        row
        for row in findings.rows
        if row.is_best or (row.on_frontier and row.configuration.family == findings.family)
    ]


def _cells(findings: Findings) -> list[tuple[str, ...]]:
    rows = [
        (
            str(number),
            row.configuration.family,
            " ".join(printable(row.configuration.label).split())[:_MAX_LABEL],
            with_interval(row.reporting["variety"], "{:.3f}"),
            with_interval(row.reporting["coherence"], "{:.2f}"),
            with_interval(row.reporting["rows_per_token"], "{:.2f}"),
        )
        for number, row in enumerate(shown_rows(findings), 1)
    ]
    return [_HEADER, *rows]


def _as_tex(text: str) -> str:
    def escape(found: re.Match[str]) -> str:
        return f"\\{_TEX_NAMES[found[0]]}{{}}" if found[0] in _TEX_NAMES else f"\\{found[0]}"

    return re.sub(r"[\\~^<>|&%$#_{}]", escape, text)
