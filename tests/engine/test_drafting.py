"""A draft changes the time and never the text."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny as tiny_models
from support.architectures import write_model
from support.driving import (
    CHEAP_ROWS,
    Run,
    alone,
    assert_nothing_held,
    assert_refused,
    cli,
    drain,
    given_costs,
)
from support.serving import serving

from entropy_sampler import EntropySampler, ModelError, SettingsError
from entropy_sampler.config.presets import BUILT_IN
from entropy_sampler.engine.draft_sources import look_up
from entropy_sampler.prompt.layout import PromptLayout
from entropy_sampler.runtime import engines
from entropy_sampler.runtime.calibration import LINEAR_COSTS
from entropy_sampler.sampling.draft_length import DraftCosts
from entropy_sampler.sampling.fork_width import DecodeCosts
from llama_capi import Model

PROMPT = list(b"It was a dark night")
LONG = {"max_tokens": 80, "ignore_eos": True}
SCHEMA = {
    "type": "object",
    "properties": {
        name: {"type": "boolean"} for name in ("is_the_night_dark", "is_the_door_locked")
    },
    "required": ["is_the_night_dark", "is_the_door_locked"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def small(tiny, tmp_path_factory):
    """A draft model that is right about as often as a real one."""
    path = tmp_path_factory.mktemp("draft") / "small.gguf"
    return str(tiny_models.rewrite_gguf(tiny.path, path, scale=1.1))


@pytest.fixture
def both(tiny, small, make_engine):
    def make(model=tiny, draft=small, attention=False, **limits):
        drafts = {"draft_model": draft} if draft else {"draft_lookup": True}
        options = [each | {"attention": attention} for each in ({}, drafts)]
        return (make_engine(model, costs=CHEAP_ROWS, drafts=each, **limits) for each in options)

    return make


def same_text(engines, *arguments, **settings):
    plain, drafted = (alone(engine, *arguments, **settings).result for engine in engines)
    assert (drafted.token_ids, drafted.finish_cause) == (plain.token_ids, plain.finish_cause)
    assert plain.stats.drafted_tokens == 0
    return plain.stats, drafted.stats


@pytest.mark.parametrize("preset", BUILT_IN)
def test_every_preset_writes_the_same_text(both, preset):
    attention = preset == "entropix-attention"
    plain, drafted = same_text(both(attention=attention), PROMPT, preset, **LONG)
    if not attention:
        assert 0 < drafted.kept_draft_tokens < drafted.drafted_tokens
        assert drafted.decodes < plain.decodes


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize(
    "settings",
    [
        {"banned_strings": ["e", "th", "a ", "ou"], "logit_bias": dict.fromkeys(b"etha ou", 3)},
        {"grammar": 'root ::= ([a-z]{1,5} " and then ")+'},
        {"context_shift": True, "max_tokens": 300},
        {"context_shift": True, "max_tokens": 300, "alpha": 0.5, "word_depth": 3},
        {"word_depth": 4, "alpha": 1, "fork_width": 3},
        {"alpha": 0, "exhaustive": True, "top_k": 5},
        {"go_back": True, "dry_multiplier": 1, "repeat_penalty": 1.3},
        {"max_tokens": -1},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_it_is_exact_with_the_rest_of_the_toolbox(both, settings, seed):
    plain, drafted = same_text(both(n_ctx=128), PROMPT, seed=seed, **LONG | settings)
    assert drafted.kept_draft_tokens > 0
    assert (drafted.rewinds, drafted.dropped_tokens) == (plain.rewinds, plain.dropped_tokens)


@pytest.mark.parametrize("alpha", [-1, 0])
@pytest.mark.parametrize("more", [{}, {"banned_strings": ["e", "a "]}, {"context_shift": True}])
def test_contrasts_follow_a_draft_and_the_text_stays_the_same(both, alpha, more):
    settings = {"contrast_premise": 1, "negative_prompt": "x", "alpha": alpha, **LONG, **more}
    settings |= {"layout": PromptLayout(negative=(100, 103)), "max_tokens": 600}
    plain, drafted = same_text(both(n_ctx=512), PROMPT, **settings)
    assert bool(drafted.dropped_tokens) == ("context_shift" in more)
    assert drafted.kept_draft_tokens > 0
    assert drafted.decodes < plain.decodes


def test_cancelling_at_any_point_frees_both_models(both):
    _, engine = both()
    for steps in range(30):
        run = Run(engine, PROMPT * 8, alpha=0, fork_width=2, contrast_premise=1, **LONG)
        for _ in range(steps):
            engine.step()
        engine.cancel(run.job)
        assert_nothing_held(engine)


def test_a_draft_model_that_cannot_take_the_text_is_refused(tiny, smol, make_tiny, tmp_path):
    with pytest.raises(ModelError, match="token 0 is '<unk>'"):
        EntropySampler(tiny.path, draft_model=write_model(tmp_path / "other.gguf", "gemma3"))
    with pytest.raises(ModelError, match="it has 320 tokens, and the target model 49,152"):
        EntropySampler(smol.path, draft_model=tiny.path)
    with pytest.raises(SettingsError, match="at most 128 tokens"):
        EntropySampler(tiny.path, draft_model=make_tiny(max_position_embeddings=128))


def test_vocabularies_may_differ_in_their_padding(tiny, both, tmp_path):
    padded = Model(tiny.library, tiny_models.pad_vocabulary(tiny.path, tmp_path / "p.gguf", 384))
    for target, draft, favourite in ((padded, tiny, 383), (tiny, padded, 319)):
        engines, prompt = both(target, str(draft.path)), [favourite, *PROMPT]
        assert same_text(engines, prompt, logit_bias={favourite: 9}, **LONG)[1].draft_rows


def test_it_is_exact_in_a_batch_whose_texts_are_paused_for_room(both):
    texts = []
    for engine in both(n_ctx=128, parallel=3, cached_prefixes=2):
        runs = [Run(engine, PROMPT * 4, seed=seed, ignore_eos=True) for seed in range(8)]
        runs += [Run(engine, [seed], seed=seed, ignore_eos=True) for seed in range(4)]
        drain(engine)
        texts.append([run.result.token_ids for run in runs])
    assert texts[0] == texts[1]
    assert all(run.result.stats.kept_draft_tokens for run in runs[-4:])


def test_choices_that_steer_by_each_other_keep_their_texts(tiny, monkeypatch):
    monkeypatch.setattr(engines, "StoredCosts", lambda *_: given_costs(tiny, CHEAP_ROWS, tiny))

    def texts(**options):
        with EntropySampler(tiny.path, n_ctx=1024, seed=1, **options) as sampler:
            made = sampler.generate_many([PROMPT * 3] * 4, divergence=2, temperature=0.3, **LONG)
            return {index: result.token_ids for index, result in made}

    assert texts() == texts(draft_lookup=True)


def test_a_draft_model_that_cannot_shift_leaves_the_window_alone(both):
    plain, drafting = both(n_ctx=128)
    drafting.runners[1].context.can_shift = False
    settings = LONG | {"context_shift": True, "max_tokens": 300}
    assert same_text((plain, drafting), PROMPT, **settings)[1].kept_draft_tokens


def test_a_perfect_draft_model_gives_many_tokens_a_decode(both, tiny):
    _, drafted = same_text(both(draft=str(tiny.path)), PROMPT, "plain", **LONG)
    assert drafted.kept_draft_tokens == drafted.drafted_tokens
    assert drafted.decodes <= 80 / 5


def test_a_useless_draft_model_is_given_up(tiny, make_engine, tmp_path):
    wrong = tiny_models.rewrite_gguf(tiny.path, tmp_path / "wrong.gguf", scale=-3)
    costs = DecodeCosts((1, 8), (1.0, 2.4))
    engine = make_engine(tiny, n_ctx=1024, costs=costs, drafts={"draft_model": str(wrong)})
    stats = alone(engine, PROMPT, "plain", max_tokens=800, ignore_eos=True).result.stats
    seconds = stats.decodes + 0.2 * (stats.rows - stats.decodes) + 0.05 * stats.drafted_tokens
    assert stats.drafted_tokens > 0
    assert seconds + 0.01 * stats.draft_rows < 1.03 * 800


def test_it_does_not_draft_where_rows_are_dear(tiny, small, make_engine):
    engine = make_engine(tiny, drafts={"draft_model": small})
    assert alone(engine, PROMPT, **LONG).result.stats.draft_rows == 0
    engine = make_engine(tiny, 2048, costs=CHEAP_ROWS, drafts={"draft_model": small}, parallel=16)
    runs = [Run(engine, PROMPT, "plain", seed=seed, **LONG) for seed in range(16)]
    drain(engine)
    assert sum(run.result.stats.drafted_tokens for run in runs) < 0.03 * 16 * 80


def test_a_grammar_s_own_text_needs_no_second_model(both):
    plain, drafted = same_text(both(draft=None), PROMPT, json_schema=json.dumps(SCHEMA))
    assert drafted.decodes < 0.8 * plain.decodes


def test_a_copied_passage_needs_no_second_model(both, smol):
    passage = "The lamp on the quay was lit by nobody, and the harbour master wrote it down twice."
    prompt = smol.vocab.tokenize(f"{passage}\n{passage}\n{passage[:20]}")
    plain, drafted = same_text(both(smol, None), prompt, temperature=0, max_tokens=14)
    assert drafted.decodes <= plain.decodes / 3


def test_the_rows_of_a_followed_word_are_kept(tiny, make_engine, monkeypatch):
    letters = dict.fromkeys(b"abcdefgh", 6)
    settings = {"alpha": 0, "word_depth": 3, "temperature": 0.3, "logit_bias": letters, **LONG}
    kept = alone(make_engine(tiny), PROMPT, **settings).result
    monkeypatch.setattr(engines, "_can_run_ahead", lambda _: False)
    thrown_away = alone(make_engine(tiny), PROMPT, **settings).result
    assert kept.token_ids == thrown_away.token_ids
    assert kept.stats.rows < thrown_away.stats.rows


@given(st.lists(st.integers(0, 2), max_size=40), st.integers(1, 5))
def test_a_lookup_copies_from_the_longest_and_latest_match(tokens, count):
    matches = [
        (length, end)
        for end in range(1, len(tokens))
        for length in range(3, min(6, end) + 1)
        if tokens[end - length : end] == tokens[-length:]
    ]
    length, end = max(matches, default=(0, len(tokens)))
    assert look_up(tokens, count) == (tokens[end : end + count], length)


def test_the_depth_follows_the_rate_and_the_costs():
    def depth(rate, costs=CHEAP_ROWS, draft_seconds=0.1, width=1):
        planner = DraftCosts(costs, 1, rate, draft_seconds, 8)
        seconds = planner.token_seconds()
        return 0 if seconds is None else planner.best_length(width, seconds).tokens

    assert 0 == depth(0.1) < depth(0.5) < depth(0.9)
    assert depth(0.9, LINEAR_COSTS) == depth(0.9, draft_seconds=1) == 0
    assert depth(0.9, width=7) < depth(0.9)


def test_models_that_cannot_take_tokens_back(tiny, library, tmp_path, make_engine, capsys):
    with Model(library, write_model(tmp_path / "mamba.gguf", "mamba")) as mamba:
        with EntropySampler(mamba.path, draft_lookup=True, n_ctx=256) as sampler:
            *_, last = sampler.stream([1, 2, 3] * 9, 20)
        assert last.result.stats.drafted_tokens == 0
        assert "drafting is off" in capsys.readouterr().err
    with pytest.raises(ModelError, match=r"mamba\.gguf cannot"):
        EntropySampler(tiny.path, draft_model=tmp_path / "mamba.gguf", n_ctx=256)


def test_the_flags(tiny, smol, small):
    common = ["generate", "-m", tiny.path, "--seed", 1, "-n", 20, "-c", 256, "Hi"]
    texts = {cli(*common, flag, small).stdout for flag in ("--draft-model", "--model-draft", "-md")}
    assert texts == {cli(*common).stdout} != {""}
    assert_refused(cli(*common, "-md", smol.path), "cannot draft", "same vocabulary")


def test_the_server_reports_its_guesses(tiny, small, tmp_path, monkeypatch):
    monkeypatch.setenv("ENTROPY_SAMPLER_HOME", str(tmp_path))
    flags = ["-md", small, "--lib", tiny.library.path, "-c", 256]
    with serving(tiny.path, *flags):
        pass
    files = sorted(tmp_path.glob("costs/*.json"), key=lambda path: path.stat().st_mtime_ns)
    for path, seconds in zip(files, (0.009, 0.0001), strict=True):  # The writer is timed first.
        path.write_text(json.dumps({"version": 1, "seconds": [[1, seconds], [2, seconds]]}))
    with serving(tiny.path, *flags) as server:
        reply = server.post("/completion", prompt=PROMPT, n_predict=40, ignore_eos=True, seed=1)
        drafted, kept = reply["timings"]["draft_n"], reply["timings"]["draft_n_accepted"]
        assert 0 < kept < drafted
        server.wait_for(drafted_tokens_total=drafted, kept_draft_tokens_total=kept)
        server.assert_all_returned()
