"""SmolLM2-135M-Instruct at F32, against Transformers' values and against itself."""

import json
from pathlib import Path

import pytest
from support.driving import Run, alone, drain, feed, nmse

from entropy_sampler.sampling.rows import future_entropy
from entropy_sampler.sampling.selector import Selector
from llama_capi import Context

REFERENCE = json.loads(
    (Path(__file__).parents[1] / "fixtures/smollm2-135m.json").read_text("utf-8")
)
CASES = pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["prompt"][:9])
PUBLISHED = {"preset": "article", "top_k": 12, "top_n_future": 20, "temperature": 0}
PROMPT = REFERENCE["cases"][0]["prompt_token_ids"]


@pytest.fixture
def fresh_row(smol):
    with Context(smol, n_ctx=256, n_threads=2, flash_attn=False, cache_type="f32") as context:

        def prefill(tokens):
            context.remove_sequence(0)
            return feed(context, tokens)

        yield prefill


@CASES
def test_first_step_matches_transformers(smol, make_engine, case):
    prompt = smol.vocab.tokenize(case["prompt"])
    assert prompt == case["prompt_token_ids"]
    (step,) = alone(make_engine(smol), prompt, exhaustive=True, max_tokens=1, **PUBLISHED).steps
    for actual, expected in zip(step.candidates, case["first_step"], strict=True):
        assert (actual.id, actual.text) == (expected["id"], expected["text"])
        assert actual.p == pytest.approx(expected["p"], abs=1e-3)
        assert actual.future_entropy == pytest.approx(expected["future_entropy"], abs=1e-3)


@CASES
def test_paths_match_transformers(smol, make_engine, case):
    engine, prompt = make_engine(smol, parallel=4), case["prompt_token_ids"]
    runs = [
        Run(engine, prompt, alpha=path["alpha"], max_tokens=len(path["token_ids"]), **PUBLISHED)
        for path in case["paths"]
    ]
    drain(engine)
    for run, path in zip(runs, case["paths"], strict=True):
        assert (run.result.token_ids, run.result.text) == (path["token_ids"], path["text"])


def test_an_adopted_fork_equals_a_fresh_prefill(smol, make_engine, fresh_row, monkeypatch):
    rows, prepare = [], Selector.prepare
    monkeypatch.setattr(
        Selector,
        "prepare",
        lambda self, row, *masks: rows.append(row.copy()) or prepare(self, row, *masks),
    )
    run = alone(make_engine(smol), PROMPT, alpha=0.5, fork_width=3, max_tokens=12, ignore_eos=True)
    assert len(rows) == 12
    for index, row in enumerate(rows):
        assert nmse(row, fresh_row(PROMPT + run.result.token_ids[:index])) < 1e-5


def test_lazy_equals_exhaustive_at_every_width(smol, make_engine):
    engine = make_engine(smol, fork_width=6)
    shared = {"top_k": 6, "min_p": 0, "alpha": 0.3, "max_tokens": 10, "ignore_eos": True}
    full = alone(engine, PROMPT, exhaustive=True, fork_width=6, **shared).result
    lazy = [alone(engine, PROMPT, fork_width=width, **shared).result for width in range(1, 7)]
    assert [result.token_ids for result in lazy] == [full.token_ids] * 6
    assert lazy[0].stats.rows < full.stats.rows / 2


def test_requests_run_together_equal_requests_run_alone(smol, make_engine):
    engine = make_engine(smol, parallel=4)
    requests = [
        {"prompt": REFERENCE["cases"][seed % 3]["prompt_token_ids"], "preset": preset, "seed": seed}
        for seed, preset in enumerate(["default", "plain", "article", "wave"])
    ]
    expected = [alone(engine, max_tokens=14, **request).result.text for request in requests]
    runs = [Run(engine, max_tokens=14, **request) for request in requests]
    drain(engine)
    assert [run.result.text for run in runs] == expected


def test_word_depth_measures_at_the_words_end_and_commits_one_token(smol, make_engine, fresh_row):
    engine, vocab = make_engine(smol), smol.vocab
    prompt = vocab.tokenize("The best known of all dinosaurs is the")
    (opening,) = vocab.tokenize(" Tyr")
    word = [opening]
    while vocab.piece(token := int(fresh_row(prompt + word).argmax()))[:1].isalpha():
        word.append(token)
    assert 2 <= len(word) <= 4

    for depth in (0, 1, 3):
        run = alone(
            engine,
            prompt,
            "article",
            logit_bias={opening: 30},
            top_k=2,
            exhaustive=True,
            word_depth=depth,
            max_tokens=1,
        )
        expected = future_entropy(fresh_row(prompt + word[: depth + 1]), 20)
        assert run.steps[0].candidates[0].future_entropy == pytest.approx(expected, abs=1e-3)
        assert run.result.token_ids == [opening]
