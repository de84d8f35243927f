"""Tool calls: each format, a required call's schema, and the server's shapes."""

import json
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.driving import Run, drain
from support.scripted import write_speaker
from support.serving import assert_error, serving
from support.templates import PLAIN, with_tools

from entropy_sampler.chat.reasoning import HARMONY
from entropy_sampler.chat.replies import Reply, ReplyParser, joined_text
from entropy_sampler.chat.tools.calls import Tools
from entropy_sampler.chat.tools.formats import FORMATS
from entropy_sampler.config.presets import build_settings
from entropy_sampler.grammar.lark import LarkWriter
from entropy_sampler.grammar.tool_calls import calls_rule
from entropy_sampler.prompt.encoder import PromptEncoder
from entropy_sampler.server.apis.conversation import ConversationFields
from llama_capi import Model

CHAT = "/v1/chat/completions"
USER = [{"role": "user", "content": "?"}]
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "enum": ["Oslo", "12"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "units": {"$ref": "#/$defs/Units"},
    },
    "required": ["city", "days"],
    "$defs": {"Units": {"enum": [["C"], None]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "time"}},
]
HELD = (
    "Hermes",
    "Qwen3-Coder",
    "Seed-OSS",
    "Llama 3",
    "Mistral Nemo",
    "Mistral",
    "Gemma 4",
)
OSLO = ("weather", {"city": "Oslo", "days": 2})
ARGUMENTS = '{"city": "Oslo", "days": 2}'
XML = (
    "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>2</parameter>\n</function>"
)
HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'


def calls_in(parts):
    starts = [at for at, part in enumerate(parts) if part.name]
    groups = (parts[start:stop] for start, stop in pairwise([*starts, None]))
    return [
        (call.name, json.loads(call.text + joined_text(rest, "arguments")))
        for call, *rest in groups
    ]


def read(name, pieces, schema=PARAMETERS, **options):
    tools = Tools([], {"weather": schema}, FORMATS[name])
    parser = ReplyParser(
        Reply(HARMONY if name == "Harmony" else None, "start", tools=tools), **options
    )
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.push("", final=True)
    return joined_text(parts, "content"), calls_in(parts)


@pytest.mark.parametrize(
    ("name", "text", "content", "count"),
    [
        ("Hermes", f"Let me look.\n{HERMES}\n{HERMES}\n", "Let me look.", 2),
        ("Hermes", HERMES.removesuffix("</tool_call>"), "", 1),
        ("Hermes", f"<think>Not {HERMES}</think>No <tool", "No <tool", 0),
        ("Hermes", '<tool_call>{"name": "wea', None, 0),
        ("Hermes", '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>', None, 0),
        ("Hermes", '<tool_call>{"name": "f", "arguments": {"a": 1e999}}</tool_call>', None, 0),
        ("Hermes", '<tool_call>{"name": "f", "arguments": {"a": "\\ud83d"}}</tool_call>', None, 0),
        ("Qwen3-Coder", f"<tool_call>\n{XML}\n</tool_call>", "", 1),
        ("Qwen3-Coder", f"{HERMES} Done.", "Done.", 1),
        ("Qwen3-Coder", "<tool_call><function=f><parameter=a>1</function></tool_call>", None, 0),
        ("Seed-OSS", f"So\n<seed:tool_call>\n{XML}\n</seed:tool_call>", "So", 1),
        ("Llama 3", f'{{"name": "weather", "parameters": {ARGUMENTS}}}', "", 1),
        ("Llama 3", f'<|python_tag|>{{"name": "weather", "parameters": {ARGUMENTS}}}', "", 1),
        ("Qwen3-Coder", f"{XML}\n</tool_call>", "", 1),
        ("Qwen3-Coder", f"<think>Hm\n<tool_call>\n{XML}\n</tool_call>\n</think>", "", 1),
        (
            "Hermes",
            f'<tool_call>{{"arguments": {json.dumps(ARGUMENTS)}, "name": "weather"}}',
            "",
            1,
        ),
        ("Llama 3", json.dumps({"name": "weather", "parameters": OSLO[1]}, indent=2), "", 1),
        ("GLM", "Wrap it in a <tool_call> tag and go on.", None, 0),
        ("Qwen3-Coder", f"<think>Use <function=weather> here.</think>{XML}", "", 1),
        ("Qwen3-Coder", f"<think>Hm {XML} or not</think>So", "So", 1),
        ("Qwen3-Coder", XML.replace("</function>", "</tool_call>"), "", 1),
        ("Qwen3-Coder", XML.removesuffix("</function>"), "", 1),
        ("Hermes", f'So <tool_call>{{"name": 3}} {HERMES}', 'So <tool_call>{"name": 3}', 1),
        ("Functionary 3.2", ">>>print\n{}", None, 0),
        ("Llama 3", '{"name": "Ada", "born": 1815}', None, 0),
        ("Llama 3", f'Write {{"name": "weather", "parameters": {ARGUMENTS}}}', None, 0),
        ("Mistral Nemo", f'[TOOL_CALLS][{{"name": "weather", "arguments": {ARGUMENTS}}}]', "", 1),
        ("Mistral", f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}" * 2, "", 2),
        ("Mistral", f"So[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}", "So", 1),
        ("Mistral", '[TOOL_CALLS]weather[ARGS]{"city"', None, 0),
        (
            "Harmony",
            "<|channel|>commentary<|message|>So<|end|><|start|>assistant<|channel|>commentary "
            f"to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
            "So",
            1,
        ),
        ("Harmony", f" to=functions.weather<|channel|>commentary<|message|>{ARGUMENTS}", "", 1),
        ("Harmony", f"<|channel|>commentary to=weather json<|message|>{ARGUMENTS}", "", 1),
        ("Harmony", f" to=weather<|channel|>commentary<|message|>{ARGUMENTS}", "", 1),
        ("Harmony", "<|channel|>commentary to=python<|message|>print(1)", "print(1)", 0),
        ("Harmony", "No channel at all", None, 0),
        (
            "Qwen3-Coder",
            f"<tool_call>\n{XML}\n</tool_call>\n<tool_call><function=f><parameter=a>",
            "<tool_call><function=f><parameter=a>",
            1,
        ),
    ],
)
def test_a_reply_is_read_the_same_however_it_arrives(name, text, content, count):
    expected = (text if content is None else content, [OSLO] * count)
    assert read(name, [text]) == read(name, text) == expected


TRICKY = st.lists(st.sampled_from([*"1 \n\"'\\<é😀},", "</tool_call>", "[ARGS]", "true"])).map(
    "".join
)
VALUES = st.recursive(
    TRICKY | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=300)
@given(st.sampled_from(sorted(FORMATS)), st.dictionaries(TRICKY, VALUES, max_size=3))
def test_what_a_format_writes_it_reads(name, arguments):
    text, expected = FORMATS[name].write("weather", arguments), ("", [("weather", arguments)])
    assert read(name, [text]) == read(name, text, streams_calls=True) == expected


@given(VALUES, st.sampled_from([repr, json.dumps]))
def test_a_value_may_be_pythons_or_escaped(value, write):
    text = f"<|tool_call_start|>[weather(a={write(value)})]<|tool_call_end|>"
    assert read("LFM2", text, streams_calls=True) == ("", [("weather", {"a": value})])


@pytest.mark.parametrize("name", ["Hermes", "Qwen3-Coder"])
def test_a_call_may_hold_its_closing_tag_any_number_of_times(name):
    city = "</parameter>, </tool_call>" * 200
    text = FORMATS[name].write("weather", {"city": city})
    if name != "Hermes":
        text = f"<function=weather><parameter=city>\n{city}\n</parameter></function>"
    assert read(name, text, streams_calls=True) == ("", [("weather", {"city": city})])


def test_definitions_too_long_to_copy_for_each_parameter_make_a_call_json(tiny):
    def grammar(count):
        schema = {"$defs": {"long": {"const": ["a" * 5000]}}, "additionalProperties": False}
        schema["properties"] = {f"p{n}": {"$ref": "#/$defs/long"} for n in range(count)}
        lark = LarkWriter(tiny.vocab)
        return lark.grammar(calls_rule(Tools([], {"f": schema}, FORMATS["Qwen3-Coder"]), lark))

    assert ["<parameter=" in grammar(count) for count in (10, 100)] == [True, False]


@pytest.fixture(scope="module")
def babbler(library, tmp_path_factory):
    """A model that always answers Yes. It has Mistral's markers as control tokens."""
    folder, control = tmp_path_factory.mktemp("babbler"), ["[TOOL_CALLS]", "[ARGS]", "<tool_call>"]
    with Model(library, write_speaker(folder, PLAIN, [["?", "Yes"]], control)) as model:
        yield model


def call_for(engine, template, seed, **fields):
    asked = ConversationFields(messages=USER, **{"tools": TOOLS, **fields})
    encoder = PromptEncoder(engine.context.model, engine.capabilities.max_length, template)
    tokens, layout = encoder.encode(asked.prompt(encoder.chat), build_settings(None, {}))
    run = Run(engine, tokens, layout=layout, seed=seed, reasoning_budget=3, max_tokens=600)
    drain(engine)
    parts = ReplyParser(layout.reply).push(run.result.text, final=True)
    reply = SimpleNamespace(content=joined_text(parts, "content"), calls=calls_in(parts))
    return reply, encoder.tokenizer.decode(tokens)


@pytest.mark.parametrize("name", [*HELD, "none"])
def test_a_required_or_named_call_fits_its_schema(babbler, tiny, make_engine, name):
    template, seen = with_tools(FORMATS[name]) if name in HELD else PLAIN, set()
    named = {"type": "function", "function": {"name": "weather"}}
    for engine in (make_engine(babbler, 2048), make_engine(tiny, 2048)):
        for seed in range(6):
            choice = {"tool_choice": named if seed % 2 else "required"}
            reply, prompt = call_for(engine, template, seed, parallel_tool_calls=False, **choice)
            ((tool, arguments),) = reply.calls
            assert (reply.content, "weather" in prompt) == ("", True)
            seen.add(tool)
            if tool == "time":
                assert (arguments, seed % 2) == ({}, 0)
                continue
            assert arguments.pop("city") in ("Oslo", "12")
            assert arguments.pop("days") in range(1, 10)
            assert arguments in ({}, {"units": ["C"]}, {"units": None})
    assert seen == {"weather", "time"}


def test_a_schema_that_xml_cannot_express_is_still_held(tiny, make_engine):
    code = {"type": "string", "pattern": "^[A-C]{3}$"}
    parameters = {"properties": {"code": code}, "required": ["code"]}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    fields = {"tools": tools, "tool_choice": {"function": {"name": "f"}}}
    reply, _ = call_for(make_engine(tiny, 2048), with_tools(FORMATS["Qwen3-Coder"]), 1, **fields)
    assert len(reply.calls[0][1]["code"]) == 3
    assert {*reply.calls[0][1]["code"]} <= {*"ABC"}


def test_with_auto_a_model_that_knows_no_tools_is_told_and_may_answer(babbler, make_engine):
    reply, prompt = call_for(make_engine(babbler, 2048), PLAIN, 1)
    assert (reply.content, reply.calls, "weather" in prompt) == ("Yes", [], True)


@pytest.fixture(scope="module")
def server(library, tmp_path_factory):
    body = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
    scripts = [["?", "<tool_call>", body, "</tool_call>"], ["!", "It rains."]]
    folder = tmp_path_factory.mktemp("caller")
    with serving(
        write_speaker(folder, with_tools(FORMATS["Hermes"]), scripts, ["<tool_call>"])
    ) as server:
        yield server


def test_openais_client_goes_through_a_call_and_its_result(server):
    create = server.client.chat.completions.create
    choice = create(model="x", messages=USER, tools=TOOLS).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == OSLO
    messages = [*USER, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "wet!"}]
    last = create(model="x", messages=messages, tools=TOOLS).choices[0]
    assert (last.finish_reason, last.message.content, last.message.tool_calls) == (
        "stop",
        "It rains.",
        None,
    )


def test_a_streamed_call_adds_up_in_openais_client(server):
    with server.client.chat.completions.stream(model="x", messages=USER, tools=TOOLS) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == OSLO
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)


def test_bans_leave_a_call_alone_and_a_schema_leaves_room_for_one(server):
    banned, shaped = (
        server.post(CHAT, messages=USER, tools=TOOLS, **fields)["choices"][0]
        for fields in ({"banned_strings": ["Oslo"]}, {"json_schema": {"const": 1}})
    )
    assert banned["message"]["tool_calls"][0]["function"]["arguments"] == ARGUMENTS
    assert shaped["finish_reason"] == "tool_calls"  # The grammar takes the model off its script.


def test_with_the_choice_none_the_model_is_not_told_of_tools(server):
    for choice, is_told in (("auto", True), ("none", False)):
        prompt = server.post("/apply-template", messages=USER, tools=TOOLS, tool_choice=choice)
        assert ("weather" in prompt["prompt"]) == is_told


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": "required"}, "does not list"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "tide"}}}, "does not list"),
        ({"tools": [{"function": {"name": "a>b"}}]}, "tools.0"),
        ({"tools": TOOLS * 300}, "512"),
        ({"functions": [{"name": "f"}]}, "`tools`"),
        (
            {
                "tools": [{"function": {"name": "f", "parameters": {"properties": {"a": 3}}}}],
                "tool_choice": "required",
            },
            "a tool's parameters",
        ),
    ],
)
def test_faulty_tools_are_refused(server, fields, cause):
    assert_error(server.send(CHAT, {"messages": USER, **fields}), 400, cause)


@pytest.mark.parametrize(
    "schema",
    [{"$ref": "#/$defs/Title"}, {"allOf": [{"$ref": "#/$defs/Title"}]}, {"enum": ["1984", "Emma"]}],
)
def test_an_xml_parameter_has_the_type_that_its_schema_refers_to(schema):
    parameters = {"properties": {"title": schema}, "$defs": {"Title": {"type": "string"}}}
    text = "<function=weather><parameter=title>\n1984\n</parameter></function>"
    assert read("Qwen3-Coder", [text], parameters) == ("", [("weather", {"title": "1984"})])


def test_the_words_on_either_side_of_a_call_stay_apart():
    text = f"So {HERMES}\n{HERMES} Done."
    assert read("Hermes", text)[0] == read("Hermes", [text])[0] == "So\nDone."


@pytest.mark.parametrize("is_control", [False, True])
@pytest.mark.parametrize("name", ["Hermes", "Qwen3-Coder", "Gemma 4", "DeepSeek V4"])
def test_a_strict_tool_holds_only_its_calls(library, make_engine, tmp_path, name, is_control):
    form, words = FORMATS[name], ["So", " then"]
    tags = ["<", "｜DSML｜", "tool_calls>"] if "DeepSeek" in name else [form.start]
    control = [tags[len(tags) // 2], '<|"|>'] * is_control
    scripts = [["?", *words, *tags, "junk"], ["!", "It rains."]]
    engine = make_engine(Model(library, write_speaker(tmp_path, PLAIN, scripts, control)), 2048)
    tools = [{"function": TOOLS[0]["function"] | {"strict": True}}]
    reply, _ = call_for(engine, with_tools(form), 1, tools=tools, parallel_tool_calls=False)
    ((tool, arguments),) = reply.calls
    assert (reply.content, tool, arguments["city"] in ("Oslo", "12")) == (
        "So then",
        "weather",
        True,
    )
    assert call_for(engine, with_tools(form), 1)[0].calls == []
    reply, _ = call_for(engine, with_tools(form) + "!", 1, tools=tools)
    assert (reply.content, reply.calls) == ("It rains.", [])


def test_a_call_that_the_limit_cut_is_no_call():
    parser = ReplyParser(Reply(tools=Tools([], {"weather": PARAMETERS}, FORMATS["Qwen3-Coder"])))
    text = XML.partition("<parameter=days>")[0]
    assert joined_text(parser.push(text, final=True, is_cut=True), "content") == text


def test_an_optional_string_keeps_its_quotes():
    schema = {"properties": {"a": {"type": ["string", "null"]}}}
    for written, value in (('"a" or "b"', '"a" or "b"'), ("null", None)):
        text = f"<function=weather><parameter=a>{written}</parameter></function>"
        assert read("Qwen3-Coder", text, schema)[1] == [("weather", {"a": value})]


@pytest.mark.parametrize("ids", [("a", "b"), ("a", "a"), (None, None)])
def test_each_result_is_named_after_its_own_call(ids):
    calls = [{"id": each, "function": {"name": name}} for each, name in zip(ids, "fg", strict=True)]
    results = [{"role": "tool", "tool_call_id": each, "content": "Done."} for each in ids]
    messages = [*USER, {"role": "assistant", "tool_calls": calls}, *results, results[-1]]
    prompt = ConversationFields(messages=messages).prompt(None)
    assert [message["name"] for message in prompt.messages[2:]] == ["f", "g", "g"]
