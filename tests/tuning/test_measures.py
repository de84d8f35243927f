"""The measures against their definitions, and the comparison on runs whose truth is known."""

import itertools
import math
import random
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.tuning import fill, findings_of, words_with_variety

from entropy_sampler.errors import TuningError
from entropy_sampler.files.prompts import Prompt
from entropy_sampler.tuning import frontier, texts
from entropy_sampler.tuning.findings import find
from entropy_sampler.tuning.plan import load_plan
from entropy_sampler.tuning.store import open_store


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path) as opened:
        yield opened


@given(st.lists(st.integers(1, 3), min_size=1, max_size=4), st.data())
def test_rarefaction_is_the_mean_over_every_draw(counts, data):
    items = [kind for kind, count in enumerate(counts) for _ in range(count)]
    draws = data.draw(st.integers(1, len(items)))
    mean = statistics.fmean(len(set(drawn)) for drawn in itertools.combinations(items, draws))
    assert texts.expected_distinct(counts, draws) == pytest.approx(mean)


@given(st.lists(st.lists(st.sampled_from("abcde"), min_size=1), min_size=2, max_size=5))
def test_similarity_is_the_mean_cosine_of_the_pairs(samples):
    pairs = itertools.combinations(map(set, samples), 2)
    mean = statistics.fmean(len(a & b) / math.sqrt(len(a) * len(b)) for a, b in pairs)
    assert texts.mean_similarity(samples) == pytest.approx(mean, abs=1e-12)


def test_words_loops_and_non_words():
    assert texts.split_words("It’s well-lit. 雨天 हिन्दी") == [
        "It's",
        "well",
        "lit",
        "雨",
        "天",
        "हिन्दी",
    ]
    assert texts.has_loop(texts.split_words("and so it went. " * 3))
    assert not texts.has_loop(texts.split_words("and so it went. " * 2))
    words = texts.split_words(
        "Zorblax realised the colour of keeper's 3rd flumph was glimmery, qzx"
    )
    assert texts.count_non_words(words, allowed={"flumph", "glimmery"}) == 1
    assert texts.reads_as_english(texts.split_words("Write a poem about a flumph in Oslo."))
    assert not texts.reads_as_english(texts.split_words("Schreibe ein kurzes Gedicht über Regen."))
    assert not texts.reads_as_english(texts.split_words("写一首诗"))


@pytest.mark.parametrize(
    ("text", "holds"),
    [("It is 12.", True), ("TWELVE!", True), ("答案是12", True), ("7+5=12", True)]
    + [("It is O’Brien", True), ("1,000 of them", True)]
    + [(text, False) for text in ("112", "12.5", "1.12", "-12", "twelves", "")],
)
def test_an_answer_counts_only_as_a_whole(text, holds):
    assert texts.holds_answer(text, ["12", "twelve", "O'Brien", "1000"]) is holds


def test_a_whole_number_is_the_same_answer_with_zeros_after_its_point():
    for answer in ("4", "4.0", "4.00"):
        for text in ("It is 4.", "It is 4.0.", "$4.00"):
            assert texts.holds_answer(text, [answer])
        for text in ("40", "4.05", "4.000", "1.4.0", "4.0.1", "-4.0", "14.0"):
            assert not texts.holds_answer(text, [answer])
    assert texts.holds_answer("1,200", ["1200.0"])


def test_the_figures_of_a_small_run(store):
    prompts = [Prompt("Tell one."), Prompt("Tell two."), Prompt("2 + 2?", answers=("4",))]
    written = {
        "reference": "the cat the cat the cat the cat",
        "look-ahead": "a dog qzx ran 4 or so on",
    }
    fill(
        store,
        lambda family, _, prompt: (written[family], -1.0 - prompt),
        grid="alpha=0",
        rivals=(),
        prompts=prompts,
        seeds=2,
    )
    plain, ours = ({k: e.value for k, e in r.reporting.items()} for r in findings_of(store).rows)
    assert plain == pytest.approx(
        {"variety": (2 / 16 + 2 / 14 + 2 / 12) / 3, "similarity": 1, "coherence": -2, "loops": 1}
        | {"distinct_1": 2 / 16, "distinct_2": 2 / 14, "distinct_3": 2 / 12, "non_words": 0}
        | {"accuracy": 0, "length": 50, "rows_per_token": 1, "gated": 0.1, "overhead": 1}
        | {"long_loops": 0, "sameness": 1, "slop": None}
    )
    assert [ours[n] for n in ("variety", "loops", "non_words", "accuracy", "overhead")] == (
        pytest.approx([0.5, 0, 1 / 8, 1, 2])
    )


def test_a_short_text_gains_no_variety_and_an_empty_one_spoils_nothing(store):
    chance = random.Random(0)
    lengths = {0: 120, 1: 240, 2: 0}

    def write(family, place, _):
        size = 240 if family == "reference" else lengths[place]
        return " ".join(chance.choices([f"w{n}" for n in range(60)], k=size)), -1

    fill(store, write, rivals=())
    short, long, empty = (r.reporting["distinct_1"].value for r in findings_of(store).rows[1:])
    assert short == pytest.approx(long, abs=0.02)  # At their own lengths: 0.43 and 0.25.
    assert (empty, findings_of(store).short_pools) == (None, 12)


def test_the_gap_is_the_area_between_the_frontiers_where_both_exist():
    coherence = np.array([-1.0, -2.0, -3.0, -1.5, -4.0, -2.5])
    variety = np.array([0.5, 0.8, 0.9, 0.5, 1.0, 0.6])
    assert frontier.find_frontier([3, 4, 5, 0, 1], coherence, variety) == [0, 1, 4]
    # From -1.5 to -3 the gaps are 0.15, 0.2 at -2, and 0.1.
    area = 0.5 * (0.15 + 0.2) / 2 + (0.2 + 0.1) / 2
    assert frontier.mean_gap([0, 1, 2], [3, 4], coherence, variety) == pytest.approx(area / 1.5)
    assert math.isnan(frontier.mean_gap([0], [3, 4], coherence, variety))


@pytest.mark.parametrize(
    ("edge", "verdict"), [(6, "ahead"), (0, "no clear difference"), (-6, "behind")]
)
def test_variety_bought_with_coherence_is_no_lead(store, edge, verdict):
    chance = random.Random(1)

    def write(family, place, prompt):
        heat = place + 0.5 * (family == "look-ahead")  # More varied at each place, and less safe.
        distinct = 12 + 6 * heat + edge * (family == "look-ahead") + chance.randint(-2, 2)
        return words_with_variety(int(distinct) + prompt % 5), -1 - 0.2 * heat - prompt / 10

    fill(store, write, prompts=24)
    (comparison,) = findings_of(store).comparisons
    assert comparison.verdict == verdict
    assert comparison.gap.low < edge / 39 < comparison.gap.high


def test_choices_never_see_the_reporting_half(store):
    def write(family, place, prompt):
        favourite = 1 if prompt in store.halves()[0] else 0
        distinct = 39 if place == 2 else 30 if (family, place) == ("look-ahead", favourite) else 10
        return words_with_variety(distinct), -1 - 0.2 * place

    fill(store, write)
    found = findings_of(store)
    assert (found.choosing, found.reporting) == ([1, 3, 4, 8, 10, 11], [0, 2, 5, 6, 7, 9])
    assert found.pick.configuration.label == "alpha=0.5"
    assert found.recommended is None
    assert found.pick.reporting["distinct_1"].value == pytest.approx(10 / 40)
    assert findings_of(store, max_loss=0.5).pick.configuration.label == "alpha=1"
    assert not findings_of(store, max_loss=-1).pick.is_within_loss


def test_plain_sampling_in_the_grid_earns_look_ahead_nothing(store):
    fill(
        store,
        lambda family, place, _: (
            words_with_variety(30 if (family, place) == ("grid", 0) else 9),
            -1,
        ),
        grid="alpha=-1,0",
    )
    found = findings_of(store)
    assert found.recommended.configuration.label == "alpha=-1"
    assert (found.best[1].configuration.label, found.comparisons[0].gap.value) == ("alpha=0", 0)


def test_empty_samples_get_no_recommendation(store):
    fill(store, lambda *_: ("", -1))
    with pytest.raises(TuningError, match="too short to measure"):
        findings_of(store)


def test_intervals_cover_the_truth_about_as_often_as_they_claim():
    chance, weights = np.random.default_rng(0), frontier.resampling_weights(20)
    weights /= weights.sum(axis=1, keepdims=True)
    found = [frontier.estimate(weights @ chance.normal(size=20)) for _ in range(2000)]
    assert 0.935 <= statistics.fmean(e.low < 0 < e.high for e in found) <= 0.965


def test_an_unfinished_prompt_is_left_out_for_every_configuration(store):
    fill(store, lambda *_: (words_with_variety(9), -1))
    samples = store.samples()
    del samples[next(key for key in samples if key.prompt == 2)]
    found = find("", load_plan(store), samples, store.scores(""), 0.3)
    assert (found.reporting, found.unfinished_prompts) == ([0, 5, 6, 7, 9], 1)
