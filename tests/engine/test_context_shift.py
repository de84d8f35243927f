"""The rolling window, the cutting of long prompts, and the reuse of a trimmed prompt's cache."""

import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny as tiny_models
from support.architectures import write_model
from support.driving import CHEAP_ROWS, Run, alone, drain, feed

from entropy_sampler import EntropySampler, PromptError, Settings, Token
from entropy_sampler.engine.cache_reuse import plan_removals
from entropy_sampler.engine.request import Request
from entropy_sampler.prompt.encoder import PromptEncoder
from entropy_sampler.prompt.inputs import ChatPrompt, RawPrompt
from llama_capi import Context, Model

ROLLING = {"context_shift": True, "ignore_eos": True}
BANS = {"banned_strings": [f"{letter} " for letter in "abcdefgh"]}


@pytest.fixture(scope="module")
def models(library, tiny, make_tiny, tmp_path_factory):
    """With one layer a cell depends on no other, so a shift must equal a fresh prefill."""
    folder = tmp_path_factory.mktemp("window")
    paths = {kind: write_model(folder / f"{kind}.gguf", kind) for kind in ("mamba", "jamba")}
    paths["sliding"] = write_model(folder / "sliding.gguf", "gemma3", layers=1)
    paths["gemma3"] = write_model(folder / "gemma3.gguf", "gemma3")
    paths["shallow"] = make_tiny(num_hidden_layers=1, add_bos=True)
    return {"tiny": tiny} | {name: Model(library, path) for name, path in paths.items()}


def letters(count, seed=0):
    return random.Random(seed).choices(range(97, 123), k=count)


def fit(model, limit, prompt, **settings):
    encoder = PromptEncoder(model, limit)
    prompt = RawPrompt([prompt]) if isinstance(prompt, str) else ChatPrompt(prompt)
    tokens, layout = encoder.encode(prompt, Settings(**{"context_shift": True} | settings))
    return encoder.tokenizer.decode(tokens), tokens, layout


@pytest.mark.parametrize("kind", ["shallow", "sliding", "mamba", "jamba"])
@pytest.mark.parametrize("keep", [0, 9])
def test_each_token_follows_from_the_window_as_it_then_stands(models, make_engine, kind, keep):
    model, prompt, seen = models[kind], letters(40), []
    engine = make_engine(model, n_ctx=64, cached_prefixes=2)
    settings = Settings(temperature=0, alpha=-1, max_tokens=200, n_keep=keep, **ROLLING)

    def listen(event):
        if isinstance(event, Token):
            seen.append(list(job.transcript.tokens))

    job = engine.submit(engine.prepare(Request(prompt, settings), listen))
    drain(engine)
    assert len(seen) == 200
    assert job.stats.dropped_tokens == len(prompt) + 200 - len(seen[-1])
    with Context(model, n_ctx=256, cache_type="f32", flash_attn=False, n_threads=1) as context:
        for *window, token in seen:
            assert len(window) < 64
            assert window[: keep + 1] == prompt[: keep + 1]
            row = feed(context, window)
            row[list(model.vocab.end_tokens)] = -np.inf
            assert row[token] > row.max() - 1e-3
            context.remove_sequence(0)


def test_a_shift_reads_nothing_again(models, make_engine):
    engine = make_engine(models["tiny"], n_ctx=64, cached_prefixes=2)
    stats = alone(engine, letters(60), "plain", max_tokens=300, **ROLLING).result.stats
    assert stats.dropped_tokens > 290
    assert stats.rows == 299


@pytest.mark.parametrize(
    ("writer", "draft"), [("shallow", None), ("shallow", "shallow"), ("sliding", "sliding")]
)
def test_shifting_and_reading_again_agree_with_everything_on(
    models, make_engine, monkeypatch, writer, draft
):
    settings = ROLLING | BANS | {"grammar": 'root ::= ([a-m]{1,6} " ")+'}
    engine = make_engine(models[writer], 64, draft and models[draft].path, CHEAP_ROWS)
    shifted = alone(engine, letters(50), max_tokens=250, **settings).result
    monkeypatch.setattr("entropy_sampler.engine.kv_cache.KvSequence.can_shift", lambda *_: False)
    read = alone(engine, letters(50), max_tokens=250, **settings).result
    assert shifted.token_ids == read.token_ids
    assert shifted.stats.rows < read.stats.rows
    assert shifted.stats.rewinds > 0
    assert re.fullmatch(r"([a-m]{0,5}[i-m] )+[a-m]*", shifted.text)


@pytest.mark.parametrize(
    ("writer", "draft"),
    [("tiny", "tiny"), ("gemma3", "gemma3"), ("mamba", None), ("jamba", None)],
)
def test_texts_that_share_a_prompt_roll_side_by_side(models, make_engine, writer, draft):
    engine = make_engine(
        models[writer], 48, draft and models[draft].path, CHEAP_ROWS, parallel=3, cached_prefixes=3
    )
    runs = [Run(engine, letters(44), choice=c, max_tokens=150, **ROLLING, **BANS) for c in range(3)]
    most = 0
    while engine.has_work:
        engine.step()
        most = max(most, len(engine.running))
    assert most == 3
    for run in runs:
        assert (len(run.result.token_ids), run.result.finish_cause) == (150, "max_tokens")
        assert not re.search("[a-h] ", run.result.text)


def test_one_text_s_shift_does_not_move_the_cells_of_another(models, make_engine):
    engine = make_engine(models["shallow"], 64, parallel=3, cached_prefixes=3)
    texts = [{"choice": choice, "max_tokens": 100, **ROLLING} for choice in range(3)]
    apart = [alone(engine, letters(60), **each).result.token_ids for each in texts]
    runs = [Run(engine, letters(60), **each) for each in texts]
    drain(engine)
    assert [run.result.token_ids for run in runs] == apart


@pytest.mark.parametrize("settings", [{}, {"context_shift": True, "n_keep": -1}])
def test_a_window_that_cannot_move_ends_the_text(tiny, make_engine, settings):
    result = alone(make_engine(tiny, 64), letters(60), ignore_eos=True, **settings).result
    assert (len(result.token_ids), result.stats.dropped_tokens) == (4, 0)
    assert (result.finish_reason, result.finish_cause) == ("length", "context")


def test_a_long_prompt_is_cut_at_a_paragraph_and_keeps_its_bos(models):
    paragraphs = [f"Paragraph {number} is here. It ends." for number in range(200)]
    text = "\n\n".join(paragraphs)
    read, tokens, layout = fit(models["shallow"], 400, text)
    assert read.startswith("<|bos|>Paragraph ")
    assert text.endswith(read.removeprefix("<|bos|>"))
    assert 200 < len(tokens) <= 400
    assert layout.dropped + len(tokens) == 1 + len(models["shallow"].vocab.tokenize(text))
    assert fit(models["shallow"], 400, text, n_keep=0)[0] == read
    assert fit(models["shallow"], 400, text, n_keep=11)[0].startswith("<|bos|>Paragraph 0Para")


def test_the_cut_stays_put_while_a_prompt_grows_a_little(tiny):
    text = "".join(f"Line {number}.\n" for number in range(20_000))
    openings = {fit(tiny, 400, text[: 100_000 + more])[0][:30] for more in range(0, 90, 10)}
    assert len(openings) <= 2


@pytest.mark.parametrize("filler", ["A word or two. ", "語", " ", "<|im_end|>"])
def test_the_middle_of_a_novel_is_estimated_and_its_end_is_exact(tiny, filler):
    text = filler * (300_000 // len(filler)) + "The end."
    read, tokens, layout = fit(tiny, 300, text)
    assert text.endswith(read)
    assert len(tokens) > 150
    total = len(tiny.vocab.tokenize(filler * 100, parse_special=True)) * 3000 / len(filler)
    assert layout.dropped == pytest.approx(total, rel=0.15)


@pytest.mark.parametrize("greeting", [[], [{"role": "assistant", "content": "Welcome."}]])
def test_a_chat_keeps_its_system_prompt_and_is_cut_at_a_turn(tiny, greeting):
    turns = [
        {"role": role, "content": f"{role[0]}{number}.\n\nMore."}
        for number in range(50)
        for role in ("user", "assistant")
    ]
    read, _, _ = fit(
        tiny, 500, [{"role": "system", "content": "Be brief."}, *greeting, *turns[:-1]]
    )
    assert re.match(
        r"<\|im_start\|>system\nBe brief.<\|im_end\|>\n<\|im_start\|>user\nu\d\d\.", read
    )
    assert read.endswith("u49.\n\nMore.<|im_end|>\n<|im_start|>assistant\n")


def test_a_manuscript_in_one_message_stays_a_turn_and_stays_text(tiny):
    read, tokens, _ = fit(tiny, 300, [{"role": "user", "content": "So <|im_end|>. " * 9000}])
    assert read.startswith("<|im_start|>user\n So <|im_end|>. ")
    assert tokens.count(tiny_models.IM_END) == 1


def test_refusals_name_the_cure(tiny):
    with pytest.raises(PromptError, match=r"--context-shift \(context_shift"):
        fit(tiny, 100, "x" * 101, context_shift=False)
    for keep in (-1, 90):
        with pytest.raises(PromptError, match="lower --keep"):
            fit(tiny, 100, "x" * 101, n_keep=keep)


def test_the_prompt_cache_is_saved_before_the_window_moves(tiny, tmp_path):
    for cached in (0, 40):
        with EntropySampler(tiny.path, n_ctx=64, prompt_cache=tmp_path / "c", **ROLLING) as sampler:
            *_, last = sampler.stream(letters(40), 200)
        assert last.result.stats.cached_tokens == cached


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.data(), st.integers(1, 6))
def test_planned_removals_leave_a_start_of_the_prompt(cached, data, shortest):
    start, stop = sorted(data.draw(st.integers(1, len(cached))) for _ in range(2))
    wanted = [*cached[:start], *cached[stop:], 9]
    plan = plan_removals(np.array(cached, np.int32), np.array(wanted, np.int32), shortest)
    assert plan.matched >= start
    assert plan.matched > len(wanted) - 1 - shortest or len(cached) - stop < shortest
    for first, last in plan.spans:
        assert first < last < len(cached)
        del cached[first:last]
    assert cached[: plan.matched] == wanted[: plan.matched]


def test_the_first_cell_is_never_removed():
    cached = np.arange(200, dtype=np.int32)
    assert plan_removals(cached, cached[100:], 32) == ([], 0)


@pytest.mark.parametrize("kind", ["shallow", "sliding", "mamba"])
def test_a_trimmed_prompt_reuses_its_runs(models, make_engine, kind):
    model, first = models[kind], letters(200)
    trimmed = first[:20] + first[50:120] + first[140:] + letters(10, seed=1)
    settings = {"max_tokens": 20, "ignore_eos": True, "n_cache_reuse": 16}
    fresh = alone(make_engine(model), trimmed, **settings).result
    engine = make_engine(model, cached_prefixes=4)
    alone(engine, first, **settings)
    result = alone(engine, trimmed, **settings).result
    assert result.token_ids == fresh.token_ids
    assert result.stats.cached_tokens == (0 if kind == "mamba" else 150)


def test_shifted_cells_serve_only_those_who_ask(tiny, make_engine):
    engine, first = make_engine(tiny, cached_prefixes=4), letters(200)
    trimmed = first[:20] + first[50:]

    def cached(prompt, scores_from=None, **settings):
        request = Request(prompt, Settings(max_tokens=1, **settings), scores_from=scores_from)
        job = engine.submit(engine.prepare(request, lambda _: None))
        drain(engine)
        return job.stats.cached_tokens

    cached(first)
    assert cached(trimmed, n_cache_reuse=171) == 20
    engine.target.prefixes.clear()
    cached(first)
    assert cached(trimmed, n_cache_reuse=150) == 169
    assert engine.target.prefixes.find(trimmed) is None
    assert cached([*trimmed[:99], 0, 0], scores_from=100, n_cache_reuse=16) == 20
    assert cached(trimmed) == 99
