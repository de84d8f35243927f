"""Exports the findings as JSON and CSV."""

import csv
import dataclasses
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

from entropy_sampler.files.writing import write_atomically
from entropy_sampler.tuning.findings import Findings, Row
from entropy_sampler.tuning.judging import Judgement
from entropy_sampler.tuning.store import Key

RESULTS_VERSION = 1
_SAMPLE_FIELDS = ("seed", "text", "tokens", "finish_reason", "rows", "gated_steps")
# Where a spreadsheet might see a formula. One that expects another separator ignores our quotes,
# and also starts cells after that separator and after line breaks. List bullets are harmless.
_FORMULA_START = re.compile(
    r'(?:(?P<cell>\A\s*+)|[;\t|][ "]*+|[\r\n][ "]*+(?![-+] [^\W\d]))'
    r"(?=[-=+@\uff1d\uff0b\uff0d\uff20])"
)


def results(findings: Findings, judgement: Judgement | None) -> dict[str, Any]:
    plan = findings.plan
    return {
        "version": RESULTS_VERSION,
        "model": findings.model,
        "scout": findings.scout,
        "scorer": plan.scorer,
        "seeds": plan.seeds,
        "scored_seeds": plan.scored_seeds,
        "max_loss": findings.max_loss,
        "choosing_prompts": [plan.prompts[index].text for index in findings.choosing],
        "reporting_prompts": [plan.prompts[index].text for index in findings.reporting],
        "unfinished_prompts": findings.unfinished_prompts,
        "short_pools": findings.short_pools,
        "recommended": findings.recommended and _identity(findings.recommended),
        "comparisons": [
            {"verdict": each.verdict, **dataclasses.asdict(each)} for each in findings.comparisons
        ],
        "judgement": judgement and dataclasses.asdict(judgement),
        "preferences": [dataclasses.asdict(each) for each in findings.preferences],
        "configurations": [
            _identity(row)
            | {
                "point": row.configuration.point,
                **_standing(row),
                "looks_ahead": row.configuration.settings.looks_ahead,
                "choosing": row.choosing,
                "reporting": {name: dataclasses.asdict(e) for name, e in row.reporting.items()},
                "settings": dataclasses.asdict(row.configuration.settings),
            }
            for row in findings.rows
        ],
    }


def result_records(findings: Findings) -> Iterator[dict[str, Any]]:
    """One record per configuration, with a column for each setting that was swept."""
    swept = dict.fromkeys(name for row in findings.rows for name in row.configuration.point)
    for row in findings.rows:
        settings, point = row.configuration.settings, row.configuration.point
        record = _identity(row) | {n: point.get(n, getattr(settings, n, None)) for n in swept}
        record |= _standing(row)
        for name, found in row.reporting.items():
            record |= {name: found.value, f"{name}_low": found.low, f"{name}_high": found.high}
        record |= {f"choosing_{name}": value for name, value in row.choosing.items()}
        yield record | {"looks_ahead": settings.looks_ahead}


def sample_records(findings: Findings) -> Iterator[dict[str, Any]]:
    plan, halves = findings.plan, dict.fromkeys(findings.choosing, "choosing")
    halves |= dict.fromkeys(findings.reporting, "reporting")
    for row in findings.rows:
        for index, repeat in product(range(len(plan.prompts)), range(plan.seeds)):
            if sample := findings.samples.get(Key(row.settings_id, index, repeat)):
                score = findings.scores.get(sample.key)
                yield _identity(row) | {
                    "prompt": plan.prompts[index].text,
                    "half": halves.get(index),
                    **{name: getattr(sample, name) for name in _SAMPLE_FIELDS},
                    "logprob": score and score.logprob,
                    "scored_tokens": score and score.tokens,
                }


def as_csv(records: Iterable[dict[str, Any]], *, with_bom: bool = False) -> Iterator[str]:
    """Excel needs the byte-order mark to recognise UTF-8."""
    yield "\ufeff" if with_bom else ""
    line = io.StringIO()
    writer = csv.writer(line, quoting=csv.QUOTE_NONNUMERIC)
    for index, record in enumerate(records):
        if index == 0:
            writer.writerow(record.keys())
        writer.writerow(map(_cell, record.values()))
        yield line.getvalue()
        line.seek(0)
        line.truncate()


def as_json_lines(records: Iterable[dict[str, Any]]) -> Iterator[str]:
    return (json.dumps(record) + "\n" for record in records)


def write_file(path: Path, pieces: Iterable[str]) -> None:
    with write_atomically(path) as file:
        file.writelines(piece.encode(errors="replace") for piece in pieces)


def _identity(row: Row) -> dict[str, Any]:
    return {"family": row.configuration.family, "configuration": row.configuration.label}


def _standing(row: Row) -> dict[str, Any]:
    return {"on_frontier": row.on_frontier, "is_best": row.is_best}


def _cell(value: object) -> object:
    """Escapes anything that a spreadsheet would run as a formula."""
    if isinstance(value, list | tuple | dict):
        value = json.dumps(value, ensure_ascii=False)
    return _FORMULA_START.sub(_as_text, value) if isinstance(value, str) else value


def _as_text(start: re.Match[str]) -> str:
    return f"'{start[0]}" if start["cell"] is not None else f"{start[0][0]}'{start[0][1:]}"
