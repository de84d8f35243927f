"""Long prompts, healing, suffixes and the causes of an ending, through every route."""

import pytest
from support.serving import assert_error, serving

CHAT, PLAIN, NATIVE = "/v1/chat/completions", "/v1/completions", "/completion"
LONG = "One more sentence. " * 60
SENTENCES = {"grammar": 'root ::= ([a-z]{2,5} ".")+', "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny.path, "-c", 256) as server:
        yield server
        server.assert_all_returned()


def body_for(route, text):
    return {"messages": [{"role": "user", "content": text}]} if route == CHAT else {"prompt": text}


@pytest.mark.parametrize("route", [CHAT, PLAIN, NATIVE])
@pytest.mark.parametrize(
    ("cause", "fields"),
    [
        ("end", {"logit_bias": {"258": 100}}),
        ("stop_string", {"grammar": 'root ::= "abc"', "stop": "b"}),
        ("max_tokens", {"max_tokens": 2, "ignore_eos": True}),
        ("context", {"ignore_eos": True}),
        ("grammar", {"grammar": 'root ::= "abc"'}),
        ("stuck", {"grammar": 'root ::= "abc"', "banned_strings": ["ab"]}),
    ],
)
def test_every_reply_says_why_it_ended(server, route, cause, fields):
    body = body_for(route, "Hi") | fields
    whole, last = server.post(route, **body), server.stream(route, **body)[-1 - (route != NATIVE)]
    for reply in (whole, last):
        assert (reply if route == NATIVE else reply["choices"][0])["finish_cause"] == cause


@pytest.mark.parametrize("route", [CHAT, PLAIN, NATIVE])
def test_a_long_prompt_is_refused_unless_it_may_be_cut(server, route):
    assert_error(server.send(route, body_for(route, LONG)), 400, "context_shift")
    fields = {"context_shift": True, "max_tokens": 600, "ignore_eos": True, "n_keep": 5}
    reply = server.post(route, **body_for(route, LONG.strip()), **fields)  # No token is healed.
    if route == NATIVE:
        assert (reply["truncated"], reply["tokens_predicted"]) == (True, 600)
    else:
        assert reply["usage"]["completion_tokens"] == 600


def test_a_scored_prompt_is_never_cut_or_healed(server):
    scored = {"echo": True, "logprobs": 1, "max_tokens": 1, "context_shift": True}
    assert_error(server.send(PLAIN, {"prompt": LONG, **scored}), 400, "scored is never cut")
    (choice,) = server.post(PLAIN, prompt="Hi ", token_healing=True, **scored)["choices"]
    assert choice["logprobs"]["tokens"][:3] == ["H", "i", " "]


def test_a_healed_space_is_in_no_part_of_the_reply(server):
    fields = {"prompt": "Hi ", "max_tokens": 1, "logit_bias": {"32": -100}, "seed": 1}
    (choice,) = server.post(PLAIN, logprobs=5, return_steps=True, **fields)["choices"]
    assert choice["text"].isalpha()
    assert choice["logprobs"]["tokens"] == [choice["text"]]
    assert " " not in "".join(choice["logprobs"]["top_logprobs"][0])
    assert " " not in "".join(c["text"] for c in choice["steps"][0]["candidates"])
    assert server.post(PLAIN, echo=True, **fields)["choices"][0]["text"] == f"Hi {choice['text']}"
    (entry,) = server.post(NATIVE, n_probs=5, **fields)["completion_probabilities"]
    assert bytes(entry["bytes"]).decode() == entry["token"] == choice["text"]


def test_the_routes_agree_on_the_text_before_a_suffix(server):
    reply = server.client.completions.create(
        model="any", prompt="Once", suffix="The end.", extra_body=SENTENCES, max_tokens=60
    )
    fields = {"input_prefix": "On", "prompt": "ce", "input_suffix": "The end.", "n_predict": 60}
    assert reply.choices[0].text == server.post("/infill", **fields, **SENTENCES)["content"]
    assert reply.choices[0].text.endswith(".")
    extra = {"input_extra": [{"filename": "notes", "text": LONG}]}
    assert server.post("/infill", **fields, **extra, **SENTENCES)["truncated"]
    assert_error(server.send("/infill", {"input_prefix": "On"}), 400, "input_suffix")


def test_a_trimmed_chat_is_reused_on_request(server):
    turns = [{"role": ("user", "assistant")[n % 2], "content": f"Turn {n}!"} for n in range(13)]

    def share_reused(messages):
        usage = server.post(CHAT, messages=messages, max_tokens=1, n_cache_reuse=16)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]

    assert share_reused(turns[:11]) < 0.2
    assert share_reused(turns[2:]) > 0.8
