"""The prompts that a sweep's samples are generated from, and scored after."""

import numpy as np
import pytest
from support.driving import alone, assert_refused, cli, feed
from support.tiny import TEMPLATE

from entropy_sampler.config.options import LoadOptions
from entropy_sampler.files.prompts import Prompt
from entropy_sampler.prompt.encoder import PromptEncoder
from entropy_sampler.prompt.inputs import RawPrompt
from entropy_sampler.tuning.options import TuneOptions
from entropy_sampler.tuning.plan import load_plan
from entropy_sampler.tuning.store import open_store
from entropy_sampler.tuning.sweep import Sweep
from llama_capi import Context


def sweep(model, folder, prompts, scorer=None, **changes):
    with open_store(folder) as store:
        Sweep(
            options=LoadOptions(model=model and str(model), n_ctx=512, threads=1),
            tuning=TuneOptions(seeds=1, scorer=scorer and str(scorer)),
            prompts=prompts,
            preset=None,
            changes={"max_tokens": 8, "fork_width": 1, "ignore_eos": True, **changes},
            axes={"alpha": [0.0]},
            rivals=[],
        ).run(store)
        plan = load_plan(store)
        return plan, store.samples(), store.scores(plan.scorer_fingerprint)


def test_a_healed_sample_is_scored_as_it_was_written(tiny, tmp_path):
    prompts = [Prompt("Once ", raw=True), Prompt("Then ", raw=True)]
    _, samples, scores = sweep(tiny.path, tmp_path, prompts, grammar="root ::= [a-z]{6}")
    assert len(scores) == 4
    with Context(tiny, n_ctx=256, flash_attn=False, cache_type="f32") as context:
        for key, score in scores.items():
            # The space and the sample's first letter are the fifth token.
            tokens = tiny.vocab.tokenize(prompts[key.prompt].text + samples[key].text)
            context.remove_sequence(0)
            row, total = feed(context, tokens[:5]), 0.0
            for token in tokens[5:]:
                total += row[token] - np.logaddexp.reduce(row)
                row = feed(context, [token])
            assert score == (pytest.approx(total, abs=0.01), 5)


def test_every_setting_reaches_the_prompt(tiny, make_engine, tmp_path):
    prompts = [Prompt("Once", raw=True), Prompt("Then", raw=True)]
    plan, samples, _ = sweep(tiny.path, tmp_path, prompts, notes="Ann keeps bees.")
    engine, encoder = make_engine(tiny), PromptEncoder(tiny, 512)
    for key, sample in samples.items():
        settings = plan.configurations[plan.settings_ids.index(key.settings)].settings
        tokens, layout = encoder.encode(RawPrompt([prompts[key.prompt].text]), settings)
        assert "Ann keeps bees." in encoder.tokenizer.decode(tokens)
        run = alone(engine, tokens, layout=layout, **vars(settings) | {"seed": sample.seed})
        assert sample.text == run.result.text


def test_the_scorer_has_the_reasoning_mode_of_the_default_model(
    library, make_tiny, tmp_path, monkeypatch
):
    model = make_tiny(template=TEMPLATE + "{% if enable_thinking is false %}Answer:\n{% endif %}")
    monkeypatch.delenv("ENTROPY_SAMPLER_MODEL", raising=False)
    monkeypatch.setattr("entropy_sampler.provision.models.DEFAULT_MODEL", str(model))
    prompts = [Prompt("A tale."), Prompt("A poem.")]
    *_, own = sweep(None, tmp_path / "own", prompts)
    *_, named = sweep(None, tmp_path / "named", prompts, scorer=model)
    assert named == {key: pytest.approx(score, abs=0.01) for key, score in own.items()}


def test_a_suite_that_never_ran_does_not_pass_for_the_stored_prompts(tiny, tmp_path):
    flags = ["tune", "--out", tmp_path, "--rivals", "none", "--grid", "alpha=0", "-n", 4]
    suite = ["--suite", "story", "--suite-size", 2]
    assert_refused(cli(*flags, *suite, "-m", "absent.gguf"), "no model")
    sweep(tiny.path, tmp_path, [Prompt("A tale."), Prompt("A poem.")])
    assert_refused(cli(*flags, *suite, "-m", tiny.path), "other prompts")
