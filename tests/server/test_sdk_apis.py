"""The Responses and Messages APIs, and the chat API's newer tools, through their own SDKs."""

import json

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from support.scripted import write_speaker
from support.serving import assert_error, serving
from support.templates import with_tools

from entropy_sampler.chat.tools.formats import HERMES

CITY = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
FUNCTION = {"type": "function", "name": "weather", "parameters": CITY}
TOOL = {"name": "weather", "input_schema": CITY}
LONG_NAMESPACE = {"type": "namespace", "name": "a" * 1000, "tools": [{}] * 1000}
USER = [{"role": "user", "content": "?"}]
CALL = ['{"name": "weather", ', '"arguments": {"input": "Os', "lo", '"}}', "</tool_call>"]
ARGUMENTS = {"input": "Oslo"}


@pytest.fixture(scope="module")
def server(library, tmp_path_factory):
    """After a `?` it reasons, speaks and calls. After a `!` it answers."""
    scripts = [
        ["?", "<think>", "Hm", "</think>", "Wait.", "<tool_call>", *CALL],
        ["!", "It", " rains."],
    ]
    template = with_tools(HERMES).replace(
        "{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}"
    )
    with serving(write_speaker(tmp_path_factory.mktemp("sdk"), template, scripts)) as server:
        yield server


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages


def chat_tokens(server, messages):
    tools = [{"function": FUNCTION}]
    return server.post("/v1/chat/completions/input_tokens", messages=messages, tools=tools)


HISTORY = [
    {"role": "system", "content": "Be brief."},
    *USER,
    {
        "role": "assistant",
        "content": "Wait.",
        "reasoning_content": "Hm",
        "tool_calls": [{"function": {"name": "weather", "arguments": ARGUMENTS}}],
    },
    {"role": "tool", "content": "Wet!"},
]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_responses_go_through_reasoning_a_call_and_its_result(server, is_streamed):
    responses = server.client.responses
    fields = {"model": "x", "tools": [FUNCTION], "instructions": "Be brief."}

    def create(items):
        if not is_streamed:
            return responses.create(input=items, **fields)
        with responses.stream(input=items, **fields) as stream:
            return stream.get_final_response()

    thought, _, call = (first := create(USER)).output
    assert (thought.content[0].text, first.output_text, first.status) == (
        "Hm",
        "Wait.",
        "completed",
    )
    assert (call.name, json.loads(call.arguments)) == ("weather", ARGUMENTS)
    assert first.usage.output_tokens_details.reasoning_tokens == 3
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Wet!"}
    last = create(items := [*USER, *first.output, result])
    assert last.output_text == "It rains."
    count = responses.input_tokens.count(input=items, **fields).input_tokens
    assert last.usage.input_tokens == count == chat_tokens(server, HISTORY)["input_tokens"]


def test_every_event_of_a_response_fits_the_sdks_types(server):
    for tool, name in ((FUNCTION, "function_call_arguments"), ({"type": "custom"}, "custom_tool")):
        events = server.stream(
            "/v1/responses", input="?", tools=[{"strict": False, **FUNCTION, **tool}]
        )
        for event in events:
            TypeAdapter(ResponseStreamEvent).validate_python(event)
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        deltas = [e["delta"] for e in events if name in e["type"] and "delta" in e]
        assert deltas == (["Oslo"] if name == "custom_tool" else ['{"input": "Os', 'lo"}'])
    Response.model_validate(server.post("/v1/responses", input="!"))


def test_a_response_takes_a_limit_and_a_schema_and_names_what_it_skips(server):
    create = server.client.responses.create
    cut = create(model="x", input="!", max_output_tokens=1, tools=[{"type": "web_search"}])
    assert (cut.output_text, cut.incomplete_details.reason) == ("It", "max_output_tokens")
    assert "web_search" in cut.warnings[0]
    form = {"type": "json_schema", "name": "a", "schema": {"const": [1]}}
    assert create(model="x", input="!", text={"format": form}).output_text == "[1]"
    off = create(model="x", input="?", reasoning={"effort": "none"})
    assert [item.type for item in off.output] == ["message"]
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        create(model="x", input="!", previous_response_id="resp_1")


@pytest.mark.parametrize("is_streamed", [False, True])
def test_messages_go_through_reasoning_a_call_and_its_result(server, claude, is_streamed):
    fields = {"model": "x", "tools": [TOOL], "system": [{"type": "text", "text": "Be brief."}]}

    def create(messages):
        if not is_streamed:
            return claude.create(messages=messages, max_tokens=50, **fields)
        with claude.stream(messages=messages, max_tokens=50, **fields) as stream:
            return stream.get_final_message()

    thought, text, call = (first := create(USER)).content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hm", "Wait.", "tool_use")
    assert (call.name, call.input) == ("weather", ARGUMENTS)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Wet!"}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    last = create([*USER, *turns])
    assert (last.content[0].text, last.stop_reason) == ("It rains.", "end_turn")
    count = claude.count_tokens(messages=[*USER, *turns], **fields).input_tokens
    assert last.usage.input_tokens + last.usage.cache_read_input_tokens == count
    assert count == chat_tokens(server, HISTORY)["input_tokens"]


def test_a_message_says_why_it_ended(server, claude):
    def create(content="!", **fields):
        messages = [{"role": "user", "content": content}]
        return claude.create(model="x", messages=messages, **{"max_tokens": 200} | fields)

    assert create(max_tokens=1).stop_reason == "max_tokens"
    stopped = create(stop_sequences=["It"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == (
        "stop_sequence",
        "It",
        "",
    )
    assert [each.type for each in create("?", thinking={"type": "disabled"}).content] == ["text"]
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"]}
    choice = {"type": "tool", "name": "f"}
    assert create(tools=[{"name": "f", "input_schema": schema}], tool_choice=choice).content[
        -1
    ].input == {"a": 1}
    with pytest.raises(anthropic.BadRequestError, match="'image'") as caught:
        create([{"type": "image", "source": {"type": "url", "url": "x"}}])
    assert caught.value.body["type"] == "error"


def test_a_chats_arguments_stream_and_its_reasoning_is_counted(server):
    fields = {"model": "x", "messages": USER, "tools": [{"type": "function", "function": FUNCTION}]}
    chunks = server.client.chat.completions.create(stream=True, **fields)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [call.function.name for call in calls] == ["weather", None, None]
    assert json.loads("".join(call.function.arguments for call in calls)) == ARGUMENTS
    usage = server.client.chat.completions.create(**fields).usage
    assert usage.completion_tokens_details.reasoning_tokens == 3


def test_a_chat_takes_a_custom_tool_and_a_subset_of_tools(server):
    create = server.client.chat.completions.create
    tools = [{"type": "custom", "custom": {"name": name}} for name in ("weather", "tide")]
    message = create(model="x", messages=USER, tools=tools).choices[0].message
    assert (message.tool_calls[0].type, message.tool_calls[0].custom.input) == ("custom", "Oslo")
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[:1]}}
    fields = {
        "tools": tools,
        "tool_choice": choice,
        "messages": [*USER, message.to_dict(), HISTORY[-1]],
    }
    prompt = server.post("/apply-template", **fields)["prompt"]
    assert ('{"input": "Oslo"}' in prompt, "tide" in prompt) == (True, False)


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("responses", {"input": []}, "input: List should have at least 1"),
        ("responses", {"input": [{"role": "king"}]}, "input.0.role:"),
        ("responses", {"input": [{"content": [{}]}]}, "input.0.content.0.type: Field required"),
        ("responses", {"input": "a", "text": {"format": {"type": "xml"}}}, "text.format.type:"),
        ("responses", {"input": "a", "tools": [FUNCTION | {"name": "a b"}]}, "not 'a b'"),
        ("responses", {"input": "a", "n": 2}, "`n`"),
        ("responses", {"input": [{"type": "item_reference"}]}, "item_reference"),
        ("responses", {"input": [{"content": [{"type": "input_image"}]}]}, "input_image"),
        ("responses", {"input": "a", "tools": [{"type": "function"}]}, "tools.0"),
        ("responses", {"input": "a", "tools": [LONG_NAMESPACE]}, "128 characters"),
        ("responses", {"input": "a", "tool_choice": {"type": "web_search"}}, "tool_choice"),
    ],
)
def test_what_cannot_be_served_is_refused(server, route, body, cause):
    assert_error(server.send(f"/v1/{route}", body), 400, cause)


def test_openais_penalties_cover_the_reply_and_not_the_prompt(tiny):
    bias = dict.fromkeys(range(100, 180), 50)
    fields = {"prompt": [*bias][:40], "max_tokens": 80, "logit_bias": bias, "model": "plain"}
    fields |= {"presence_penalty": 30, "return_steps": True}
    with serving(tiny.path) as server:

        def distinct(**more):
            steps = server.post("/v1/completions", **fields, **more)["choices"][0]["steps"]
            return [step["token_id"] for step in steps]

        assert sorted(whole := distinct()) == [*bias]
        assert min(whole[:30]) < 140 <= min(distinct(repeat_last_n=64)[:20])


def test_a_namespaces_tool_is_called_by_its_own_name(server):
    inner = {"type": "function", "name": "f", "parameters": {"properties": {}}}
    fields = {"tools": [{"type": "namespace", "name": "mcp", "tools": [inner]}], "input": "!"}
    fields |= {"tool_choice": "required", "parallel_tool_calls": False}
    call = server.post("/v1/responses", **fields)["output"][-1]
    assert (call["namespace"], call["name"]) == ("mcp", "f")


def test_a_billing_header_and_a_tools_picture_do_no_harm(claude):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image"}]}
    fields = {"model": "x", "messages": [*USER, {"role": "user", "content": [result]}]}
    systems = ("Hi", "x-anthropic-billing-header: cch=1;\nHi")
    assert len({claude.count_tokens(system=s, **fields).input_tokens for s in systems}) == 1


@pytest.mark.parametrize(("route", "key"), [("responses", "input"), ("messages", "messages")])
def test_the_chats_switches_work_in_every_api(server, route, key):
    def count(messages, **fields):
        counter = "input_tokens" if route == "responses" else "count_tokens"
        return server.post(f"/v1/{route}/{counter}", **{key: messages}, **fields)["input_tokens"]

    for switch in ({}, {"enable_thinking": False}, {"reasoning_effort": "none"}):
        reply = server.post(f"/v1/{route}", **{key: USER}, max_tokens=50, **switch)
        assert ('"Hm"' in json.dumps(reply)) == (not switch)
    begun = [*USER, {"role": "assistant", "content": "<think>Hm"}]
    fields = {"messages": begun, "continue_final_message": False}
    expected = server.post("/v1/chat/completions/input_tokens", **fields)["input_tokens"]
    assert count(begun, continue_final_message=False) == expected != count(begun)


def test_a_message_without_blocks_is_an_empty_one(claude):
    counts = (claude.count_tokens(model="x", messages=[USER[0] | {"content": c}]) for c in ([], ""))
    assert next(counts) == next(counts)


def test_a_call_that_the_limit_cut_is_an_incomplete_item(server):
    events = server.stream("/v1/responses", input="?", tools=[FUNCTION], max_output_tokens=7)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert [item["status"] for item in done] == ["completed", "completed", "incomplete"]


def test_a_response_repeats_a_tool_with_a_number_that_is_too_large(server):
    tool = '{"type": "function", "name": "f", "parameters": {"maximum": 1e999}}'
    response = server.send("/v1/responses", data=f'{{"input": "!", "tools": [{tool}]}}')
    assert response.json()["tools"][0]["parameters"] == {"maximum": None}


def test_a_guards_refusal_has_anthropics_shape_too(server):
    response = server.send("/v1/messages", {}, headers={"Origin": "https://site.example"})
    assert (response.status_code, response.json()["type"]) == (403, "error")


def test_the_texts_around_a_call_become_one_reply(server):
    call = {"type": "function_call", "name": "weather", "arguments": json.dumps(ARGUMENTS)}
    texts = [{"role": "assistant", "content": text} for text in ("One", "", "Two")]
    items = [*USER, texts[0], call, *texts[1:], {"type": "function_call_output", "output": "Wet!"}]
    reply = HISTORY[2] | {"content": "One\nTwo", "reasoning_content": None}
    counted = server.post("/v1/responses/input_tokens", input=items, tools=[FUNCTION])
    assert counted == chat_tokens(server, [*USER, reply, HISTORY[3]])
