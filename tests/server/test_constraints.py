"""What a request asks for is used, or the request is refused."""

import json

import pytest
from support.scripted import write_speaker
from support.serving import assert_error, serving
from support.templates import PLAIN, REPLY

from entropy_sampler.prompt.encoder import PromptEncoder
from entropy_sampler.server.apis.conversation import ConversationFields

CHAT = "/v1/chat/completions"
USER = {"role": "user", "content": "Hi"}
AGE = {"type": "object", "properties": {"age": {"enum": [51]}}, "required": ["age"]}
TOOLS = [{"type": "function", "function": {"name": "count_years", "parameters": AGE}}]


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny.path, "--seed", 1, "-n", 200) as server:
        yield server


def reply(server, *messages, **fields):
    return server.post(CHAT, messages=[USER, *messages], **fields)["choices"][0]["message"]


def assistant(content):
    return {"role": "assistant", "content": content}


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": AGE, "response_format": {"type": "json_object"}},
        {"json_schema": AGE, "response_format": {"type": "text"}},
        {"response_format": {"schema": AGE}},
        {"response_format": {"json_schema": {"schema": AGE}}},
        {"response_format": {"type": "json_object", "value": AGE}},
        {"guided_json": AGE, "json_schema": AGE},
        {"structured_outputs": {"json": json.dumps(AGE)}},
        {"format": AGE},
        {"guided_choice": ['{"age": 51}']},
        {"structured_outputs": {"choice": ['{"age": 51}']}},
        {"guided_grammar": r'root ::= "{\"age\": 51}"', "grammar": "", "guided_regex": None},
    ],
)
def test_every_spelling_of_a_constraint_is_enforced(server, fields):
    assert reply(server, **fields)["content"] == '{"age": 51}'


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"structured_outputs": {"schema": AGE}}, "`schema` in structured_outputs"),
        ({"response_format": AGE | {"type": "json_object"}}, "needs json_schema.schema"),
        ({"nvext": {"guided_json": AGE}}, "nvext"),
        ({"structured_outputs": {"regex": "a+"}}, "regex"),
        ({"allowed_token_ids": [5]}, "allowed_token_ids"),
        ({"response_format": AGE}, "response_format"),
        ({"response_format": {"properties": {}}}, "needs json_schema.schema"),
        ({"json_schema": AGE, "guided_choice": ["a"]}, "several"),
        ({"json_schema": AGE, "response_format": {"schema": {"type": "string"}}}, "several"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": AGE, "messages": [USER, assistant("Sure: ")]}, "last message"),
    ],
)
def test_a_constraint_that_cannot_be_kept_is_refused(server, fields, cause):
    assert_error(server.send(CHAT, {"messages": [USER], **fields}), 400, cause)


@pytest.mark.parametrize(
    "prefill", ["{", '{"age":', '{"age": ', '{"age": 5', '{\n  "age": ', "{\n"]
)
def test_a_constraint_reads_the_prefill_first(server, prefill):
    rest = reply(server, assistant(prefill), json_schema=AGE)["content"]
    assert json.loads(prefill + rest) == {"age": 51}


def test_a_grammar_reads_the_prefill_first(server):
    assert reply(server, assistant("a\n\n"), grammar=r'root ::= "a\n\nb"')["content"] == "b"


def test_a_stop_string_does_not_cut_a_required_call(server):
    message = reply(
        server, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, stop="\n"
    )
    assert message["tool_calls"][0]["function"]["arguments"] == '{"age": 51}'


def test_stop_strings_apply_to_the_answer_only(library, tmp_path):
    script = ["?", "<think>", "a.\n", "b\n", "</think>", "\n\n", "Yes", "!\n", "No"]
    with serving(write_speaker(tmp_path, PLAIN, [script]), "--temp", 0) as server:
        body = server.post(CHAT, messages=[{"role": "user", "content": "?"}], stop=["\n", "b"])
    message = body["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("a.\nb", "Yes!")


def test_other_servers_sampling_fields_apply(server):
    fields = {"rep_pen_range": 300, "sampler_order": [5, 0], "banned_tokens": '"dragon"\n[65]'}
    used = server.post("/completion", prompt="a", n_predict=0, **fields)["generation_settings"]
    assert (used["repeat_last_n"], used["samplers"][2:4]) == (300, ["temperature", "top_k"])
    assert (used["banned_strings"], used["logit_bias"]) == (["dragon"], {"65": -100})


def test_a_setting_that_cannot_apply_is_named_in_the_reply(server):
    body = {"model": "asked", "max_tokens": 1}
    (choice,) = server.post("/v1/completions", prompt=[97], **body)["choices"]
    assert "style is not used" in choice["warnings"][0]
    assert (
        "style is not used" in server.stream("/completion", prompt=[97], **body)[-1]["warnings"][0]
    )
    assert "warnings" not in server.post(CHAT, messages=[USER], **body)["choices"][0]


def test_the_prompts_of_a_list_get_independent_texts(server):
    body = {"prompt": ["The old ship", "The old ship", "A ship"], "max_tokens": 20, "seed": -1}
    answer = server.post("/v1/completions", ignore_eos=True, **body)
    one, same, other = answer["choices"]
    assert one["text"] != same["text"]
    assert one["seed"] != other["seed"]
    again = body | {"prompt": "A ship", "seed": other["seed"], "ignore_eos": True}
    assert server.post("/v1/completions", **again)["choices"][0]["text"] == other["text"]


def test_post_sampling_probabilities_follow_a_dynamic_temperature(server):
    def chances(**fields):
        body = {"prompt": "a", "n_predict": 1, "n_probs": 5, "post_sampling_probs": True}
        (entry,) = server.post("/completion", **body, **fields)["completion_probabilities"]
        return [each["prob"] for each in entry["top_probs"]]

    hottest = chances(temperature=1, dynatemp_range=1, dynatemp_exponent=0)
    assert hottest == pytest.approx(chances(temperature=2))


def rendered(model, template, messages, **fields):
    encoder = PromptEncoder(model, 4096, template)
    prompt = ConversationFields(messages=messages, **fields).prompt(encoder.chat)
    return encoder.chat.render(prompt.messages, prompt.options).text


@pytest.mark.parametrize("hint", ["", "{# [TOOL_CALLS] #}"])
def test_tools_that_a_template_does_not_show_go_in_the_system_prompt(tiny, hint):
    text = rendered(tiny, hint + PLAIN, [USER], tools=TOOLS)
    assert text.startswith("<system>You have these tools")
    assert "count_years" in text


def test_a_trimming_template_continues_what_the_client_holds(tiny):
    template = PLAIN.replace("m.content", "m.content | trim") + REPLY
    text = rendered(tiny, template, [USER, assistant("The door closed.\n\n")])
    assert text.endswith("<assistant>The door closed.\n\n")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, "<user>Mara: Hi<user>Tom: Yes"),
        (PLAIN.replace("m.role", "m.name"), "<Mara>Hi<Tom>Tom: Yes"),
    ],
)
def test_a_speakers_name_is_in_the_turn_once(tiny, template, expected):
    messages = [USER | {"name": "Mara"}, {"role": "user", "name": "Tom", "content": "Tom: Yes"}]
    assert rendered(tiny, template, messages) == expected


def test_a_list_of_banned_tokens_may_hold_ids_in_brackets(server):
    answer = server.post("/completion", prompt="a", n_predict=0, banned_tokens=["ash", "[65]", 66])
    used = answer["generation_settings"]
    assert (used["banned_strings"], used["logit_bias"]) == (["ash"], {"65": -100, "66": -100})
