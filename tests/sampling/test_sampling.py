"""The method's properties, on made-up rows."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.choosing import candidates_of, made_up_selector

from entropy_sampler import Settings
from entropy_sampler.sampling.candidates import Candidates
from entropy_sampler.sampling.futures import future_score
from entropy_sampler.sampling.noise import Noise
from entropy_sampler.sampling.rows import future_entropy, top_tokens
from entropy_sampler.sampling.search import Search, alpha_at

P = np.array([0.4, 0.25, 0.15, 0.12, 0.08])
H = [0.1, 0.9, 0.5, 0.75, 0.3]
ROW = np.log(P).astype("f4")
DRAWS = 6000


def draw(p, entropies, noise, width=1, **changes):
    chosen = Settings(**{"confidence_threshold": 1, **changes})
    search = Search(
        Candidates(np.arange(len(p)), np.log(p), chosen.temperature, np.log(p)),
        noise,
        chosen,
        chosen.alpha,
        future_score(chosen, None),
    )
    while indices := search.take_next(width):
        for index in indices:
            search.report(index, entropies[index])
    return search


def assert_follows(counts, expected):
    """Each count is within 4 standard deviations."""
    spread = np.sqrt(DRAWS * expected * (1 - expected))
    assert np.all(np.abs(counts - DRAWS * expected) <= 4 * spread + 1e-9), (counts, expected)


def with_edges(low, high, *edges):
    return st.sampled_from([low, high, *edges]) | st.floats(low, high)


@settings(max_examples=600)
@given(
    pairs=st.lists(
        st.tuples(with_edges(1e-30, 1, 0.5), with_edges(0, 1, 0.7)), min_size=1, max_size=30
    ),
    alpha=with_edges(-1, 1, 0),
    temperature=with_edges(0, 5, 1),
    ceiling=with_edges(0.01, 1, 0.7),
    width=st.integers(1, 9),
    seed=st.integers(0, 2**63 - 1),
    score=st.sampled_from(["entropy", "certainty"]),
)
def test_the_lazy_draw_is_the_exhaustive_one(
    pairs, alpha, temperature, ceiling, width, seed, score
):
    p, entropies = zip(*sorted(pairs, key=lambda pair: -pair[0]), strict=True)
    changes = {"alpha": alpha, "temperature": temperature, "entropy_ceiling": ceiling}
    changes["future_score"] = score
    full = draw(p, entropies, Noise(seed, 0, 0), exhaustive=True, **changes)
    assert len(full.measured) == len(p)
    assert draw(p, entropies, Noise(seed, 0, 0), width, **changes).winner == full.winner


@pytest.mark.parametrize(
    ("alpha", "temperature", "ceiling"),
    [(-1, 1, 1), (-0.5, 0.7, 1), (0, 1, 1), (0, 1, 0.7), (0.5, 1.5, 0.4), (1, 1, 1)],
)
def test_draws_follow_the_score(alpha, temperature, ceiling):
    score = P ** (1 - max(0, alpha)) * np.minimum(H, ceiling) ** (1 - max(0, -alpha))
    weights = score ** (1 / temperature)
    changes = {"alpha": alpha, "temperature": temperature, "entropy_ceiling": ceiling}
    winners = [draw(P, H, Noise(7, 0, number), **changes).winner for number in range(DRAWS)]
    assert_follows(np.bincount(winners, minlength=5), weights / weights.sum())


def test_by_default_draws_follow_the_chance_that_two_next_tokens_agree():
    futures = np.random.default_rng(0).dirichlet(np.full(20, 0.1), 5)
    futures[2] = 1 / 20
    weights = P * np.minimum(np.square(futures).sum(axis=1), 0.7) ** 0.7
    measure = future_score(Settings(), None).measure
    entropies = [measure(np.log(each + 1e-30).astype("f4"), (), ()) for each in futures]
    assert entropies[2] == pytest.approx(1)
    winners = [draw(P, entropies, Noise(7, 0, number)).winner for number in range(DRAWS)]
    assert_follows(np.bincount(winners, minlength=5), weights / weights.sum())


def test_at_temperature_0_the_best_score_wins_and_the_rest_are_not_measured():
    search = draw(P, H, Noise(0, 0, 0), alpha=-0.5, temperature=0, entropy_ceiling=1)
    assert (search.winner, search.measured) == (1, {0: 0.1, 1: 0.9})


def test_a_tie_at_the_ceiling_goes_to_the_likelier_token_and_reports_h_itself():
    search = draw(P, [0.1, 0.8, 0.2, 1.0, 0.3], Noise(0, 0, 0), alpha=1, temperature=0)
    assert (search.winner, search.measured[1]) == (1, 0.8)


def test_a_confident_step_takes_the_likeliest_token_unmeasured():
    for number in range(50):
        search = draw(P, H, Noise(0, 0, number), confidence_threshold=0.39, exhaustive=True)
        assert (search.winner, search.measured) == (0, {})
    assert draw(P, H, Noise(0, 0, 0), confidence_threshold=0.41).measured
    assert draw([1.0, 1e-30], H, Noise(0, 0, 0), alpha=1).measured  # 1 is off, even at p = 1.


@pytest.mark.parametrize(("temperature", "top_k"), [(1, 5), (0.5, 5), (2, 4), (1, 3), (1, 1)])
@pytest.mark.parametrize("alpha", [-1, 1])
def test_the_stopping_chance_is_plain_samplings(alpha, temperature, top_k):
    chosen = Settings(alpha=alpha, temperature=temperature, top_k=top_k)
    selector = made_up_selector(chosen, 5, {1, 3})
    candidates = candidates_of(selector, ROW)
    left = [
        candidates.unless_stopping(selector.is_end, Noise(3, 0, n).stop_uniform)
        for n in range(DRAWS)
    ]
    weights = P[:top_k] ** (1 / temperature)
    assert_follows(left.count(None), weights[1::2].sum() / weights.sum())
    assert not any({1, 3} & set(rest.tokens) for rest in left if rest is not None)


@pytest.mark.parametrize(("end", "stops"), [(0, True), (1, False)])
def test_at_temperature_0_it_stops_only_with_an_end_token_on_top(end, stops):
    selector = made_up_selector(Settings(temperature=0), 5, {end})
    for uniform in (0, 0.999):
        assert (
            candidates_of(selector, ROW).unless_stopping(selector.is_end, uniform) is None
        ) == stops


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        ({"top_k": 2}, [0, 1]),
        ({"top_p": 0.7}, [0, 1, 2]),
        ({"top_p": 0.7, "top_k": 3}, [0, 1]),  # A share of what top-k kept.
        ({"top_p": 0.9, "min_p": 0.35}, [0, 1, 2]),
        ({"top_p": 0.83, "min_p": 0.35, "top_k": 4}, [0, 1, 2]),
        ({"top_p": 0}, [0]),
        ({"min_p": 1}, [0]),
        ({"min_p": 0.25}, [0, 1, 2, 3]),
    ],
)
def test_filters_leave_p_as_it_was(changes, kept):
    candidates = candidates_of(made_up_selector(Settings(**changes), 5, ()), ROW)
    assert candidates.tokens.tolist() == kept
    assert np.exp(candidates.log_p) == pytest.approx(P[kept], rel=1e-5)


def test_biases_and_masks_come_before_p():
    chosen = Settings(ignore_eos=True, logit_bias={1: -100, 4: math.log(5)}, min_p=0)
    candidates = candidates_of(made_up_selector(chosen, 5, {0}), ROW)
    assert candidates.tokens.tolist() == [4, 2, 3]
    assert np.exp(candidates.log_p) == pytest.approx(np.array([0.4, 0.15, 0.12]) / 0.67, rel=1e-5)


@pytest.mark.parametrize(("alpha", "top_k", "count"), [(0, 0, 256), (0, 999, 256), (-1, -1, 5000)])
def test_look_ahead_has_at_most_256_candidates(alpha, top_k, count):
    selector = made_up_selector(Settings(alpha=alpha, top_k=top_k), 5000, ())
    assert len(candidates_of(selector, np.zeros(5000, "f4"))) == count


@given(st.integers(0, 99), st.sampled_from([3, 4096, 9001]), st.integers(1, 600), st.integers(0, 3))
def test_top_tokens_is_a_stable_sort_without_masked_tokens(seed, size, count, digits):
    random = np.random.default_rng(seed)
    row = random.normal(size=size).round(digits).astype("f4")
    row[random.random(size) < seed / 99] = -np.inf
    expected = [token for token in np.argsort(-row, kind="stable") if row[token] > -np.inf]
    assert top_tokens(row, count).tolist() == expected[:count]


def test_future_entropy():
    top = P[:3] / P[:3].sum()
    assert future_entropy(ROW, 3) == pytest.approx(-(top @ np.log(top)) / math.log(3))
    assert future_entropy(np.zeros(50, "f4"), 20) == pytest.approx(1)
    assert 0 < future_entropy(np.array([0, 90], "f4"), 20) < 1e-30


def test_noise_depends_on_the_token_and_not_on_its_rank():
    tokens = np.array([5, 90, 7])
    noise = Noise(1, 2, 3).gumbel(tokens)
    assert np.array_equal(Noise(1, 2, 3).gumbel(tokens[::-1]), noise[::-1])
    for key in [(0, 2, 3), (1, 0, 3), (1, 2, 0), (2, 1, 3)]:
        assert not np.isin(Noise(*key).gumbel(tokens), noise).any()


def test_the_wave_is_clipped():
    wave = Settings(alpha=0.5, wave_period=4, wave_amplitude=0.8)
    assert [alpha_at(wave, t) for t in range(5)] == pytest.approx([0.5, 1, 0.5, -0.3, 0.5])
    assert alpha_at(Settings(alpha=0.5, wave_amplitude=0.8), 1) == 0.5
