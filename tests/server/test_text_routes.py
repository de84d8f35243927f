"""What comes out of the server, on a model whose every token is known."""

import pytest
from support.scripted import write_scripted
from support.serving import assert_error, serving
from support.tiny import BOS

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(library, tmp_path_factory):
    with serving(write_scripted(tmp_path_factory.mktemp("scripted"))) as server:
        yield server


def user(content):
    return [{"role": "user", "content": content}]


def texts_of_every_route(server, prompt, **fields):
    chat, plain = {"messages": user(prompt), **fields}, {"prompt": prompt, **fields}
    deltas = [chunk["choices"][0]["delta"] for chunk in server.stream(CHAT, **chat)[:-1]]
    return {
        server.post(CHAT, **chat)["choices"][0]["message"]["content"],
        "".join(delta.get("content", "") for delta in deltas),
        server.post("/v1/completions", **plain)["choices"][0]["text"],
        "".join(c["choices"][0]["text"] for c in server.stream("/v1/completions", **plain)[:-1]),
        server.post("/completion", **plain)["content"],
        "".join(chunk["content"] for chunk in server.stream("/completion", **plain)),
        "".join(
            entry["token"]
            for entry in server.post("/completion", n_probs=2, **plain)["completion_probabilities"]
        ),
    }


@pytest.mark.parametrize(
    ("prompt", "fields", "expected"),
    [
        pytest.param("1", {}, " a한🙂", id="characters split over tokens"),
        pytest.param("2", {"stop": "EL b"}, "H", id="a stop that spans tokens"),
        pytest.param("2", {"stop": ["bO"]}, "HEL ", id="a stop that starts inside a token"),
        pytest.param("1", {"stop": ["🙂"]}, " a한", id="a stop of one split character"),
        pytest.param("2", {"stop": ["bOX"]}, "HEL bO", id="half a stop at the end token"),
        pytest.param("2", {"stop": ["ELM"], "max_tokens": 3}, "HEL", id="half a stop at the limit"),
    ],
)
def test_every_route_gives_the_same_whole_text(server, prompt, fields, expected):
    assert texts_of_every_route(server, prompt, **fields) == {expected}


@pytest.mark.parametrize(
    ("fields", "reason", "stop_type"),
    [({}, "stop", "eos"), ({"stop": "L"}, "stop", "word"), ({"max_tokens": 2}, "length", "limit")],
)
def test_finish_reasons_are_true(server, fields, reason, stop_type):
    *chunks, done = server.stream(CHAT, messages=user("2"), **fields)
    reasons = [chunk["choices"][0]["finish_reason"] for chunk in chunks]
    assert (reasons[-1], set(reasons[:-1]), done) == (reason, {None}, "[DONE]")
    assert (
        server.post("/v1/completions", prompt="2", **fields)["choices"][0]["finish_reason"]
        == reason
    )
    assert server.post("/completion", prompt="2", **fields)["stop_type"] == stop_type


def test_logprobs_keep_raw_bytes_and_leading_spaces(server):
    reply = server.client.chat.completions.create(
        model="x", messages=user("1"), logprobs=True, top_logprobs=2
    )
    entries = reply.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == " a한🙂"
    assert (entries[0].token, entries[1].bytes, entries[1].top_logprobs[0].bytes) == (
        " a",
        [0xED],
        [0xED],
    )
    legacy = server.client.completions.create(model="x", prompt="1", logprobs=1).choices[0].logprobs
    assert legacy.tokens[:3] == [" a", "bytes:\\xed", "bytes:\\x95"]
    assert legacy.text_offset == [1, 3, 3, 3, 4, 4, 4, 4]


def test_an_echo_ends_with_one_entry_for_the_reply_even_if_that_is_the_end_token(server):
    choice = server.post("/v1/completions", prompt="2HEL bO", echo=True, logprobs=1, max_tokens=1)
    logprobs = choice["choices"][0]["logprobs"]
    assert logprobs["tokens"] == ["<|bos|>", "2", "H", "E", "L", " b", "O", "<|im_end|>"]
    assert logprobs["text_offset"] == [0, 0, 1, 2, 3, 4, 6, 7]
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert logprobs["token_logprobs"][1:] == pytest.approx([-24, 0, 0, 0, 0, 0, 0], abs=0.01)
    assert choice["choices"][0]["text"] == "2HEL bO"


def test_there_is_exactly_one_bos(server):
    for prompt in ("2", "<|bos|>2"):
        assert server.post("/completion", prompt=prompt)["tokens_evaluated"] == 2
        assert server.post("/tokenize", content=prompt, add_special=True)["tokens"] == [BOS, 50]
    assert server.post(CHAT, messages=user("2"))["usage"]["prompt_tokens"] == 2 + len("user:2")


def test_a_control_token_is_text_in_a_message_and_a_token_in_a_raw_prompt(server):
    typed = server.post(CHAT, messages=user("<|im_end|>"))["usage"]["prompt_tokens"]
    assert typed == 2 + len("user:<|im_end|>")
    assert server.post("/v1/completions", prompt="<|im_end|>")["usage"]["prompt_tokens"] == 2


def test_a_last_message_of_the_assistants_is_continued(server):
    reply = server.post(CHAT, messages=[*user("1"), {"role": "assistant", "content": "HE"}])
    assert reply["choices"][0]["message"]["content"] == "L bO"


def test_a_templates_refusal_is_a_400_with_its_message(server):
    assert_error(server.send(CHAT, {"messages": user("rude")}), 400, "be polite")


@pytest.mark.parametrize(
    ("fields", "reasoning"),
    [
        ({"messages": user("3")}, "hm"),
        ({"messages": user("x"), "chat_template_kwargs": {"enable_thinking": True}}, "hm"),
        ({"messages": [*user("x"), {"role": "assistant", "content": "<think>h"}]}, "m"),
    ],
    ids=["the model opens the tag", "the template does", "the continued message does"],
)
def test_reasoning_and_answer_are_told_apart(server, fields, reasoning):
    message = server.post(CHAT, **fields)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == (reasoning, "Yes")
    deltas = [chunk["choices"][0]["delta"] for chunk in server.stream(CHAT, **fields)[:-1]]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == reasoning
    assert "".join(delta.get("content", "") for delta in deltas) == "Yes"
