"""Prints a benchmark's report."""

from typing import Any

from rich.console import Console
from rich.table import Table

from entropy_sampler.terminal import printable

# Each key's heading and format. Other keys are printed as they are.
_COLUMNS = {
    "top_k": ("top-k", "{}"),
    "milliseconds": ("ms a token", "{:.3f}"),
    "seconds": ("seconds", "{:.2f}"),
    "tokens_per_second": ("tok/s", "{:.1f}"),
    "overhead": ("overhead", "{:.2f}x"),
    "over_baseline": ("over baseline", "{:.2f}x"),
    "guesses_kept": ("kept", "{:.0%}"),
    "overhead_range": ("range", "{0[0]:.2f}-{0[1]:.2f}"),
    "rows_per_token": ("rows", "{:.2f}"),
    "decodes_per_token": ("decodes", "{:.2f}"),
    "decode_share": ("llama", "{:.1%}"),
    "own_share": ("ours", "{:.1%}"),
    "peak_memory_mb": ("MiB", "{:.0f}"),
    "both_seconds": ("seconds", "{0[0]:.3f}, {0[1]:.3f}"),
    "both_mb": ("more MiB", "{0[0]:.0f}, {0[1]:.0f}"),
    "time_growth": ("time", "{:.1f}x"),
    "health_ms": ("/health, ms", "{:.0f}"),
    "cells_mb": ("KV MiB", "{:.1f}"),
    "states_mb": ("states MiB", "{:.1f}"),
    "memory_mb": ("MiB", "{:.0f}"),
    "one_client": ("tok/s, one", "{:.1f}"),
    "all_clients": ("tok/s, all", "{:.1f}"),
    "gain": ("gain", "{:.2f}x"),
    "cached_tokens": ("cached", "{}"),
    "shared_trigrams": ("word triples", "{:.1%}"),
    "shared_openings": ("openings", "{:.1%}"),
    "shared_names": ("names", "{:.1%}"),
    "coherence": ("coherence", "{:.2f}"),
    "reused": ("prompt reused", "{:.1%}"),
    "join": ("log p, first 12", "{:.2f}"),
    "later": ("next 24", "{:.2f}"),
    "versus": ("best join wins-loses", "{0[0]}-{0[1]}"),
    "leaked_cells": ("leaked cells", "{:.0f}"),
    "leaked_ids": ("leaked ids", "{:.0f}"),
}


def print_report(report: dict[str, Any]) -> None:
    for key, value in report["setup"].items():
        if value != []:
            print(printable(f"{key}: {value}"))
    for name, rows in report.items():
        if name != "setup" and rows:
            print()
            Console(width=140, markup=False).print(_table(rows))


def _table(rows: list[dict[str, Any]]) -> Table:
    columns = {key: _COLUMNS.get(key, (key, "{}")) for key in rows[0]}
    table = Table(box=None, pad_edge=False)
    for key, (heading, _) in columns.items():
        table.add_column(heading, justify="left" if isinstance(rows[0][key], str) else "right")
    for row in rows:
        table.add_row(
            *("-" if row[k] is None else form.format(row[k]) for k, (_, form) in columns.items())
        )
    return table
