"""The Python API, and its settings."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.driving import SMOL

import entropy_sampler
from entropy_sampler import (
    EntropySampler,
    Finished,
    GenerationError,
    PromptError,
    Settings,
    SettingsError,
    Token,
)
from entropy_sampler.config.presets import build_settings

NUMBERS = [field for field in dataclasses.fields(Settings) if "ge" in field.metadata]


@pytest.fixture
def sampler(tiny):
    with EntropySampler(tiny.path, seed=3, max_tokens=20, ignore_eos=True) as sampler:
        yield sampler


def test_the_documented_call(smol, monkeypatch):
    monkeypatch.setenv("ENTROPY_SAMPLER_MODEL", SMOL)
    with EntropySampler(model=None, top_k=12, top_n_future=20, n_ctx=4096) as sampler:
        question = "What is the capital of France?"
        assert "Paris" in sampler.generate(question, max_new_tokens=12, alpha=0.0, temperature=0)


def test_every_public_name_exists():
    assert all(hasattr(entropy_sampler, name) for name in entropy_sampler.__all__)


def test_stream_and_generate_agree(sampler):
    *tokens, last = sampler.stream("Hi")
    assert [type(event) for event in (*tokens, last)] == [Token] * 20 + [Finished]
    assert last.result.text == sampler.generate("Hi") != sampler.generate("Hi", seed=4)


def test_a_fresh_seed_is_reported_and_repeats_the_text(sampler):
    first, second = (list(sampler.stream("Hi", seed=-1))[-1].result for _ in range(2))
    assert first.seed != second.seed
    assert sampler.generate("Hi", seed=first.seed) == first.text


def test_the_forms_of_a_prompt(sampler):
    expected = sampler.generate("Hi", system="S")
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}]
    assert sampler.generate(messages) == expected
    assert sampler.generate(np.array([72, 105])) == sampler.generate("Hi", raw=True) != expected


def test_a_model_without_a_template_continues_the_text(library, make_tiny):
    with EntropySampler(make_tiny(template=None)) as sampler:
        assert list(sampler.stream("Hi", 1))[-1].result.prompt_token_ids == [72, 105]
        with pytest.raises(PromptError, match="no chat template"):
            sampler.generate("Hi", system="S")


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("", {"raw": True}),
        ("a", {"raw": True, "system": "S"}),
        ("\udc80", {}),
        (None, {}),
        (b"bytes", {}),
        ([], {}),
        (["a"], {}),
        ([{"role": "user"}], {}),
    ],
)
def test_a_bad_prompt_raises_at_the_call(sampler, prompt, options):
    with pytest.raises(PromptError):
        sampler.stream(prompt, **options)


def test_an_abandoned_stream_stops_and_an_open_one_can_go_on(sampler):
    expected = sampler.generate("Hi")
    for _ in range(5):
        next(sampler.stream("Hi", 4000))
    paused = sampler.stream("Hi")
    opening = next(paused).text
    assert sampler.generate("Hi") == expected
    assert opening + "".join(event.text for event in paused) == expected
    assert not sampler._engine.has_work


def test_threads_can_share_a_sampler(sampler):
    expected = [sampler.generate(prompt) for prompt in "abcd"]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(sampler.generate, "abcd")) == expected


def test_use_after_close_raises(sampler):
    started, unstarted = sampler.stream("Hi"), sampler.stream("Hi")
    next(started)
    sampler.close()
    for use in (lambda: list(started), lambda: list(unstarted), lambda: sampler.generate("Hi")):
        with pytest.raises(GenerationError, match="closed"):
            use()


@pytest.mark.parametrize("field", NUMBERS, ids=lambda field: field.name)
def test_a_number_runs_at_both_ends_of_its_range_and_is_refused_beyond(sampler, field):
    low, high = field.metadata["ge"], field.metadata["le"]
    for value in (low, high):
        settings = {"max_tokens": 3, field.name: value}
        assert next(sampler.stream("Hi", **settings))
    for value in (low - 1, high + 1, float("nan"), float("inf"), "many"):
        with pytest.raises(SettingsError, match=f"{field.name} must be .* from {low} to {high}"):
            sampler.stream("Hi", **{field.name: value})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"temprature": 1}, "Did you mean temperature"),
        ({"preset": "best"}, "default, article, plain, wave"),
        ({"logit_bias": {320: 1}}, "0 to 319"),
        ({"logit_bias": {1: float("nan")}}, "finite"),
        ({"logit_bias": {1: 1e39}}, "at most"),
        ({"logit_bias": dict.fromkeys(range(320), -100)}, "every token"),
        ({"stop": [3]}, "string"),
    ],
)
def test_other_bad_settings(sampler, changes, message):
    with pytest.raises(SettingsError, match=message):
        sampler.stream("Hi", **changes)


def test_the_defaults_and_the_presets():
    names = "alpha temperature top_k top_n_future min_p confidence_threshold entropy_ceiling"

    def core(preset, **changes):
        chosen = build_settings(preset, changes)
        return [*(getattr(chosen, name) for name in names.split()), chosen.word_depth]

    assert core(None) == core("default") == [-0.3, 1, 20, 20, 0.05, 0.9, 0.7, 3]
    assert core("wave") == [-0.5, 1, 20, 20, 0.05, 0.9, 0.7, 3]
    assert core("article", top_k=12, alpha=None) == [0, 1, 12, 20, 0, 1, 1, 0]
    assert build_settings("wave", {}).has_wave
    assert not build_settings("plain", {}, build_settings("wave", {})).looks_ahead


def test_the_template_is_told_the_date_and_whether_to_think(tiny, monkeypatch):
    template = "{{ messages[0].content }}{{ enable_thinking }}{{ strftime_now('%Y%d') }}"

    def rendered(model=tiny.path, **options):
        with EntropySampler(model, chat_template=template, date="2001-02-03", **options) as sampler:
            return bytes(sampler.encode("=")).decode()

    assert rendered() == "=200103"
    assert rendered(reasoning="on") == "=True200103"
    assert rendered(reasoning="off") == "=False200103"
    monkeypatch.delenv("ENTROPY_SAMPLER_MODEL", raising=False)
    monkeypatch.setattr("entropy_sampler.provision.models.DEFAULT_MODEL", str(tiny.path))
    assert rendered(None) == "=False200103"
    with pytest.raises(SettingsError, match="date is written as"):
        EntropySampler(tiny.path, date="tomorrow")
