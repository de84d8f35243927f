"""The API, with the official client and with bodies shaped as other clients send them."""

import dataclasses
import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support import tiny as tiny_models
from support.serving import assert_error, serving

from entropy_sampler import EntropySampler, Settings
from entropy_sampler.config.presets import BUILT_IN

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
FIXED = {"seed": 1, "max_tokens": 12}


@pytest.fixture(scope="module")
def server(tiny):
    with serving(
        tiny.path, "--ctx-size", 1024, "--top-k", 15, "--alpha", 0.25, "--ignore-eos"
    ) as server:
        yield server
        server.assert_all_returned()


def content(server, **fields):
    return server.post(CHAT, **{"messages": HELLO, **FIXED, **fields})["choices"][0]["message"][
        "content"
    ]


def settings_used(server, **fields):
    return server.post("/completion", prompt="a", n_predict=0, **fields)["generation_settings"]


def test_the_official_client_gets_what_the_python_api_writes(server, tiny):
    with EntropySampler(tiny.path, top_k=15, ignore_eos=True) as sampler:
        expected = sampler.generate("Hello", alpha=0.6, **FIXED)
    arguments = {"model": "gpt-4o", "messages": HELLO, "extra_body": {"alpha": 0.6}, **FIXED}
    reply = server.client.chat.completions.create(**arguments)
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == (expected, 12)
    with server.client.chat.completions.stream(**arguments) as stream:
        assert "".join(e.delta for e in stream if e.type == "content.delta") == expected
    with pytest.raises(openai.BadRequestError, match="alpha"):
        server.client.chat.completions.create(**arguments | {"extra_body": {"alpha": 2}})


def test_replies_fit_the_official_types(server):
    fields = {"messages": HELLO, "n": 2, "logprobs": True, "top_logprobs": 3, **FIXED}
    ChatCompletion.model_validate(server.post(CHAT, **fields), strict=True)
    for chunk in server.stream(CHAT, stream_options={"include_usage": True}, **fields)[:-1]:
        ChatCompletionChunk.model_validate(chunk, strict=True)


def test_choices_differ_share_the_prefill_and_count_the_prompt_once(server):
    before, prompt = server.metrics(), " Choices" * 20
    reply = server.client.completions.create(model="x", prompt=prompt, n=3, **FIXED)
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert len({choice.text for choice in reply.choices}) == 3
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (160, 36)
    assert server.metrics()["cached_tokens_total"] - before["cached_tokens_total"] == 2 * 160


def test_batched_and_token_id_prompts(server):
    def texts(prompt, **fields):
        reply = server.post(COMPLETIONS, prompt=prompt, **FIXED, **fields)
        return [choice["text"] for choice in reply["choices"]]

    expected = texts("AB") + texts("C")
    assert (
        texts(["AB", "C"]) == texts([[65, 66], [67]]) == texts([65, 66]) + texts([67]) == expected
    )
    assert texts(["AB", "C"], n=2)[::2] == expected
    assert texts([65, 66], echo=True) == ["AB" + expected[0]]
    assert server.post("/completion", prompt=[65, "B"], **FIXED)["content"] == expected[0]
    assert [
        r["content"] for r in server.post("/completion", prompt=["AB", [67]], **FIXED)
    ] == expected


def test_text_parts_and_the_developer_role(server):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    loose = [{"role": "developer", "content": "S"}, {"role": "user", "content": parts}]
    strict = [{"role": "system", "content": "S"}, {"role": "user", "content": "Hel\nlo"}]
    assert content(server, messages=loose) == content(server, messages=strict) != content(server)


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({}, 24),
        ({"max_tokens": None}, 24),
        ({"max_tokens": -1}, 24),
        ({"max_tokens": 10**30}, 24),
        ({"max_completion_tokens": 5}, 5),
        ({"max_new_tokens": 0}, 0),
    ],
)
def test_the_limit_on_tokens(server, fields, count):
    reply = server.post(COMPLETIONS, prompt=[65] * 1000, **fields)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (
        count,
        "length",
    )


@pytest.mark.parametrize("seed", [None, -1])
def test_a_fresh_seed_is_reported_back(server, seed):
    first, second = (server.post(CHAT, messages=HELLO, max_tokens=12, seed=seed) for _ in range(2))
    assert first["seed"] != second["seed"]
    assert content(server, seed=first["seed"]) == first["choices"][0]["message"]["content"]


def test_a_field_wins_over_the_named_preset_which_wins_over_the_flags(server):
    def chosen(**fields):
        used = settings_used(server, **fields)
        return used["alpha"], used["top_k"], used["min_p"]

    assert chosen() == chosen(model="anything", alpha=None) == (0.25, 15, 0.05)
    assert chosen(model="article", alpha=None) == (0, 15, 0)
    assert chosen(model="plain", top_k=3) == (-1, 3, 0.05)
    assert chosen(model="plain", alpha=1) == (1, 15, 0.05)
    names = [model.id for model in server.client.models.list()]
    assert names == ["tiny", *BUILT_IN]
    assert server.client.models.retrieve("wave").id == "wave"


def test_every_setting_is_a_request_field(server):
    special = {"stop": ["a"], "logit_bias": {"5": 1.0}, "exhaustive": True, "ignore_eos": False}
    numbers = [field for field in dataclasses.fields(Settings) if "ge" in field.metadata]
    given = {field.name: field.metadata["le"] for field in numbers} | special | {"max_tokens": 0}
    given |= {"samplers": ["xtc"], "dry_sequence_breakers": ["!"], "strategy": "entropix"}
    given |= {"think_text": "Hm", "go_back": True, "banned_strings": ["b"], "json_schema": ""}
    given |= {"grammar": 'root ::= "a"'}
    given |= {"context_shift": True, "token_healing": "any", "loop_guard": False}
    given |= {"negative_prompt": "No", "style": "Plain", "earlier_texts": ["Once"]}
    given |= {"plain_reasoning": False, "direction": "Run", "future_score": "entropy"}
    given |= {"contrast_manuscript": False, "notes": "Ann", "recall": True, "rewrite": "So"}
    assert settings_used(server, **given) == given | {"n_predict": 0}


@pytest.mark.parametrize("options", [None, {"include_usage": False}, {"include_usage": True}])
@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_a_usage_chunk_comes_only_when_asked_for(server, route, options):
    chunks = server.stream(route, messages=HELLO, prompt="a", stream_options=options, **FIXED)[:-1]
    with_usage = [chunk for chunk in chunks if chunk.get("usage") or not chunk["choices"]]
    assert with_usage == (chunks[-1:] if options == {"include_usage": True} else [])
    assert all(chunk["usage"]["completion_tokens"] == 12 for chunk in with_usage)


@pytest.mark.parametrize("bias", [{"65": 100}, [[65, 100]], [["A", 100], [66, False]], {"A": 99}])
def test_logit_bias_in_each_clients_form(server, bias):
    assert content(server, logit_bias=bias) == "A" * 12


def test_false_bans_a_token(server):
    assert settings_used(server, logit_bias=[[7, False], [8, 0]])["logit_bias"] == {
        "7": -100,
        "8": 0,
    }


def test_steps_come_on_request(server):
    assert "steps" not in server.post(CHAT, messages=HELLO, **FIXED)["choices"][0]
    fields = {"messages": HELLO, "prompt": "a", "return_steps": True, "model": "article", **FIXED}
    for reply in (server.post(CHAT, **fields)["choices"][0], server.post("/completion", **fields)):
        assert len(reply["steps"]) == 12
        for step in reply["steps"]:
            (chosen,) = (c for c in step["candidates"] if c["id"] == step["token_id"])
            assert 0 < chosen["p"] < 1
            assert 0 < chosen["future_entropy"] < 1


def test_sillytavern_in_llama_cpp_mode(server):
    assert server.get("/props").json()["chat_template"] == tiny_models.TEMPLATE
    assert server.get("/props").json()["default_generation_settings"]["n_ctx"] == 1024
    assert server.post("/tokenize", content="A b") == {"tokens": [65, 260]}
    body = {
        "prompt": "Narrator: The door",
        **dict.fromkeys(["n_predict", "max_tokens", "max_new_tokens"], 9),
        **dict.fromkeys(["repeat_penalty", "repetition_penalty", "rep_pen"], 1.1),
        **dict.fromkeys(["stop", "stopping_strings"], ("\nUser:", "</s>")),
        "banned_strings": ["shivers down"],
        "top_k": 0,
        "seed": -1,
        "grammar": "",
        "json_schema": None,
        "samplers": ["dry", "top_k", "tfs_z", "typical_p", "top_p", "min_p", "xtc", "temperature"],
        "cache_prompt": True,
        "n_probs": 10,
        "dry_sequence_breakers": '["\\n", ":"]',
        "logit_bias": [[65, False], [66, 1.5]],
        "api_type": "llamacpp",
        "truncation_length": 8192,
    }
    *tokens, last = server.stream("/completion", **body)
    assert (len(tokens), last["stop"], last["index"]) == (9, True, 0)
    for event in tokens:
        (entry,) = event["completion_probabilities"]
        assert (event["index"], event["stop"], len(entry["top_logprobs"])) == (0, False, 10)
        assert not {"message", "detail", "error"} & set(event)


def test_mikupad(server):
    body = {"prompt": [65] * 1010, "n_predict": -1, "n_probs": 10, "post_sampling_probs": True}
    reply = server.post("/completion", banned_tokens=["x"], top_k=5, temperature=0.5, **body)
    entries = reply["completion_probabilities"]
    assert ("".join(entry["token"] for entry in entries), len(entries)) == (reply["content"], 14)
    for entry in entries:
        assert sum(top["prob"] for top in entry["top_probs"]) == pytest.approx(1)
        assert entry["prob"] in [top["prob"] for top in entry["top_probs"]]
    tokens = server.post("/tokenize", content="é<|im_end|>", with_pieces=True)["tokens"]
    assert [token["piece"] for token in tokens] == [[0xC3], [0xA9], "<|im_end|>"]
    assert server.post("/detokenize", tokens=[t["id"] for t in tokens]) == {
        "content": "é<|im_end|>"
    }


def test_open_webuis_background_requests_do_not_evict_the_chat(server):
    chat = [{"role": "user", "content": "W" * 500}]
    first = server.post(CHAT, messages=chat, max_tokens=4, alpha=0.5)["usage"]["prompt_tokens"]
    for task in range(40):
        title = [{"role": "user", "content": f"### Task:\n{task} Generate a title. {'W' * 450}"}]
        server.post(CHAT, messages=title, max_tokens=2, stream=False)
    chat += [{"role": "assistant", "content": "Yes"}, *HELLO]
    usage = server.post(CHAT, messages=chat, max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= first


def test_cache_prompt_false_prefills_the_prompt_again(server):
    def cached(**fields):
        return server.post("/completion", prompt="Q" * 50, n_predict=1, **fields)["tokens_cached"]

    assert [cached(), cached(), cached(cache_prompt=False)] == [0, 50, 0]


def test_lm_evaluation_harness_gets_the_models_log_likelihoods(server):
    prompts = [[33 + (i * i) % 90 for i in range(length)] for length in (150, 7)]
    body = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0, "seed": 1234}
    server.post(COMPLETIONS, prompt=prompts, max_tokens=1)  # A cached prompt is still scored.
    for prompt, choice in zip(
        prompts, server.post(COMPLETIONS, prompt=prompts, **body)["choices"], strict=True
    ):
        scores, tops = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
        assert (len(scores), scores[0]) == (len(prompt) + 1, None)
        for position in {1, 5, 128, 129, 149} & set(range(len(prompt))):
            row = tiny_models.forward(prompt[:position], 10_000 ** -(np.arange(8) / 8))
            row -= math.log(np.exp(row).sum())
            assert scores[position] == pytest.approx(row[prompt[position]], abs=1e-3)
            assert max(tops[position].values()) == pytest.approx(row.max(), abs=1e-3)


def test_logprobs_under_look_ahead_are_those_of_the_row_before_the_forks(server):
    reply = server.post(
        "/completion", prompt="AB", n_probs=1, return_steps=True, ignore_eos=False, **FIXED
    )
    for entry, step in zip(reply["completion_probabilities"], reply["steps"], strict=True):
        (chosen,) = (c for c in step["candidates"] if c["id"] == entry["id"])
        assert math.exp(entry["logprob"]) == pytest.approx(chosen["p"], rel=1e-4)


@pytest.mark.parametrize(
    ("fields", "phrases"),
    [
        ({"tools": [{"type": "function"}]}, ["tools.0"]),
        ({"tool_choice": "required"}, ["tool_choice", "tools"]),
        ({"functions": [{"name": "f"}]}, ["functions", "not supported"]),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, ["image_url"]),
        ({"modalities": ["text", "audio"]}, ["audio", "not supported"]),
        ({"response_format": {"type": "json_schema"}}, ["json_schema.schema"]),
        ({"grammar": "root ::= x"}, ["line 1, column 10"]),
        ({"dry_sequence_breakers": "["}, ["dry_sequence_breakers"]),
        ({"messages": []}, ["messages"]),
        ({"messages": [{"role": "king"}]}, ["messages.0.role"]),
        ({"messages": [{"role": "user", "name": 1}]}, ["messages.0.name:"]),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"function": {}}]}]},
            ["messages.0.tool_calls.0.function.name: Field required"],
        ),
        ({"messages": [{"role": "user", "content": "X" * 2000}]}, ["2019 tokens", "1024"]),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, ["surrogate"]),
        ({"temperature": -1}, ["temperature", "0 to 100"]),
        ({"n": 129}, ["n", "128"]),
        ({"stop": ["a"] * 257}, ["stop", "256"]),
        ({"stop": "a" * 1025}, ["stop", "1024"]),
        ({"logit_bias": {"320": 1}}, ["0 to 319"]),
        ({"top_logprobs": 21}, ["top_logprobs", "20"]),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_a_400_that_says_why(server, fields, phrases, stream):
    assert_error(server.send(CHAT, {"messages": HELLO, "stream": stream, **fields}), 400, *phrases)


@pytest.mark.parametrize("prompt", ["", [], [[]], [320], [-1], [2**70], [True], 5, ["a"] * 129])
@pytest.mark.parametrize("route", [COMPLETIONS, "/completion"])
def test_a_bad_prompt_is_a_400(server, route, prompt):
    assert_error(server.send(route, {"prompt": prompt}), 400)


def test_what_is_harmless_is_ignored(server):
    foreign = {"tools": [], "user": "u", "response_format": {"type": "text"}, "nested": [[{}]]}
    files = {"chat_template": "{{ 1 / 0 }}", "prompt_file": "/etc/passwd", "lib": "x"}
    assert content(server, **foreign, **files) == content(server)


def test_bodies_past_the_limits(server):
    def nested(depth):
        return f'{{"content": "a", "x": {"[" * (depth - 1)}{"]" * (depth - 1)}}}'

    assert server.send("/tokenize", data=nested(200)).status_code == 200
    assert_error(server.send("/tokenize", data=nested(202)), 400, "200")
    assert_error(server.send("/tokenize", data="[" * 1_000_000), 400, "nested")
    assert_error(server.send("/tokenize", data=b" " * (8 * 2**20 + 1)), 413, "8 MiB")
    assert_error(server.send("/tokenize", data=(b" " * 2**20 for _ in range(9))), 413, "8 MiB")
    for data in (
        b"",
        b"[]",
        b"\xff",
        b'{"prompt": "a", "alpha": NaN}',
        b'{"prompt": "a", "top_p": 1e999}',
    ):
        assert_error(server.send("/completion", data=data), 400)
    assert_error(server.send("/detokenize", {"tokens": [320]}), 400, "320")
    assert_error(server.get("/v1/embeddings"), 404)
    assert_error(server.get(CHAT), 405)


def test_concurrent_requests_give_the_texts_that_they_give_alone(smol):
    prompts = ["Name a colour.", "Write a line about rain.", "Say hello.", "Tell me of ships."]
    with serving(smol.path, "-c", 512) as server, ThreadPoolExecutor(4) as threads:

        def ask(prompt, **fields):
            return content(server, messages=[{"role": "user", "content": prompt}], **fields)

        together = list(threads.map(ask, prompts))
        assert together == [ask(prompt, cache_prompt=False) for prompt in prompts]
        assert len(set(together)) == 4


def test_schemathesis_finds_no_fault(tiny, tmp_path):
    checks = "not_a_server_error,response_schema_conformance"
    with serving(tiny.path, "-c", 24, "--max-queue", 1000) as server:
        schema = json.loads(server.get("/openapi.json").text)
        body = schema["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]
        assert {"alpha", "messages"} <= set(body["schema"]["properties"])
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += [
            "--checks",
            checks,
            "--seed",
            "1",
            "--max-examples",
            "25",
            "--phases",
            "fuzzing",
        ]
        command += ["--suppress-health-check", "all", "--generation-database", "none"]
        outcome = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert outcome.returncode == 0, outcome.stdout + outcome.stderr
        assert server.metrics()['requests_total{route="/completion",status="400"}'] > 0
        server.assert_all_returned()


def test_scoring_needs_room_for_the_reply_that_scorers_drop(server):
    body = {"prompt": [65] * 1024, "echo": True, "logprobs": 1}
    assert_error(server.send(COMPLETIONS, {**body, "max_tokens": 1}), 400, "1024 + 1")
    assert server.send(COMPLETIONS, {**body, "max_tokens": 0}).ok
    assert (
        server.post(COMPLETIONS, prompt="a", logprobs=False, **FIXED)["choices"][0]["logprobs"]
        is None
    )


def test_clients_spellings_of_the_toolbox(server):
    used = settings_used(
        server,
        rep_pen=1.2,
        tfs=0.9,
        typical=0.8,
        typical_p=0.7,
        mirostat_mode=2,
        dry_sequence_breakers='["\\n"]',
        banned_strings=["a"],
        banned_tokens=["b", 9],
        samplers=["Top-K", "smoothing", "temp"],
        json_schema={},
    )
    names = "repeat_penalty tfs_z typical_p mirostat dry_sequence_breakers"
    names += " banned_strings samplers json_schema"
    expected = [1.2, 0.9, 0.7, 2, ["\n"], ["a", "b"], ["top_k", "temperature"], ""]
    assert [used[name] for name in names.split()] == expected
    assert used["logit_bias"] == {"9": -100}


@pytest.mark.parametrize("strict", [False, True])
def test_a_schema_that_cannot_be_enforced_is_refused(server, strict):
    named = {"name": "n", "schema": {"type": "array", "uniqueItems": True}, "strict": strict}
    body = {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": named}}
    assert_error(server.send(CHAT, body), 400, "uniqueItems")


def test_the_official_client_parses_a_structured_reply(server):
    class Verdict(pydantic.BaseModel):
        mood: Literal["grim", "gay"]
        haunted: bool

    chat = server.client.chat.completions
    reply = chat.parse(model="x", messages=HELLO, response_format=Verdict, n=3)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Verdict] * 3
    assert content(server, response_format={"type": "json_object"}).startswith("{")
