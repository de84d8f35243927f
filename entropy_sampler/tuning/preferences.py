"""Summarises the verdicts on blind ballots."""

import json
import math
from collections import defaultdict
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

from entropy_sampler.tuning.findings import Findings, Preference, Row
from entropy_sampler.tuning.frontier import Estimate, estimate, resampling_weights
from entropy_sampler.tuning.grid import GRID, LOOK_AHEAD
from entropy_sampler.tuning.store import Store

BALLOTS_FACT = "ballots"
JUDGE_PREFIX = "ballots:"
_Z_95 = 1.96


class Ballot(NamedTuple):
    """What a ballot hides from the judge. `ours` and `theirs` are settings ids."""

    ours: int
    theirs: int
    prompt: int
    repeat: int
    is_ours_first: bool
    is_for_both: bool = False
    """Whether it is counted over both halves of the prompts together."""


class Verdict(NamedTuple):
    first_points: float
    """1 if the first text is better, 0 if the second is, and a half for a tie."""
    first_sense: float | None
    second_sense: float | None


def stored_ballots(store: Store) -> dict[str, Ballot]:
    return {name: Ballot(*key) for name, key in (store.fact(BALLOTS_FACT) or {}).items()}


def preferences(findings: Findings, store: Store) -> list[Preference]:
    """One for each pair of this sweep's configurations that has verdicts."""
    names = {row.settings_id: row.name for row in reversed(findings.rows)}
    found = []
    for half in ("choosing", "reporting", "both"):
        for (ours, theirs), judged in _judged(findings, store, half).items():
            if ours in names and theirs in names:
                summarise = partial(_preference, half, names[ours], names[theirs])
                kinds: defaultdict[str, _Judged] = defaultdict(dict)
                for ballot, verdicts in judged.items():
                    kinds[findings.plan.prompts[ballot.prompt].kind][ballot] = verdicts
                by_kind = {kind: summarise(kinds[kind]) for kind in sorted(kinds) if len(kinds) > 1}
                found.append(replace(summarise(judged), by_kind=by_kind))
    return found


def favourites(findings: Findings, store: Store) -> list[Row]:
    """Each family's most preferred row on the choosing half, or else its best. Ours is first."""
    shares = {
        ours: _share_won(judged).value or 0
        for (ours, _), judged in _judged(findings, store, "choosing").items()
    }

    def favourite(best: Row) -> Row:
        family = best.configuration.family
        families = (LOOK_AHEAD, GRID) if family == findings.family else (family,)
        rows = [
            r
            for r in findings.rows
            if r.configuration.family in families and r.settings_id in shares
        ]
        return max(rows, key=lambda row: shares[row.settings_id], default=best)

    return [favourite(best) for best in findings.best[1:]]


_Judged = dict[Ballot, dict[str, Verdict]]


def _judged(findings: Findings, store: Store, half: str) -> dict[tuple[int, int], _Judged]:
    """The verdicts, by pair of settings ids, then by ballot, then by judge."""
    ballots, wanted = stored_ballots(store), set(getattr(findings, half))
    found: defaultdict[tuple[int, int], _Judged] = defaultdict(dict)
    for judge in store.judges():
        for name, reply in store.verdicts(judge).items() if judge.startswith(JUDGE_PREFIX) else ():
            ballot = ballots[name]
            if ballot.prompt in wanted and ballot.is_for_both == (half == "both"):
                by_judge = found[ballot.ours, ballot.theirs].setdefault(ballot, {})
                by_judge[judge.removeprefix(JUDGE_PREFIX)] = Verdict(*json.loads(reply))
    return dict(sorted(found.items()))


def _preference(half: str, ours: str, theirs: str, judged: _Judged) -> Preference:
    judges = sorted({judge for by_judge in judged.values() for judge in by_judge})
    prompts = len({ballot.prompt for ballot in judged})
    share, gap = _share_won(judged), _sense_gap(judged)
    return Preference(half, ours, theirs, len(judged), prompts, share, gap, judges)


def _share_won(judged: _Judged) -> Estimate:
    points: defaultdict[int, list[float]] = defaultdict(list)
    for ballot, by_judge in judged.items():
        first = fmean(verdict.first_points for verdict in by_judge.values())
        points[ballot.prompt].append(first if ballot.is_ours_first else 1 - first)
    return _widen_to_wilson(_mean_over_prompts(points), len(judged))


def _sense_gap(judged: _Judged) -> Estimate:
    gaps: defaultdict[int, list[float]] = defaultdict(list)
    for ballot, by_judge in judged.items():
        ratings = ((verdict.first_sense, verdict.second_sense) for verdict in by_judge.values())
        if leads := [a - b for a, b in ratings if a is not None and b is not None]:
            gaps[ballot.prompt].append(fmean(leads) if ballot.is_ours_first else -fmean(leads))
    return _mean_over_prompts(gaps)


def _widen_to_wilson(share: Estimate, pairs: int) -> Estimate:
    """Covers Wilson's interval too, since the bootstrap has no width if all verdicts agree."""
    if share.value is None or share.low is None or share.high is None:
        return share
    spread = _Z_95**2 / pairs
    centre = (share.value + spread / 2) / (1 + spread)
    reach = math.sqrt(spread * share.value * (1 - share.value) + spread**2 / 4) / (1 + spread)
    low, high = min(share.low, centre - reach), max(share.high, centre + reach)
    return Estimate(share.value, max(0.0, low), min(1.0, high))


def _mean_over_prompts(values: dict[int, list[float]]) -> Estimate:
    if not values:
        return Estimate()
    by_prompt = [values[prompt] for prompt in sorted(values)]
    weights = resampling_weights(len(by_prompt))
    return estimate((weights @ [*map(sum, by_prompt)]) / (weights @ [*map(len, by_prompt)]))
