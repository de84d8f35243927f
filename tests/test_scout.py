"""A scout on the real library: tiny models that share a vocabulary and disagree about H."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny as tiny_models
from support.architectures import write_model
from support.driving import Run, alone, assert_nothing_held, assert_refused, cli, drain, feed
from support.serving import serving

from entropy_sampler import (
    EntropySampler,
    GenerationError,
    ModelError,
    PromptProgress,
    Settings,
    SettingsError,
)
from entropy_sampler.bench import scouting
from entropy_sampler.sampling.candidates import Candidates
from entropy_sampler.sampling.noise import Noise
from entropy_sampler.sampling.rows import future_entropy
from entropy_sampler.tuning.store import open_store
from llama_capi import Context, Model

PROMPT = list(b"It was a dark night")
OPEN = {"alpha": 0.5, "confidence_threshold": 1, "max_tokens": 40, "ignore_eos": True}


@pytest.fixture(scope="module")
def scout(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("scout") / "scout.gguf"
    return tiny_models.rewrite_gguf(tiny.path, path, scale=1.2)


def assert_measured_by(model, prompt, steps):
    """Each H is that of a fresh prefill of the text so far."""
    tokens, checked = list(prompt), 0
    with Context(model, n_ctx=512, n_threads=1, flash_attn=False, cache_type="f32") as context:
        for step in steps:
            for candidate in step.candidates:
                if candidate.future_entropy is not None:
                    context.remove_sequence(0)
                    expected, _ = future_entropy(feed(context, [*tokens, candidate.id]), 20)
                    assert candidate.future_entropy == pytest.approx(expected, abs=1e-4)
                    checked += 1
            tokens.append(step.token_id)
    assert checked >= len(steps) // 4


@pytest.mark.parametrize("veto", [0, 1])
def test_a_model_that_scouts_for_itself_writes_the_exact_text(tiny, make_engine, veto):
    exact = alone(make_engine(tiny), PROMPT, **OPEN).result
    scouted = alone(make_engine(tiny, scout=tiny.path), PROMPT, scout_veto=veto, **OPEN).result
    assert scouted.token_ids == exact.token_ids
    assert scouted.stats.scout_rows == exact.stats.rows > 50
    assert scouted.stats.rows == (40 if veto else 39)


def test_the_scout_measures_in_the_writers_place_unless_turned_off(tiny, scout, make_engine):
    engine, shared = make_engine(tiny, scout=scout), OPEN | {"confidence_threshold": 0.3}
    run = alone(engine, PROMPT, word_depth=0, **shared)
    assert 0 < run.result.stats.gated_steps < 40
    assert run.result.stats.rows == 39
    with Model(tiny.library, scout) as model:
        assert_measured_by(model, PROMPT, run.steps)
    off, exact = (
        alone(e, PROMPT, use_scout=False, **shared).result for e in (engine, make_engine(tiny))
    )
    assert alone(engine, PROMPT, "article", max_tokens=5).result.stats.scout_rows == 0
    assert (off.token_ids, off.stats.scout_rows) == (exact.token_ids, 0)


@pytest.mark.parametrize("veto", [0, 0.5, 2])
def test_neither_width_nor_measuring_all_changes_a_scouted_text(tiny, scout, make_engine, veto):
    engine = make_engine(tiny, scout=scout, fork_width=4)
    ways = [{}, {"fork_width": 4}, {"exhaustive": True, "fork_width": 3}]
    assert (
        len({alone(engine, PROMPT, scout_veto=veto, **way, **OPEN).result.text for way in ways})
        == 1
    )


_ENTROPY = st.floats(0, 1)


@given(
    st.lists(
        st.tuples(st.floats(-4, 0), _ENTROPY, _ENTROPY, st.booleans()), min_size=2, max_size=8
    ),
    st.sampled_from([0.3, 1, 3]),
    st.integers(0, 99),
)
def test_the_veto_follows_its_definition(rows, veto, draw):
    logits, writers, scouts, mid_word = map(np.array, zip(*rows, strict=True))
    candidates, noise = Candidates(np.arange(len(rows)), logits, 1, None), Noise(0, 0, draw)
    bases = logits + noise.gumbel(candidates.tokens)

    def scores(entropies):
        with np.errstate(divide="ignore"):
            return list(
                zip(bases + np.log(np.minimum(entropies, 0.7)), -candidates.tokens, strict=True)
            )

    checked, hoped = scores(np.where(mid_word, scouts, writers)), scores(veto * scouts)
    expected = -max(scores(scouts))[1]
    for index in np.argsort(-bases):
        if min(hoped[index], checked[index]) > checked[expected]:
            expected = index
    step = scouting.Recorded(candidates, writers, scouts, set(np.flatnonzero(mid_word)))
    assert scouting.redraw(step, noise, Settings(alpha=0, scout_veto=veto)) == expected


def test_the_benchmark_draws_as_the_engine_does_and_a_veto_comes_closer(tiny, scout, make_engine):
    engine, exact = make_engine(tiny, scout=scout), Settings(seed=1, use_scout=False, **OPEN)
    steps = scouting.record(engine, PROMPT, replace(exact, max_tokens=1))
    modes = {str(veto): replace(exact, use_scout=True, scout_veto=veto) for veto in (0, 1, 10)}
    for seed in range(30):
        for settings in (exact, *modes.values()):
            run = alone(engine, PROMPT, **vars(settings) | {"seed": seed, "max_tokens": 1})
            winner = scouting.redraw(steps[0], Noise(seed, 0, 0), settings)
            assert run.result.token_ids == [steps[0].candidates.tokens[winner]]
    steps = scouting.record(engine, PROMPT, replace(exact, max_tokens=12, word_depth=0))
    figures = scouting.compare(steps, 12, exact, modes | {"exact": exact})
    assert figures["exact"] == {"distance": 0, "entropy_gain": 1}
    assert figures["0"]["distance"] > figures["1"]["distance"] > figures["10"]["distance"]


@pytest.mark.parametrize("kinds", [("gemma3", "jamba"), ("mamba", "gemma3")])
def test_the_scout_follows_rewinds_pauses_and_cached_prefixes(
    library, make_engine, tmp_path, kinds
):
    writer, scout = (Model(library, write_model(tmp_path / f"{k}.gguf", k)) for k in kinds)
    engine = make_engine(writer, n_ctx=250, scout=scout.path, parallel=4, cached_prefixes=4)
    prompts = [[1, *(259 + (n % 3 + i * i) % 55 for i in range(160))] for n in range(4)]
    shared = OPEN | {"word_depth": 0, "max_tokens": 20, "top_k": 4, "min_p": 0}
    runs = [Run(engine, p, banned_strings=[f"{c} " for c in "abcdefgh"], **shared) for p in prompts]
    drain(engine)
    assert any(run.result.stats.rewinds for run in runs)
    for prompt, run in zip(prompts, runs, strict=True):
        assert_measured_by(scout, prompt, run.steps)


def test_texts_share_the_writers_decodes_and_wait_for_the_scouts_cells(tiny, scout, make_engine):
    requests = [{"prompt": [seed] * 30, "seed": seed, "scout_veto": seed % 2} for seed in range(4)]
    roomy = make_engine(tiny, scout=scout, parallel=4)
    texts = [alone(roomy, **request, **OPEN | {"max_tokens": 150}).result for request in requests]
    tight = make_engine(tiny, n_ctx=256, scout=scout, parallel=4, cached_prefixes=2)
    runs = [Run(tight, **request, **OPEN | {"max_tokens": 150}) for request in requests]
    drain(tight)
    assert [run.result.text for run in runs] == [result.text for result in texts]
    assert runs[-1].result.stats.rows > texts[-1].stats.rows

    sizes, decode = [], roomy.context.decode
    roomy.context.decode = lambda batch: (sizes.append(len(batch)), decode(batch))
    for seed in range(4):
        Run(roomy, PROMPT, seed=seed, top_k=6, word_depth=0, **OPEN)
    drain(roomy)
    assert sizes[1:] == [4] * 39


def test_a_busy_scout_does_not_starve_another_text(tiny, scout, make_engine):
    engine = make_engine(tiny, scout=scout, parallel=2)
    plain = Run(engine, PROMPT, "plain", ignore_eos=True)
    Run(engine, PROMPT, exhaustive=True, top_k=0, min_p=0, fork_width=1, **OPEN)
    for _ in range(200):
        engine.step()
    assert len(plain.steps) > 20
    engine.fail_all(GenerationError())


def test_a_recurrent_scout_reads_a_prompt_once(library, make_engine, tmp_path):
    writer, scout = (write_model(tmp_path / f"{kind}.gguf", kind) for kind in ("gemma3", "mamba"))
    engine = make_engine(Model(library, writer), scout=scout, parallel=2, cached_prefixes=4)
    sizes, decode = [], engine.scout.context.decode
    engine.scout.context.decode = lambda batch: (sizes.append(len(batch)), decode(batch))
    prompt, bans = [1, *[300] * 400], [f"{letter} " for letter in "abcdefgh"]
    runs = [Run(engine, prompt, choice=choice, banned_strings=bans, **OPEN) for choice in range(2)]
    drain(engine)
    assert all(run.result.stats.rewinds for run in runs)
    assert sum(sizes) < 2 * len(prompt)
    shares = [e.read / e.total for e in runs[0].events if isinstance(e, PromptProgress)]
    assert shares == sorted(set(shares))


def test_cancelling_at_any_point_frees_both_models(tiny, scout, make_engine):
    engine = make_engine(tiny, scout=scout)
    for steps in range(30):
        run = Run(engine, PROMPT * 8, scout_veto=3, fork_width=2, **OPEN)
        for _ in range(steps):
            engine.step()
        engine.cancel(run.job)
        assert_nothing_held(engine)


def test_a_scout_that_cannot_read_the_text_is_refused_with_the_reason(tiny, make_tiny, tmp_path):
    other = write_model(tmp_path / "other.gguf", "mamba")
    outcome = cli("generate", "Hi", "-m", tiny.path, "--scout-model", other)
    assert_refused(outcome, "other.gguf cannot scout for tiny.gguf", "token 0 is '<unk>'")
    with pytest.raises(SettingsError, match="reads at most 128 tokens"):
        EntropySampler(tiny.path, scout_model=make_tiny(max_position_embeddings=128))


def test_vocabularies_may_differ_in_their_padding_only(tiny, smol, make_engine, tmp_path):
    with pytest.raises(ModelError, match="it has 320 tokens, and the writer 49,152"):
        make_engine(smol, scout=tiny.path)
    padded = Model(tiny.library, tiny_models.pad_vocabulary(tiny.path, tmp_path / "p.gguf", 384))
    for writer, reader, favourite in ((padded, tiny, 383), (tiny, padded, 319)):
        engine = make_engine(writer, scout=reader.path)
        run = alone(engine, [favourite, *PROMPT], logit_bias={favourite: 9}, **OPEN)
        assert favourite in run.result.token_ids


def test_the_server_scouts_for_requests_that_do_not_decline(tiny, scout, make_engine):
    engine = make_engine(tiny, scout=scout)
    choices = [{}, {"use_scout": False}, {"scout_veto": 1, "word_depth": 0}]
    texts = [alone(engine, PROMPT, **choice, **OPEN).result.text for choice in choices]
    assert len(set(texts)) == 3
    with serving(tiny.path, "--scout-model", scout) as server:
        for choice, text in zip(choices, texts, strict=True):
            assert (
                server.post("/completion", prompt=PROMPT, seed=1, **choice, **OPEN)["content"]
                == text
            )


def test_tune_sweeps_the_scout_and_keeps_runs_apart(tiny, scout, tmp_path):
    (tmp_path / "prompts.txt").write_text("One.\nTwo.\n")
    command = ["tune", "-m", tiny.path, "--out", tmp_path / "run", "--rivals", "none", "-n", 20]
    command += ["--prompts", tmp_path / "prompts.txt", "--alpha", 0.5, "--seeds", 1]
    outcome = cli(*command, "--scout-model", scout, "--grid", "use_scout=true,false", "--json")
    assert json.loads(outcome.stdout)["scout"] == "scout.gguf"
    with open_store(tmp_path / "run") as store:
        for key, sample in store.samples().items():
            settings = store.settings(key.settings)
            assert (sample.rows > sample.tokens) == (
                settings.looks_ahead and not settings.use_scout
            )
    assert "with scout.gguf as scout" in (tmp_path / "run/report.html").read_text()
    assert_refused(cli(*command), "was made with --scout-model scout.gguf")
