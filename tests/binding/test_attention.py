"""Entropix with attention: its measures against a forward pass of our own, and its formulas."""

import dataclasses

import numpy as np
import pytest
from support.architectures import write_model
from support.choosing import made_up_selector
from support.driving import Run, alone, drain
from support.serving import assert_error, serving
from support.tiny import forward

from entropy_sampler import Attention, EntropySampler, ModelError
from entropy_sampler.config.presets import build_settings
from entropy_sampler.sampling.attention import choose_draw
from entropy_sampler.sampling.noise import Noise

PRESET = "entropix-attention"
TEXT = {"max_tokens": 8, "ignore_eos": True}


def expected_attention(tokens):
    layers = []
    forward(tokens, 10000.0 ** -(np.arange(8) / 8), scores=layers)
    scores = layers[-1][:, -1]
    weights = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
    entropies = -(weights * np.log2(weights)).sum(axis=1)
    spread = np.abs(weights - weights.mean(axis=0)).mean()
    return entropies.mean(), entropies.var(), spread, np.abs(scores).mean()


@pytest.mark.parametrize("more", [{}, {"alpha": 0.5}, {"banned_strings": ["a", "e"]}])
def test_each_step_has_its_own_texts_attention(tiny, make_engine, more):
    options = {"attention": True, "ubatch_size": 16}
    engine = make_engine(tiny, drafts=options, parallel=3, cached_prefixes=4)
    prompts = [list(range(97, 120)), list(range(260, 280)) * 2]
    alone(engine, prompts[0], max_tokens=1)  # Its cached row comes without attention.
    other = Run(engine, [50, 51, 52], **TEXT)
    runs = [Run(engine, prompt, PRESET, **TEXT, **more) for prompt in prompts]
    drain(engine)
    assert {step.attention for step in other.steps} == {None}
    for prompt, run in zip(prompts, runs, strict=True):
        assert len(run.steps) == 8
        for count, step in enumerate(run.steps):
            expected = expected_attention(prompt + run.result.token_ids[:count])
            assert dataclasses.astuple(step.attention) == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize(
    ("uncertainty", "mode", "filters"),
    [
        ((0.05, 0.05), "argmax", (0.666, 0.9, 1, 0)),
        ((4, 0.05), "think", (0.666 * 1.5, 0.9, 27, 0)),
        ((2, 6), "sample", (0.666 * 1.26, 0.9, 39, 0)),
        ((6, 6), "resample", (2, 0.7, 27, 0)),
        ((0.5, 0.5), "adaptive", (0.666 * 1.4, 0.945, 38, 0.015)),
    ],
)
def test_the_formulas(uncertainty, mode, filters):
    attention = Attention(entropy=1, varentropy=0.5, agreement=0.1, interaction=2)
    found, chosen = choose_draw(uncertainty, attention, build_settings(PRESET, {}))
    assert found == mode
    assert (chosen.temperature, chosen.top_p, chosen.top_k, chosen.min_p) == pytest.approx(filters)


def test_the_think_text_is_not_inserted_twice_in_a_row():
    selector = made_up_selector(build_settings(PRESET, {"think_text": "Hm"}), 256)
    flat, history, state = np.zeros(256, np.float32), [*b"So. "], selector.start
    counts = []
    for _ in range(3):
        pool = selector.prepare(flat)
        selection = selector.select(pool, history, state, Noise(0, 0, 0), 0, Attention(1, 1, 0, 1))
        history, state = [*history, selection.candidates.tokens.item(0)], selection.state
        counts.append(len(selection.candidates))
    assert (bytes(history[:6]), counts[:2], counts[2] > 1) == (b"So. Hm", [1, 1], True)


def test_a_server_has_to_be_started_for_it(tiny):
    body = {"model": PRESET, "prompt": "Once", "return_steps": True, **TEXT}
    with serving(tiny.path) as server:
        assert_error(server.send("/completion", body), 400, "--attention")
    with serving(tiny.path, "--attention") as server:
        step = server.post("/completion", **body)["steps"][0]
        assert [*step["attention"]] == ["entropy", "varentropy", "agreement", "interaction"]


def test_the_preset_turns_it_on_where_the_model_has_attention(library, tmp_path):
    sliding = write_model(tmp_path / "g.gguf", "gemma3", 7)  # Its last layer has a window.
    with EntropySampler(sliding, preset=PRESET) as sampler:
        assert next(sampler.stream("a long prompt", **TEXT)).step.attention.entropy <= 3  # 8 cells.
    with pytest.raises(ModelError, match="Drop --attention"):
        EntropySampler(write_model(tmp_path / "m.gguf", "mamba"), preset=PRESET)
