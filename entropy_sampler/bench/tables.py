"""Prints a benchmark's report."""

from typing import Any

from rich.console import Console
from rich.table import Table

from entropy_sampler.terminal import printable

# key: (heading, format)
_COLUMNS = {
    "measure": ("measure", "{}"),
    "seconds": ("seconds", "{:.2f}"),
    "tokens": ("tokens", "{}"),
    "top_k": ("top-k", "{}"),
    "method": ("method", "{}"),
    "tokens_per_second": ("tok/s", "{:.1f}"),
    "overhead": ("overhead", "{:.2f}x"),
    "overhead_range": ("range", "{0[0]:.2f}-{0[1]:.2f}"),
    "rows_per_token": ("rows", "{:.2f}"),
    "decodes_per_token": ("decodes", "{:.2f}"),
    "decode_share": ("llama", "{:.1%}"),
    "own_share": ("ours", "{:.1%}"),
    "peak_memory_mb": ("MiB", "{:.0f}"),
}


def print_report(report: dict[str, Any]) -> None:
    for key, value in report["setup"].items():
        if value != []:
            print(printable(f"{key}: {value}"))
    print()
    keys = list(report["results"][0])
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    for key in keys:
        table.add_column(
            _COLUMNS[key][0], justify="left" if key in ("method", "measure") else "right"
        )
    for result in report["results"]:
        table.add_row(
            *("-" if result[k] is None else _COLUMNS[k][1].format(result[k]) for k in keys)
        )
    Console(width=120, markup=False).print(table)
