"""One request cannot take the server from the others."""

import asyncio
import json
import random
import threading
import time

import pytest
from support.driving import Run, drain
from support.serving import assert_error, events_of, serving

from entropy_sampler.service.threads import ClientLeftError, SideThreads, while_connected

ROUTE = "/v1/completions"
ENDLESS = {"ignore_eos": True, "max_tokens": 40}
LISTING = {"prompt": "a", "ignore_eos": True, "return_steps": True, "model": "plain"}
LISTING |= {"top_k": 256, "min_p": 0, "loop_guard": False}


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny.path, "-t", 1) as started:
        yield started
        started.assert_all_returned()


def test_owners_share_the_places_and_a_paused_text_is_unchanged(tiny, make_engine):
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


def test_large_work_is_not_begun_for_a_client_that_has_left():
    threads, gate, done = SideThreads(), threading.Event(), []

    async def has_left():
        return {"type": "http.disconnect"}

    async def scenario():
        first = asyncio.create_task(threads.run(gate.wait, is_large=True))
        with pytest.raises(ClientLeftError):
            await while_connected(has_left, threads.run(lambda: done.append(1), is_large=True))
        await threads.run(lambda: done.append(2), is_large=False)
        gate.set()
        await first
        await threads.run(lambda: done.append(3), is_large=True)

    asyncio.run(scenario())
    threads.stop()
    assert done == [2, 3]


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
