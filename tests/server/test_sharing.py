"""One request cannot take the server from the others."""

import asyncio
import json
import random
import threading
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.driving import Run, alone, drain, posix_only
from support.serving import assert_error, events_of, serving

from entropy_sampler.engine import throttle as pacing
from entropy_sampler.grammar.constraint import Constraint
from entropy_sampler.provision import machine
from entropy_sampler.server import bodies
from entropy_sampler.server.threads import ClientLeftError, RequestThreads, while_connected
from entropy_sampler.server.worker import Worker
from llama_capi import vocab as vocab_module

ROUTE = "/v1/completions"
LARGE = 100_000
ENDLESS = {"ignore_eos": True, "max_tokens": 40}
LISTING = {"prompt": "a", "ignore_eos": True, "return_steps": True, "model": "plain"}
LISTING |= {"top_k": 256, "min_p": 0, "loop_guard": False}


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny.path, "-t", 1) as started:
        yield started
        started.assert_all_returned()


def test_owners_share_the_slots_and_a_preempted_job_is_unchanged(tiny, make_engine):
    def start(engine, owner, count):
        return [Run(engine, [97], owner=owner, choice=n, **ENDLESS) for n in range(count)]

    def places():
        return sorted(job.request.owner for job in engine.running)

    engine = make_engine(tiny, parallel=4)
    many = start(engine, "many", 12)
    for _ in range(10):
        engine.step()
    assert places() == ["many"] * 4
    start(engine, "one", 1)
    engine.step()
    assert places() == ["many", "many", "many", "one"]
    start(engine, "some", 5), start(engine, "last", 1), start(engine, "late", 1)
    engine.step()
    assert places() == ["last", "many", "one", "some"]
    drain(engine)
    alone = start(engine, None, 12)
    drain(engine)
    assert [run.result.token_ids for run in many] == [run.result.token_ids for run in alone]


@pytest.fixture
def slow_masks(monkeypatch):
    """By this clock every mask takes a second, and nothing else takes any time."""
    clock, allowed = SimpleNamespace(masks=0), Constraint.allowed

    def counted(constraint):
        clock.masks += 1
        return allowed(constraint)

    monkeypatch.setattr(Constraint, "allowed", counted)
    monkeypatch.setattr(pacing, "time", SimpleNamespace(thread_time=lambda: clock.masks))
    monkeypatch.setattr(pacing.Throttle, "note_decode", repaid_in_eighths)
    return clock


def repaid_in_eighths(self, _seconds, note=pacing.Throttle.note_decode):
    note(self, 1 / 8)


SLOW = ENDLESS | {"preset": "plain", "grammar": "root ::= [a-z]+"}


@pytest.mark.parametrize(("owner", "masks"), [("other", range(4, 8)), ("slow", range(39, 42))])
def test_a_slow_job_gives_way_to_other_owners_and_is_unchanged(
    tiny, make_engine, slow_masks, owner, masks
):
    engine = make_engine(tiny, parallel=2)
    slow = Run(engine, [97], owner="slow", **SLOW)
    quick = Run(engine, [98], "plain", owner=owner, **ENDLESS)
    while engine.has_work and len(quick.steps) < 40:
        engine.step()
    assert slow_masks.masks in masks
    drain(engine)
    assert slow.result.token_ids == alone(engine, [97], **SLOW).result.token_ids


def test_slow_jobs_with_a_cached_prompt_are_admitted_one_at_a_time(tiny, make_engine, slow_masks):
    engine = make_engine(tiny, parallel=8, cached_prefixes=2)
    alone(engine, [97], "plain", max_tokens=1)
    Run(engine, [98], "plain", owner="quick", **ENDLESS)
    slow = [Run(engine, [97], owner=number, **SLOW | {"max_tokens": 1}) for number in range(7)]
    engine.step()
    assert slow_masks.masks == 1
    drain(engine)
    assert [len(run.result.token_ids) for run in slow] == [1] * 7


@pytest.mark.parametrize(("cores", "threads"), [(2, [2, 1, 2]), (3, [2, 2, 2])])
def test_the_engine_spares_a_core_only_while_it_is_wanted(
    tiny, make_engine, monkeypatch, cores, threads
):
    monkeypatch.setattr(machine, "usable_cores", lambda: cores)
    engine, is_wanted, seen = make_engine(tiny), [], []
    engine.context.set_threads(2)
    worker = Worker(engine, 0, lambda: is_wanted[-1])
    for wanted in (False, True, False):
        is_wanted.append(wanted)
        worker._choose_threads()
        seen.append(engine.context.n_threads)
    assert seen == threads


def test_a_short_request_does_not_wait_for_anothers_choices(server):
    with server.start_request(ROUTE, prompt="a", n=128, max_tokens=400, ignore_eos=True):
        server.wait_for(running=8)
        server.post(ROUTE, prompt="b", max_tokens=2)
        assert server.metrics()["queued"] > 100


def test_listed_candidates_are_bounded_unless_they_are_read_as_they_come(server):
    body = LISTING | {"n": 8, "max_tokens": 500}
    assert_error(server.send(ROUTE, body), 400, "1,000,000 candidates")
    response = server.send(ROUTE, body | {"stream": True})
    assert response.text.endswith("data: [DONE]\n\n")
    scored = {"prompt": [[97] * 500] * 128, "echo": True, "logprobs": 20, "max_tokens": 1}
    assert_error(server.send(ROUTE, scored), 400, "1,000,000 candidates")


def test_a_reply_that_is_sent_in_slices_is_the_streams(server):
    body = LISTING | {"max_tokens": 60, "seed": 1, "cache_prompt": False}
    chunks = events_of(server.send(ROUTE, body | {"stream": True}))[:-1]
    streamed = [step for chunk in chunks for step in chunk["choices"][0]["steps"]]
    whole = server.post(ROUTE, **body)["choices"][0]["steps"]
    assert [(s["token_id"], len(s["candidates"])) for s in whole] == [
        (s["token_id"], 256) for s in streamed
    ]
    entries = server.post("/tokenize", content="é~" * 9000, with_pieces=True)["tokens"]
    assert [entry["piece"] for entry in entries] == [[195], [169], "~"] * 9000


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"logit_bias": {"word " * 20_001: 1}}, "100,000 characters"),
        ({"logit_bias": [["", 1]] * 100_001}, "100,000 characters"),
        ({"dry_sequence_breakers": ["a"] * 257}, "256"),
        ({"dry_sequence_breakers": json.dumps(["a"] * 257)}, "256"),
    ],
)
def test_text_for_biases_and_breakers_has_a_limit(server, fields, limit):
    assert_error(server.send(ROUTE, {"prompt": "a", **fields}), 400, limit)


@pytest.mark.parametrize("parse_special", [True, False])
def test_a_text_that_is_cut_at_special_tokens_has_the_tokens_of_the_whole(smol, parse_special):
    chance, vocab = random.Random(0), smol.vocab
    words = ["<|im_end|>", "<|im_start|>", "<|im_", "a", " ", "  ", "\n", "word", "12"]
    text = "".join(chance.choices(words, k=12_000))
    whole = [token for some in vocab._tokenize(text, parse_special) for token in some]
    assert vocab.tokenize(text, parse_special=parse_special) == whole
    assert len([*vocab._split_before_special_tokens(text, True)]) > len(text) // 9000


def test_more_control_tokens_than_the_context_holds_are_refused_untokenized(server):
    response = server.send(ROUTE, {"prompt": "<|im_end|>a " * 40_000})
    assert_error(response, 400, "480000 characters, at least 4097 tokens")


def test_large_work_is_not_begun_for_a_client_that_has_left():
    threads, gate, done = RequestThreads(lambda: False), threading.Event(), []

    async def has_left():
        return {"type": "http.disconnect"}

    async def scenario():
        first = asyncio.create_task(threads.run(gate.wait, LARGE))
        with pytest.raises(ClientLeftError):
            await while_connected(has_left, threads.run(lambda: done.append(1), LARGE))
        await threads.run(lambda: done.append(2))
        gate.set()
        await first
        await threads.run(lambda: done.append(3), LARGE)

    asyncio.run(scenario())
    threads.stop()
    assert done == [2, 3]


def test_smaller_work_goes_ahead_of_larger_that_has_not_waited_long():
    threads, has_begun, gate = RequestThreads(lambda: True), threading.Event(), threading.Event()
    done = []

    def start(name, size, waited=0):
        running = threads.run(lambda: done.append(name), size, time.monotonic() - waited)
        return asyncio.create_task(running)

    async def scenario():
        first = asyncio.create_task(threads.run(lambda: has_begun.set() or gate.wait(), LARGE))
        await asyncio.to_thread(has_begun.wait)
        rest = start("huge", 80 * LARGE), start("large", LARGE), start("old", 80 * LARGE, 600)
        await asyncio.sleep(0)
        gate.set()
        await asyncio.gather(first, *rest)
        with pytest.raises(ZeroDivisionError):
            await threads.run(lambda: 1 / 0, LARGE)

    asyncio.run(scenario())
    threads.stop()
    assert done == ["old", "large", "huge"]


AWKWARD = st.text('\\"[{a', max_size=6)
JSON_VALUES = st.recursive(
    AWKWARD | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(AWKWARD, inner)
)


@given(JSON_VALUES, st.integers(1, 9))
def test_items_are_counted_wherever_a_body_is_sliced(value, size):
    def items(node):
        if isinstance(node, dict):
            return 1 + len(node) + sum(map(items, node.values()))
        return 1 + sum(map(items, node)) if isinstance(node, list) else isinstance(node, str)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "_SLICE_BYTES", size)
        assert bodies.count_items(json.dumps(value).encode()) == items(value)


def test_a_body_may_not_hold_endless_items_but_its_text_may_look_like_them(server):
    assert_error(server.send("/tokenize", {"unused": [[]] * 400_000}), 400, "400,000 strings")
    assert server.post("/tokenize", content="a", unused='["", {}] ' * 400_000)["tokens"] == [97]
    server.post(ROUTE, prompt="a", max_tokens=1, logit_bias=[[97, 1]] * 300_000)


@pytest.mark.parametrize("start", [0, 61_440, 61_441, 65_535, 65_536, 65_537])
@pytest.mark.parametrize("length", [4095, 4096, 4097, 140_000])
def test_a_long_run_is_found_once_across_the_parts_of_a_scan(start, length):
    text = ("a " * 40_000)[80_000 - start :] + "x" * length + " y"
    found = [run.span() for run in vocab_module._long_runs(text)]
    assert found == [(start, start + length)] * (length >= 4096)


@posix_only
def test_sigterm_while_prompts_are_tokenized_is_a_clean_exit(smol):
    with serving(smol.path, "--fork-width", 1) as server:
        for _ in range(3):
            with server.start_request("/tokenize", content="a b " * 2_000_000):
                time.sleep(0.3)
        assert server.stop() == 0


def test_a_repeatable_server_gives_a_seed_the_same_logits_whatever_it_did_before(smol):
    body = {"prompt": "The harbour was", "seed": 3, "max_tokens": 12, "logprobs": 2}
    with serving(smol.path, "--repeatable", "-t", 1) as server:
        fresh = server.post(ROUTE, **body)["choices"]
        server.post(ROUTE, prompt="The harbour was quiet. " * 9, n=3, max_tokens=9, alpha=0.5)
        with server.start_request(ROUTE, prompt="Once", max_tokens=9):
            assert server.post(ROUTE, **body)["choices"] == fresh
