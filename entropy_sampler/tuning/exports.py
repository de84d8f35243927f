"""The findings as files: JSON and CSV. All can be made again from the store."""

import csv
import dataclasses
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from entropy_sampler.files.writing import write_atomically
from entropy_sampler.tuning.findings import Findings, Row
from entropy_sampler.tuning.judging import Judgement
from entropy_sampler.tuning.store import Key

RESULTS_VERSION = 1
# A spreadsheet that expects another separator ignores our quotes, and starts a cell after it or
# after a line break. A line that starts like an item of a list is harmless.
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
    """Flat, with a column for each setting that was swept."""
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
    halves = dict.fromkeys(findings.choosing, "choosing")
    halves |= dict.fromkeys(findings.reporting, "reporting")
    for row in findings.rows:
        for index, prompt in enumerate(findings.plan.prompts):
            for repeat in range(findings.plan.seeds):
                if sample := findings.samples.get(Key(row.number, index, repeat)):
                    score = findings.scores.get(sample.key)
                    yield _identity(row) | {
                        "prompt": prompt.text,
                        "half": halves.get(index),
                        "seed": sample.seed,
                        "text": sample.text,
                        "tokens": sample.tokens,
                        "finish_reason": sample.finish_reason,
                        "rows": sample.rows,
                        "gated_steps": sample.gated_steps,
                        "logprob": score and score.logprob,
                        "scored_tokens": score and score.tokens,
                    }


def as_csv(records: Iterable[dict[str, Any]], *, has_mark: bool = False) -> Iterator[str]:
    """Excel needs the byte-order mark to see that a text is UTF-8."""
    yield "\ufeff" * has_mark
    line = io.StringIO()
    writer = csv.writer(line, quoting=csv.QUOTE_NONNUMERIC)
    for index, record in enumerate(records):
        writer.writerows([record] * (index == 0) + [map(_cell, record.values())])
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
    """A spreadsheet would run a text that starts like a formula."""
    if isinstance(value, list | tuple | dict):
        value = json.dumps(value, ensure_ascii=False)
    return _FORMULA_START.sub(_as_text, value) if isinstance(value, str) else value


def _as_text(start: re.Match[str]) -> str:
    return f"'{start[0]}" if start["cell"] is not None else f"{start[0][0]}'{start[0][1:]}"
