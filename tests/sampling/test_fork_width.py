"""The fork width that tunes itself."""

import itertools
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.driving import Run, alone, drain

from entropy_sampler import EntropySampler, Settings
from entropy_sampler.runtime import calibration
from entropy_sampler.sampling.candidates import Candidates
from entropy_sampler.sampling.fork_width import DecodeCosts, best_width, costs_by_width
from entropy_sampler.sampling.futures import future_score
from entropy_sampler.sampling.noise import Noise
from entropy_sampler.sampling.search import Search

PROMPT = list(b"It was a dark night")
OPEN = {"preset": "article", "max_tokens": 60, "ignore_eos": True}
NEARLY_FREE = DecodeCosts((1, 8, 64), (1.0, 1.05, 8.0))
CURVES = [
    calibration.LINEAR_COSTS,
    NEARLY_FREE,
    DecodeCosts((1, 2, 3, 4, 8), (1.0, 1.65, 2.2, 2.3, 3.5)),
    DecodeCosts((1, 2, 3, 4, 8), (1.0, 1.25, 1.9, 1.8, 3.0)),
]


@given(
    st.lists(st.floats(0, 1), min_size=0, max_size=5),
    st.lists(st.floats(0.1, 5), min_size=1, max_size=4),
)
def test_the_width_opens_a_cheapest_plan(chances, costs):
    chances = [1, *sorted(chances, reverse=True)]
    cheapest = {}
    for count in range(1, len(chances) + 1):
        for plan in itertools.product(range(1, len(costs) + 1), repeat=count):
            if sum(plan) == len(chances):
                firsts = itertools.accumulate(plan, initial=0)
                cost = sum(chances[f] * costs[w - 1] for w, f in zip(plan, firsts, strict=False))
                cheapest[plan[0]] = min(cost, cheapest.get(plan[0], math.inf))
    assert cheapest[best_width(chances, costs)] == pytest.approx(min(cheapest.values()))


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("alpha", [-0.5, 1])
def test_it_costs_no_more_than_the_best_fixed_width_and_draws_the_same(curve, alpha):
    def play(width, costs=()):
        random, total, winners = np.random.default_rng(0), 0, []
        for draw in range(300):
            logits = -np.sort(random.exponential(2, 12))
            entropies = random.beta(1.2, 1.6, 12)
            candidates = Candidates(np.arange(12), logits, 1, None)
            search = Search(
                candidates, Noise(0, 0, draw), Settings(), alpha, future_score(Settings(), None)
            )
            while indices := search.take_next(width, costs):
                total += curve.of(len(indices))
                for index in indices:
                    search.report(index, entropies[index])
            winners.append(search.winner)
        return total, winners

    tuned, winners = play(8, costs_by_width(curve, 8, 1))
    fixed = [play(width) for width in (1, 2, 3, 4, 8)]
    assert tuned <= 1.01 * min(total for total, _ in fixed)
    assert all(each == winners for _, each in fixed)


def test_it_goes_wide_where_rows_are_nearly_free_unless_pinned(tiny, make_engine):
    narrow = alone(make_engine(tiny), PROMPT, **OPEN).result
    engine = make_engine(tiny, costs=NEARLY_FREE)
    wide, pinned = (alone(engine, PROMPT, fork_width=width, **OPEN).result for width in (0, 1))
    assert narrow.token_ids == wide.token_ids == pinned.token_ids
    assert narrow.stats.rows == narrow.stats.decodes == pinned.stats.rows > 75
    assert wide.stats.decodes <= 62
    assert wide.stats.rows > 150


def test_it_narrows_when_many_texts_fill_the_free_rows(tiny, make_engine):
    engine = make_engine(tiny, n_ctx=1024, costs=NEARLY_FREE, parallel=8)
    lone = alone(engine, PROMPT, **OPEN).result
    runs = [Run(engine, PROMPT, seed=seed, **OPEN) for seed in range(1, 9)]
    drain(engine)
    assert runs[0].result.token_ids == lone.token_ids
    assert runs[0].result.stats.rows < 0.7 * lone.stats.rows


def test_wide_rounds_leave_ids_for_every_parallel_text(tiny, make_engine):
    engine = make_engine(tiny, n_ctx=2048, costs=NEARLY_FREE, parallel=32, cached_prefixes=32)
    for seed in range(32):
        Run(engine, [seed], max_tokens=2, ignore_eos=True)
    engine.step()
    assert len(engine.running) == 32
    drain(engine)


def test_one_wide_request_keeps_to_its_share_of_the_ids(tiny, make_engine):
    engine = make_engine(tiny, parallel=4)
    for width in (127, 0, 0, 0):
        Run(engine, PROMPT, fork_width=width, max_tokens=2, ignore_eos=True)
    engine.step()
    assert len(engine.running) == 4
    drain(engine)


@pytest.fixture
def rows_decoded(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("ENTROPY_SAMPLER_HOME", str(tmp_path / "home"))

    def count(model=tiny.path, **options):
        with EntropySampler(model, lib=tiny.library.path, n_ctx=256, **options) as sampler:
            return list(sampler.stream(PROMPT, seed=1, **OPEN))[-1].result.stats.rows

    return count


def test_costs_are_measured_once_for_each_setup_and_then_obeyed(rows_decoded, make_tiny, tmp_path):
    rows_decoded()
    (path,) = tmp_path.glob("home/costs/*.json")
    measured = json.loads(path.read_text())
    assert [rows for rows, _ in measured["seconds"]][:4] == [1, 2, 3, 4]

    counts = []
    for second_row in (2.0, 1.001):
        path.write_text(json.dumps(measured | {"seconds": [[1, 1.0], [2, second_row]]}))
        counts.append(rows_decoded())
    assert counts[0] == rows_decoded(fork_width=1) < counts[1] == rows_decoded()

    rows_decoded(threads=3)
    rows_decoded(make_tiny("Q8_0"))
    assert len(list(tmp_path.glob("home/costs/*.json"))) == 3


@pytest.mark.parametrize("seconds", [None, [], [[1, 1], [2, -1]], [[2, 1], [1, 1]], [["a", {}]]])
def test_damaged_costs_are_measured_again(rows_decoded, tmp_path, seconds):
    rows_decoded()
    (path,) = tmp_path.glob("home/costs/*.json")
    path.write_text(json.dumps({"version": 1, "seconds": seconds}))
    rows_decoded()
    assert len(json.loads(path.read_text())["seconds"]) >= 4


def test_costs_are_not_timed_when_nothing_needs_them(rows_decoded, tiny, tmp_path):
    with EntropySampler(tiny.path, lib=tiny.library.path, n_ctx=256, fork_width=2) as sampler:
        sampler.generate(PROMPT, 5, preset="plain", fork_width=0)
        sampler.generate(PROMPT, 5)
        assert not list(tmp_path.glob("home/costs/*.json"))
        sampler.generate(PROMPT, 5, fork_width=0)
        assert list(tmp_path.glob("home/costs/*.json"))


@pytest.mark.parametrize("first", [(0.2, 0.5, 0.9), (0.9,), (0.02,)])
def test_stored_costs_stay_however_they_were_timed(rows_decoded, tmp_path, monkeypatch, first):
    """New costs would change the fork width, and so the text that a seed gives."""
    turns = itertools.cycle(first)
    monkeypatch.setattr(calibration, "_time_decode", lambda _, rows: next(turns) * rows)
    rows = rows_decoded()
    (path,) = tmp_path.glob("home/costs/*.json")
    path.write_text(stored := json.dumps(json.loads(path.read_text()) | {"retries": 3}))
    monkeypatch.setattr(calibration, "_time_decode", lambda *_: 0.1)
    assert [rows_decoded() for _ in range(3)] == [rows] * 3
    assert path.read_text() == stored


def test_with_nowhere_to_store_costs_the_width_is_one(rows_decoded, tmp_path, capsys):
    (tmp_path / "home").write_text("A file.")
    assert rows_decoded() == rows_decoded(fork_width=1)
    assert "could not be tuned" in capsys.readouterr().err
