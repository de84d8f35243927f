"""Summarises the verdicts on blind ballots."""

import json
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

from entropy_sampler.tuning.findings import Findings, Preference, Row
from entropy_sampler.tuning.frontier import Estimate, mean_over_prompts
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

    def swapped(self) -> "Verdict":
        return Verdict(1 - self.first_points, self.second_sense, self.first_sense)

    @property
    def sense_gap(self) -> float | None:
        if self.first_sense is None or self.second_sense is None:
            return None
        return self.first_sense - self.second_sense


_Judged = dict[tuple[int, int], list[tuple[str, Verdict]]]
"""For each prompt and repeat, each judge with a verdict in which our text is the first."""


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
                for (prompt, repeat), verdicts in judged.items():
                    kinds[findings.plan.prompts[prompt].kind][prompt, repeat] = verdicts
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


def _judged(findings: Findings, store: Store, half: str) -> dict[tuple[int, int], _Judged]:
    """By pair of settings ids. Two texts are one pair, even if ballots had them in both orders."""
    ballots, wanted = stored_ballots(store), set(getattr(findings, half))
    found: defaultdict[tuple[int, int], _Judged] = defaultdict(dict)
    for judge in store.judges():
        for name, reply in store.verdicts(judge).items() if judge.startswith(JUDGE_PREFIX) else ():
            ballot = ballots[name]
            if ballot.prompt in wanted and ballot.is_for_both == (half == "both"):
                verdict = Verdict(*json.loads(reply))
                verdict = verdict if ballot.is_ours_first else verdict.swapped()
                judged = found[ballot.ours, ballot.theirs]
                pair = judged.setdefault((ballot.prompt, ballot.repeat), [])
                pair.append((judge.removeprefix(JUDGE_PREFIX), verdict))
    return dict(sorted(found.items()))


def _preference(half: str, ours: str, theirs: str, judged: _Judged) -> Preference:
    judges = sorted({judge for verdicts in judged.values() for judge, _ in verdicts})
    prompts = len({prompt for prompt, _ in judged})
    share, gap = _share_won(judged), _mean(judged, lambda verdict: verdict.sense_gap)
    return Preference(half, ours, theirs, len(judged), prompts, share, gap, judges)


def _share_won(judged: _Judged) -> Estimate:
    return _widen_to_wilson(_mean(judged, lambda verdict: verdict.first_points), len(judged))


def _mean(judged: _Judged, value_of: Callable[[Verdict], float | None]) -> Estimate:
    """Each pair counts once, with the mean of its verdicts."""
    by_prompt: defaultdict[int, list[float]] = defaultdict(list)
    for (prompt, _), verdicts in sorted(judged.items()):
        if values := [value for _, each in verdicts if (value := value_of(each)) is not None]:
            by_prompt[prompt].append(fmean(values))
    return mean_over_prompts(list(by_prompt.values()))


def _widen_to_wilson(share: Estimate, pairs: int) -> Estimate:
    """Covers Wilson's interval too, since the bootstrap has no width if all verdicts agree."""
    if share.value is None or share.low is None or share.high is None:
        return share
    spread = _Z_95**2 / pairs
    centre = (share.value + spread / 2) / (1 + spread)
    reach = math.sqrt(spread * share.value * (1 - share.value) + spread**2 / 4) / (1 + spread)
    low, high = min(share.low, centre - reach), max(share.high, centre + reach)
    return Estimate(share.value, max(0.0, low), min(1.0, high))
