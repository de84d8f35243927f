"""Writes blind A/B ballots for outside judges, and reads their verdicts back."""

import hashlib
import json
import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from entropy_sampler.errors import TuningError
from entropy_sampler.files.records import Columns, read_records
from entropy_sampler.terminal import counted, notice
from entropy_sampler.tuning import exports
from entropy_sampler.tuning.findings import Findings, Row
from entropy_sampler.tuning.options import BallotKind
from entropy_sampler.tuning.preferences import (
    BALLOTS_FACT,
    JUDGE_PREFIX,
    Ballot,
    Verdict,
    favourites,
    stored_ballots,
)
from entropy_sampler.tuning.store import Key, Store

_Record = dict[str, str]

_NAMES = ("id", "better", "sense_a", "sense_b")
_COLUMNS = Columns("id", {name.replace("_", gap): name for name in _NAMES for gap in "_- "})
_POINTS = {"a": 1.0, "b": 0.0, "tie": 0.5}
_NO_ANSWER = {"", "n/a", "na", "#n/a", "nan", "none", "null", "-", "\u2013", "\u2014", "?"}
_MAX_BYTES = 1 << 30
_FILES_FACT = "verdict files"
INSTRUCTIONS = (
    "For each ballot, put A, B or tie under `better`: the text that you would rather go on "
    "reading. Weigh sense as much as freshness. A text makes sense if it holds together and keeps "
    "to the task, its facts and its voice. It is fresh if it is specific and free of clichés. "
    "Ignore length, and that either may be cut off. `sense_a` and `sense_b` are optional ratings "
    "of sense, from 1 to 10."
)


def write_ballots(findings: Findings, store: Store, kind: BallotKind) -> Path:
    """Writes a CSV file and a JSON Lines file, and returns the CSV file's path."""
    ballots = list(_ballots(findings, store, kind))
    if not ballots:
        raise TuningError("every pair of texts is the same, so there is nothing to judge.")
    keys = {record["id"]: ballot for ballot, record in ballots}
    store.set_fact(BALLOTS_FACT, stored_ballots(store) | keys)
    by_id = {record["id"]: record for _, record in ballots}
    records = [by_id[name] for name in sorted(by_id)]  # The ids are hashes, so this shuffles.
    path = store.folder / f"ballots-{kind}.csv"
    files = {
        path: exports.as_csv(records, with_bom=True),
        path.with_suffix(".jsonl"): exports.as_json_lines(records),
    }
    for target, pieces in files.items():
        if target.exists() and _holds_verdicts(target):
            raise TuningError(f"{target} has verdicts in it. Rename it, so that they are not lost.")
        exports.write_file(target, pieces)
    return path


def read_verdicts(store: Store, path: Path) -> int:
    """Stores a file's verdicts under one judge, and returns their number."""
    known, verdicts = stored_ballots(store), dict[str, Verdict]()
    for place, record in read_records(path, _COLUMNS, _MAX_BYTES):
        name = str(record.get("id") or "").strip().lower()
        try:
            if name not in known:
                raise ValueError(f"{name[:20]!r} is not the id of a ballot of {store.folder}")
            if (verdict := _verdict(record)) and verdicts.setdefault(name, verdict) != verdict:
                raise ValueError(f"ballot {name} has another verdict further up")
        except ValueError as error:
            raise TuningError(f"{path}, {place.name}: {error}.") from None
    if not verdicts:
        raise TuningError(f"{path} has no verdict. {INSTRUCTIONS}")
    with store.transaction():
        replies = {name: json.dumps(verdict) for name, verdict in verdicts.items()}
        judge = _judge_of(store, path.resolve(), replies)
        earlier = store.verdicts(judge)
        if changed := sum(earlier.get(name, reply) != reply for name, reply in replies.items()):
            notice(f"{path} has changed {counted(changed, 'verdict')} since it was last read.")
        for name, reply in replies.items():
            store.add_verdict(judge, name, reply)
    return len(verdicts)


def _judge_of(store: Store, path: Path, replies: Mapping[str, str]) -> str:
    """The name of the file's judge, which stays the same if the file is edited or moved."""
    files: dict[str, str] = store.fact(_FILES_FACT) or {}
    if str(path) in files:
        return files[str(path)]
    in_use = {judge for file, judge in files.items() if Path(file).exists()}
    numbered = (f"{path.parent.name}/{path.stem} ({number})" for number in count(2))
    names = chain([path.stem, f"{path.parent.name}/{path.stem}"], numbered)
    judge = next(
        judge
        for judge in (JUDGE_PREFIX + name for name in names)
        if judge not in in_use and store.verdicts(judge).items() <= replies.items()
    )
    store.set_fact(_FILES_FACT, files | {str(path): judge})
    return judge


def _ballots(
    findings: Findings, store: Store, kind: BallotKind
) -> Iterator[tuple[Ballot, _Record]]:
    """Each ballot's hidden key, and the record that the judge sees."""
    is_for_both = kind in ("all", "first")
    prompts = findings.both if is_for_both else getattr(findings, kind)
    for ours, theirs in _pairings(findings, store, kind):
        places = [(prompt, repeat) for prompt in prompts for repeat in range(findings.plan.seeds)]
        # Each side comes first equally often, so that a judge's position bias cancels out.
        random.Random(f"{kind}:{ours.settings_id}:{theirs.settings_id}").shuffle(places)
        for turn, (prompt, repeat) in enumerate(places):
            first, second = (ours, theirs) if turn % 2 else (theirs, ours)
            ballot = Ballot(
                ours.settings_id, theirs.settings_id, prompt, repeat, first is ours, is_for_both
            )
            a, b = (
                findings.samples[Key(r.settings_id, prompt, repeat)].text for r in (first, second)
            )
            if a != b:
                task = findings.plan.prompts[prompt].task
                # The letter stops a spreadsheet from reading the id as a number.
                name = "b" + hashlib.sha256(repr((ballot, a, b)).encode()).hexdigest()[:10]
                record = {"id": name, "prompt": task, "text_a": a, "text_b": b}
                yield ballot, record | dict.fromkeys(_NAMES[1:], "")


def _pairings(findings: Findings, store: Store, kind: BallotKind) -> list[tuple[Row, Row]]:
    """Pairs every configuration with the reference, or one of ours with each opponent."""
    reference, *others = findings.rows
    if kind in ("choosing", "all"):
        return [(row, reference) for row in others]
    ours, *rivals = others if kind == "first" else favourites(findings, store)
    return [(ours, rival) for rival in (reference, *rivals)]


def _verdict(record: Mapping[str, Any]) -> Verdict | None:
    better = str(record.get("better") or "").strip().lower().removeprefix("text").strip(" _")
    ratings = [_rating(record.get(name), name) for name in ("sense_a", "sense_b")]
    if better in _NO_ANSWER and ratings == [None, None]:
        return None
    if better not in _POINTS:
        raise ValueError(f"`better` must be A, B or tie, not {better[:20]!r}")
    return Verdict(_POINTS[better], *ratings)


def _rating(given: object, name: str) -> float | None:
    text = str(given).strip().lower().replace(",", ".").removesuffix("/10")
    if text in _NO_ANSWER:
        return None
    with suppress(ValueError):
        if 1 <= float(text) <= 10:
            return float(text)
    raise ValueError(f"`{name}` must be a number from 1 to 10, not {text[:20]!r}")


def _holds_verdicts(path: Path) -> bool:
    return any(
        record.get(name)
        for _, record in read_records(path, _COLUMNS, _MAX_BYTES)
        for name in _NAMES[1:]
    )
