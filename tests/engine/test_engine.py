"""Scheduling, on the real library with a tiny model. `make_engine` checks each test for leaks."""

from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import tiny as tiny_models
from support.architectures import write_model
from support.driving import Run, alone, assert_nothing_held, drain

from entropy_sampler import GenerationError, PromptError, PromptProgress, Token
from entropy_sampler.config.presets import build_settings
from entropy_sampler.engine.kv_cache import KvCache
from entropy_sampler.engine.request import Request
from entropy_sampler.sampling import futures
from llama_capi import Batch, CacheFullError, Context, DecodeError, Model

PROMPT = list(b"It was a dark night")
ENDLESS = {"ignore_eos": True}


def text_of(length, salt=0):
    return [33 + (salt + index * index) % 90 for index in range(length)]


def test_plain_sampling_decodes_each_token_once(tiny, make_engine):
    stats = alone(make_engine(tiny), PROMPT, "plain", max_tokens=20, **ENDLESS).result.stats
    assert (stats.rows, stats.decodes) == (19, 19)


def test_adoption_decodes_nothing_twice(tiny, make_engine):
    run = alone(make_engine(tiny), PROMPT, "article", max_tokens=30, **ENDLESS)
    measured = [c for step in run.steps for c in step.candidates if c.future_entropy is not None]
    assert run.result.stats.rows == len(measured) >= 30


def test_the_chosen_token_is_always_reported(tiny, make_engine):
    flat = {"top_k": 0, "min_p": 0, "temperature": 100}
    run = alone(make_engine(tiny), PROMPT, "plain", max_tokens=40, **flat, **ENDLESS)
    assert all(step.token_id in [c.id for c in step.candidates] for step in run.steps)
    assert {len(step.candidates) for step in run.steps} == {256, 257}


@pytest.mark.parametrize("width", [1, 2, 5, 127])
def test_a_request_stays_within_its_sequence_ids(tiny, make_engine, width):
    engine = make_engine(tiny, fork_width=width)
    run = Run(engine, PROMPT, fork_width=width, alpha=0.8, top_k=0, min_p=0, max_tokens=20)
    while engine.has_work:
        engine.step()
        assert engine.context.n_seq_max - len(engine.target.cache.free_ids) <= 2 + 2 * width
    narrow = alone(engine, PROMPT, fork_width=1, alpha=0.8, top_k=0, min_p=0, max_tokens=20)
    assert run.result.token_ids == narrow.result.token_ids


@pytest.mark.parametrize("room", [0, 1, 40])
def test_the_contexts_end_finishes_with_length(tiny, make_engine, room):
    run = alone(make_engine(tiny, n_ctx=256), text_of(256 - room), fork_width=8, **ENDLESS)
    assert (len(run.result.token_ids), run.result.finish_reason) == (room, "length")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [([], "empty"), ([1] * 513, "513 tokens.*512"), ([1, 320], "320"), ([-1], "-1")],
)
def test_a_bad_prompt_is_refused_before_it_is_queued(tiny, make_engine, prompt, message):
    engine = make_engine(tiny)
    with pytest.raises(PromptError, match=message):
        Run(engine, prompt)
    assert not engine.has_work


@pytest.mark.parametrize("cached_prefixes", [0, 4])
def test_a_full_cache_pauses_and_recomputes_without_changing_texts(
    tiny, make_engine, cached_prefixes
):
    requests = [{"prompt": text_of(60, n), "seed": n, "max_tokens": 150} for n in range(5)]
    roomy = make_engine(tiny)
    expected = [alone(roomy, **request, **ENDLESS).result for request in requests]
    engine = make_engine(tiny, n_ctx=256, parallel=5, cached_prefixes=cached_prefixes)
    runs = [Run(engine, **request, **ENDLESS) for request in requests]
    drain(engine)
    assert [run.result.text for run in runs] == [result.text for result in expected]
    assert runs[0].result.stats.rows == expected[0].stats.rows  # The oldest is never paused.
    assert runs[-1].result.stats.rows > expected[-1].stats.rows


def test_a_long_prompt_does_not_freeze_a_stream(tiny, make_engine):
    engine = make_engine(tiny, n_ctx=2048, parallel=2)
    streaming = Run(engine, PROMPT, "plain", max_tokens=100, **ENDLESS)
    engine.step()
    long = Run(engine, text_of(1500), max_tokens=1)
    for _ in range(2):
        engine.step()
    assert len(streaming.steps) == 3
    assert [type(event) for event in long.events] == [PromptProgress] * 2
    drain(engine)


def test_cancelling_at_any_point_frees_everything(tiny, make_engine):
    engine = make_engine(tiny)
    for steps in range(40):
        run = Run(engine, text_of(150), alpha=0.7, fork_width=2, **ENDLESS)
        for _ in range(steps):
            engine.step()
        seen = len(run.events)
        engine.cancel(run.job)
        assert (engine.has_work, len(run.events)) == (False, seen)
        assert_nothing_held(engine)


def test_a_failed_decode_fails_its_own_requests_only(tiny, make_engine, monkeypatch):
    engine = make_engine(tiny, parallel=1)
    expected = alone(engine, PROMPT, max_tokens=9).result.text
    hit, queued = Run(engine, PROMPT, **ENDLESS), Run(engine, PROMPT, max_tokens=9)
    for _ in range(5):
        engine.step()
    decode = engine.context.decode

    def fail_after_writing(batch):
        decode(batch)
        raise DecodeError("the computation failed", -3)

    with monkeypatch.context() as patch:
        patch.setattr(engine.context, "decode", fail_after_writing)
        engine.step()
    drain(engine)
    assert isinstance(hit.events[-1], GenerationError)
    assert queued.result.text == expected


@pytest.mark.parametrize("fault", [RuntimeError, KeyboardInterrupt])
def test_a_fault_in_mid_search_reaches_the_listener(tiny, make_engine, monkeypatch, fault):
    def raise_fault(*_):
        raise fault

    engine = make_engine(tiny)
    settings = build_settings("article", {"fork_width": 3})
    events = []  # With no candidates listed, the first row to be measured is a fork's.
    monkeypatch.setattr(futures, "future_entropy", raise_fault)
    engine.submit(engine.prepare(Request(PROMPT, settings, lists_candidates=False), events.append))
    if fault is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            drain(engine)
    drain(engine)
    assert isinstance(events[-1], GenerationError)


def test_nan_logits_are_an_error(library, tiny, make_engine, tmp_path):
    path = tiny_models.rewrite_gguf(tiny.path, tmp_path / "nan.gguf", scale=float("nan"))
    assert "NaN" in str(alone(make_engine(Model(library, path)), PROMPT).events[-1])


def test_a_control_token_named_as_a_stop_string_stops(tiny, make_engine):
    bias = {tiny_models.IM_START: 50}
    result = alone(make_engine(tiny), PROMPT, logit_bias=bias, stop="<|im_start|>").result
    assert (result.text, result.stop_string) == ("", "<|im_start|>")


def test_choices_share_one_prefill_and_differ(tiny, make_engine):
    engine, prompt = make_engine(tiny, parallel=3, cached_prefixes=4), text_of(300)
    runs = [Run(engine, prompt, choice=choice, max_tokens=12, **ENDLESS) for choice in range(3)]
    drain(engine)
    assert [run.result.stats.cached_tokens for run in runs] == [0, 300, 300]
    assert len({run.result.text for run in runs}) == 3
    uncached = alone(make_engine(tiny), prompt, choice=2, max_tokens=12, **ENDLESS)
    assert runs[2].result.text == uncached.result.text


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_a_prefix_is_reused_up_to_an_edit(tiny, make_engine, tmp_path, is_recurrent):
    model = Model(tiny.library, write_model(tmp_path / "m.gguf", "mamba")) if is_recurrent else tiny
    engine, uncached = make_engine(model, parallel=4, cached_prefixes=8), make_engine(model)
    first = text_of(100)
    alone(engine, first, max_tokens=5)
    for prompt, shared, whole in [
        ([*first, 1, 2], 100, True),
        ([*first[:70], 1, *first[71:]], 70, False),
        (first[:40], 39, False),
    ]:
        result = alone(engine, prompt, max_tokens=8).result
        assert result.stats.cached_tokens == (shared if whole or not is_recurrent else 0)
        assert result.text == alone(uncached, prompt, max_tokens=8).result.text


def test_the_least_recently_used_prefix_gives_way(tiny, make_engine):
    engine = make_engine(tiny, n_ctx=512, cached_prefixes=8)

    def cached(salt, **options):
        return alone(engine, text_of(300, salt), max_tokens=1, **options).result.stats.cached_tokens

    assert [cached(0), cached(1), cached(0), cached(2), cached(0)] == [0, 0, 300, 0, 300]
    assert 0 < cached(1) < 300  # It was trimmed, by no more than was needed.
    for salt in range(3, 12):
        cached(salt, expendable=True)
    assert cached(1) == 300


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.sampled_from("eefrt"), st.integers(0, 99)), max_size=40))
def test_our_count_of_free_cells_is_the_librarys(tiny, operations):
    with Context(tiny, n_ctx=256, n_seq_max=64, n_threads=1) as context:
        pool = KvCache(context)

        def extend(branch, count):
            batch = Batch(count)
            for offset in range(count):
                batch.add(1, branch.length + offset, branch.seq_id, logits=offset == 0)
            context.decode(batch)
            for _ in range(count):
                branch.append(1)

        branches = []
        for operation, number in operations:
            branches = branches or [pool.lease()]
            branch = branches[number % len(branches)]
            if operation == "e":
                extend(branch, 1 + number % 6)
            elif operation == "f":
                branches.append(branch.fork())
            elif operation == "t":
                assert branch.truncate(number % (branch.length + 1))
            else:
                branches.remove(branch)
                branch.release()
        filler = pool.lease()
        extend(filler, pool.free_cells)
        with pytest.raises(CacheFullError):
            extend(filler, 1)


def test_events_join_up_to_the_result(tiny, make_engine):
    run = alone(make_engine(tiny), PROMPT, max_tokens=60, stop=["zzz"], **ENDLESS)
    assert "".join(event.text for event in run.events) == run.result.text
    whole = b"".join(map(tiny.vocab.piece, run.result.token_ids)).decode(errors="replace")
    assert run.result.text == whole
    assert [e.step.token_id for e in run.events if isinstance(e, Token)] == run.result.token_ids


def test_a_request_that_must_wait_evicts_nothing_and_blocks_nobody_once_cancelled(
    tiny, make_engine
):
    engine = make_engine(tiny, parallel=3, cached_prefixes=8)
    alone(engine, text_of(50, 1), max_tokens=1)
    long = Run(engine, text_of(300), "plain", **ENDLESS)
    too_big = Run(engine, text_of(500, 2))
    for _ in range(5):
        engine.step()
    engine.cancel(too_big.job)
    short = Run(engine, text_of(50, 1), "plain", max_tokens=1)
    engine.step()
    assert short.result.stats.cached_tokens == 50
    engine.cancel(long.job)


def test_expendable_prefixes_and_extra_choices_never_push_out_another(tiny, make_engine):
    engine, chat = make_engine(tiny, parallel=4, cached_prefixes=6), text_of(300)
    alone(engine, chat, max_tokens=1)
    for ending in ([1] * 100, [2] * 250, [3] * 250):
        alone(engine, [81] * 150 + ending, max_tokens=1, expendable=True)
    for choice in range(20):
        Run(engine, [9, 9], choice=choice, max_tokens=3, **ENDLESS)
    drain(engine)
    assert alone(engine, chat, max_tokens=1).result.stats.cached_tokens == 300


@pytest.mark.parametrize("threshold", [0.1, 0.3, 0.9])
def test_leaving_the_candidates_unlisted_changes_no_draw(tiny, make_engine, threshold):
    engine, shared = make_engine(tiny), {"confidence_threshold": threshold, "max_tokens": 100}
    listed = alone(engine, PROMPT, **shared, **ENDLESS)
    events = []
    request = replace(listed.job.request, lists_candidates=False)
    engine.submit(engine.prepare(request, events.append))
    drain(engine)
    assert events[-1].result.token_ids == listed.result.token_ids
    assert events[-1].result.stats.rows == listed.result.stats.rows
