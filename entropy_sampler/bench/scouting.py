"""How far a scout's draws are from the exact ones, and what they cost.

Texts are written exactly while both models measure every candidate. Each step is then drawn again
from those values, many times and in each mode, by the search that the engine uses.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from entropy_sampler.bench import methods, overhead
from entropy_sampler.bench.common import prompt_tokens
from entropy_sampler.engine.lookahead import Fork
from entropy_sampler.engine.request import Request
from entropy_sampler.engine.scheduler import Engine
from entropy_sampler.engine.scout import ScoutedLookAhead
from entropy_sampler.engine.work import Decoding
from entropy_sampler.errors import SettingsError
from entropy_sampler.sampling.candidates import Candidates
from entropy_sampler.sampling.futures import entropy_score
from entropy_sampler.sampling.noise import Noise
from entropy_sampler.sampling.query import Query
from entropy_sampler.sampling.rows import Floats
from entropy_sampler.sampling.search import Search
from entropy_sampler.sampling.veto import scouted_queries
from entropy_sampler.settings import Settings
from entropy_sampler.startup.assembly import open_engine
from entropy_sampler.startup.loading import open_model
from entropy_sampler.terminal import progress

_VETOES = (0.25, 0.5, 1, 2)
METHODS = (
    "default:alpha=-1",
    "default",
    "scout",
    *(f"scout:scout_veto={veto}" for veto in _VETOES),
)
_DRAWS = 200
_REPLAYED = ("alpha", "entropy_ceiling", "use_scout", "scout_veto", "fork_width")


@dataclass(frozen=True, slots=True)
class Recorded:
    """One step, with each candidate's H by either model."""

    candidates: Candidates
    writers: Mapping[int, float]
    scouts: Mapping[int, float]
    mid_word: set[int]
    """Those whose word the writer followed."""


@dataclass(frozen=True)
class _Recorder(ScoutedLookAhead):
    steps: list[Recorded] = field(default_factory=list)

    def find_winner(self, search: Search) -> Decoding[list[Fork]]:
        query = Query(search)
        if len(search.by_bound) > 1:
            scouted = search.restarted()
            yield from self.scout.cursor.sync()
            for fork in (yield from self.scout.find_winner(scouted)):
                fork.release()
            # The writer's are filled in below.
            step = Recorded(search.candidates, search.measured, scouted.measured, query.mid_word)
            self.steps.append(step)
        winner = yield from self.writer.answer(query)
        return [winner] if winner else []


def run(plan: overhead.Plan) -> dict[str, Any]:
    if not plan.options.scout_model:
        raise SettingsError("there is no scout to measure. Give --scout-model.")
    top_k, *others = plan.top_ks
    if others:
        raise SettingsError("bench scout takes one --top-k.")
    chosen = {name: methods.settings_for(name, top_k, 0, plan.changes) for name in plan.methods}
    exact = methods.settings_for("default", top_k, 0, plan.changes)
    for name, settings in chosen.items():
        if replace(settings, **{key: getattr(exact, key) for key in _REPLAYED}) != exact:
            raise SettingsError(
                f"{name} cannot be drawn again from the default preset's steps. Here a method "
                f"is default or scout, and may set: {', '.join(_REPLAYED)}."
            )
    steps: list[Recorded] = []
    with open_model(plan.options) as model:
        engine = open_engine(model, plan.options)
        with progress("Measuring H with both models") as show:
            for repeat in range(plan.repeats):
                text = replace(exact, seed=repeat, max_tokens=plan.tokens)
                steps += record(engine, prompt_tokens(model, repeat, options=plan.options), text)
                show((repeat + 1) / plan.repeats)
    figures = compare(steps, plan.repeats * plan.tokens, exact, chosen)
    report = overhead.run(replace(plan, measures_memory=False))
    kept = ("method", "overhead", "overhead_range", "rows_per_token", "scout_rows_per_token")
    report["results"] = [
        {key: row.get(key, 0) for key in kept} | figures[row["method"]]
        for row in report["results"]
        if row["method"] in figures
    ]
    return report


def record(engine: Engine, prompt: list[int], settings: Settings) -> list[Recorded]:
    """The steps that had a choice to make."""
    request = Request(prompt, replace(settings, exhaustive=True, use_scout=True))
    inbox: methods.Inbox = []
    job = engine.prepare(request, inbox.append)
    look_ahead = job.decoder.look_ahead
    if not isinstance(look_ahead, ScoutedLookAhead):
        raise SettingsError("these settings do not look ahead. Give an --alpha above -1.")
    job.decoder.look_ahead = recorder = _Recorder(look_ahead.scout, look_ahead.writer)
    list(methods.written_tokens(engine, job, inbox))
    return recorder.steps


def compare(
    steps: list[Recorded], tokens: int, exact: Settings, chosen: Mapping[str, Settings]
) -> dict[str, dict[str, float | None]]:
    """The mean total variation from `exact` over all `tokens`, and the share of its gain in H."""
    distances, gains = dict.fromkeys(chosen, 0.0), dict.fromkeys(chosen, 0.0)
    exact_gain = 0.0
    with progress("Drawing again") as show:
        for number, step in enumerate(steps):
            noises = [Noise(number, 0, draw) for draw in range(_DRAWS)]
            entropies = np.array([step.writers[index] for index in range(len(step.candidates))])
            plain, target = (_shares(step, noises, s) for s in (replace(exact, alpha=-1), exact))
            exact_gain += float((target - plain) @ entropies)
            for name, settings in chosen.items():
                shares = _shares(step, noises, settings)
                distances[name] += float(np.abs(shares - target).sum()) / 2
                gains[name] += float((shares - plain) @ entropies)
            show((number + 1) / len(steps))
    return {
        name: {
            "distance": distances[name] / tokens,
            "entropy_gain": gains[name] / exact_gain if exact_gain else None,
        }
        for name in chosen
    }


def _shares(step: Recorded, noises: list[Noise], settings: Settings) -> Floats:
    winners = [redraw(step, noise, settings) for noise in noises]
    return np.bincount(winners, minlength=len(step.candidates)) / len(noises)


def redraw(step: Recorded, noise: Noise, settings: Settings) -> int:
    search = Search(step.candidates, noise, settings, settings.alpha, entropy_score(settings))
    scouted = settings.use_scout
    for query in scouted_queries(search, settings.scout_veto) if scouted else [Query(search)]:
        values = step.scouts if scouted and query.search is search else step.writers
        while indices := query.next_round(1):
            (index,) = indices
            known = query.reach_mid_word(index) if index in step.mid_word else None
            query.search.report(index, values[index] if known is None else known)
    return search.winner
