"""Every chat template of llama.cpp's: what it renders is parsed back, and fits our grammar."""

import json
from datetime import date
from os.path import commonprefix

import pytest

from entropy_sampler import Settings
from entropy_sampler.chat.replies import ReplyParser, joined_text
from entropy_sampler.chat.tools.formats import FORMATS
from entropy_sampler.grammar.constraint import Constraint
from entropy_sampler.prompt.encoder import PromptEncoder
from entropy_sampler.provision import native
from entropy_sampler.server.apis.conversation import ConversationFields

NOT_FOR_CHAT = ("tts", "ASR", "translategemma")
RENDER_NO_CALLS = {
    "HuggingFaceTB-SmolLM3-3B", "LFM2-8B-A1B", "LFM2.5-Instruct", "google-gemma-2-2b-it",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "ibm-granite-granite-3.3-2B-Instruct",
    "llama-cpp-rwkv-world", "microsoft-Phi-3.5-mini-instruct",
}  # fmt: skip
ARGUMENTS = {"a_text": 'Één "two" <b>\n  3, and more of it', "b_count": 2, "c_year": "1984"}
ARGUMENTS["d_more"] = {"flags": [True, False], "word": "z"}
MORE = {"flags": {"type": "array", "items": {"type": "boolean"}}, "word": {"type": "string"}}
TYPES = zip(ARGUMENTS, ("string", "integer", "string", "object"), strict=True)
PROPERTIES = {key: {"type": kind, "description": "One."} for key, kind in TYPES}
PROPERTIES["d_more"]["properties"] = MORE
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["a_text"]}
TOOLS = [{"function": {"name": "look_up", "description": "Looks.", "parameters": SCHEMA}}]
USER = {"role": "user", "content": "Question?"}
THINKS = {"chat_template_kwargs": {"enable_thinking": True}, "reasoning_effort": "high"}


@pytest.fixture(scope="module")
def encoders(tiny, tmp_path_factory):
    native.fetch_parts(source := tmp_path_factory.mktemp("source") / "tree", ("models/templates/",))
    files = [f for f in source.rglob("*.jinja") if not any(w in f.name for w in NOT_FOR_CHAT)]
    assert len(files) > 70
    return {file.stem: PromptEncoder(tiny, 99_999, file.read_text("utf-8")) for file in files}


def render(encoder, *messages, **fields):
    prompt = ConversationFields(messages=messages, **fields).prompt(encoder.chat)
    text, reply = encoder.chat.render(prompt.messages, prompt.options)
    return encoder.tokenizer.unescape(text), reply


def calling(*arguments, **message):
    calls = [
        {"id": f"call{n}", "function": {"name": "look_up", "arguments": each}}
        for n, each in enumerate(arguments)
    ]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "Result."} for c in calls]
    return [USER, {"role": "assistant", "tool_calls": calls, **message}, *results]


def as_written(encoder, messages, **fields):
    """The reply's text up to the first result, as the model would write it after the prompt."""
    (prompt, reply), (whole, _) = (render(encoder, *m, **fields) for m in ([USER], messages))
    prompt, whole = (text.rpartition("Question?")[2] for text in (prompt, whole))
    text = whole[len(commonprefix([prompt, whole])) :].partition("Result.")[0]  # noqa: RUF071
    if not whole.startswith(prompt):  # The history differs from a prompt in its reasoning tags.
        shared = whole[: len(whole) - len(whole.partition("Result.")[2]) - len(text)]
        start = reply.tools and reply.tools.format.start
        text = whole[whole.index(start) :] if start and start in whole and shared else text
        text = (reply.reasoning.closing if reply.starts_in == "reasoning" else "") + text
    return text, reply


def parsed(reply, pieces, **options):
    parser, calls = ReplyParser(reply, **options), []
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.push("", final=True)
    for part in parts:
        if part.kind == "call":
            calls.append([part.name, ""])
        if part.kind in ("call", "arguments"):
            calls[-1][1] += part.text
    return parts, [(name, json.loads(text)) for name, text in calls]


def for_each(encoders, check):
    faults = {}
    for name, encoder in encoders.items():
        try:
            check(name, encoder)
        except Exception as error:
            faults[name] = f"{error!r:.400}"
    assert not faults, "\n".join(map(str, faults.items()))


def test_a_rendered_call_is_parsed_back_whole_and_streamed(encoders):
    def check(name, encoder):
        many = name not in RENDER_NO_CALLS and encoder.chat.call_format.between is not None
        arguments = [ARGUMENTS, {"a_text": "b"}][: 2 if many else 1]
        text, reply = as_written(encoder, calling(*arguments), tools=TOOLS)
        expected = [("look_up", each) for each in arguments]
        assert parsed(reply, [text])[1] == expected, text
        parts, calls = parsed(reply, text, streams_calls=True)
        assert calls == expected, text
        assert sum(part.kind == "arguments" for part in parts) > 3
        assert "look_up" in render(encoder, USER, tools=TOOLS)[0]
        is_taught = "You have these tools:" in render(encoder, USER, tools=TOOLS)[0]
        assert is_taught == (name in RENDER_NO_CALLS or "DeepSeek-R1" in name or "V3.1" in name)

    for_each(encoders, check)
    assert {encoder.chat.call_format for encoder in encoders.values()} == set(FORMATS.values())


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_a_call_that_the_grammar_allows_is_parsed_and_fits_its_schema(encoders, tiny, choice):
    properties = {"n": {"type": "integer", "enum": [7]}, "s": {"type": "string", "enum": ["x y"]}}
    schema = {"properties": properties, "required": ["n", "s"]}
    tools = [{"function": {"name": "look_up", "parameters": schema, "strict": True}}]

    def check(name, encoder):
        fields = {"tool_choice": choice, "parallel_tool_calls": False, "enable_thinking": False}
        reply = render(encoder, USER, tools=tools, **fields)[1]
        header = reply.reasoning.answer_header if reply.reasoning else ""
        constraint = Constraint(Settings(), tiny.vocab, header=header, tools=reply.tools)
        form = reply.tools.format
        text = ("So. " if form.start and choice == "auto" else "") + form.start
        text += "" if form.start else form.write("look_up", {}).partition("look_up")[0] + "look_up"
        tokens = tiny.vocab.tokenize(text)
        for token in tokens:
            constraint.accept(token)
        while not constraint.is_satisfied:
            tokens.append(int(constraint.allowed().nonzero()[0][-1]))
            constraint.accept(tokens[-1])
        text = encoder.tokenizer.decode(tokens)
        assert parsed(reply, [text])[1] == [("look_up", {"n": 7, "s": "x y"})], text

    for_each(dict({e.chat.call_format: (n, e) for n, e in encoders.items()}.values()), check)


def test_rendered_reasoning_is_parsed_back(encoders):
    seen = []

    def check(name, encoder):
        for messages in (
            [USER, {"role": "assistant", "content": "Answer.", "reasoning_content": "Um, so."}],
            calling({"a_text": "b"}, reasoning_content="Um, so."),
        ):
            fields = THINKS | {"tools": TOOLS, "continue_final_message": False}
            (prompt, reply), (whole, _) = (
                render(encoder, *m, **fields) for m in ([USER], messages)
            )
            if "Um, so." in whole:
                seen.append(name)
                prompt, whole = (t.rpartition("Question?")[2] for t in (prompt, whole))
                text = whole[len(commonprefix([prompt, whole])) :]  # noqa: RUF071
                for pieces in ([text], text):
                    parts, calls = parsed(reply, pieces)
                    assert joined_text(parts, "reasoning").startswith("Um, so."), text
                    assert calls or joined_text(parts, "content").startswith("Answer."), text

    for_each(encoders, check)
    assert len(set(seen)) > 35


def test_what_each_family_needs_of_a_prompt(encoders):
    def prompt(name, *messages, **fields):
        return render(encoders[name], *messages, **fields)[0]

    gemma, oss = "google-gemma-4-31B-it", "openai-gpt-oss-120b"
    opening = "<|turn>model\n<|channel>thought\n<channel|>"
    assert prompt(gemma, *calling({}, content="Wait."), tools=TOOLS).endswith(opening)
    assert prompt(gemma, *calling({}), tools=TOOLS).endswith("<tool_response|>")
    assert prompt(gemma, USER, {"role": "assistant", "content": "So"}).endswith(f"{opening}So")
    system = {"role": "system", "content": "Be brief."}
    for messages in (calling({}), [system, *calling({})], [system, *calling({}), USER]):
        nemo = prompt("mistralai-Mistral-Nemo-Instruct-2407", *messages, tools=TOOLS)
        assert '[TOOL_RESULTS]{"content": Result.' in nemo
        assert ("Be brief." in nemo) == (system in messages)
    assert "26 Jul 2024" not in prompt("meta-llama-Llama-3.1-8B-Instruct", USER)
    assert f"{date.today():%Y}" in prompt("fireworks-ai-llama-3-firefunction-v2", USER, tools=TOOLS)
    for asked, given in (("minimal", "low"), ("medium", "medium"), ("xhigh", "high")):
        assert f"Reasoning: {given}\n" in prompt(oss, USER, reasoning_effort=asked)
        assert prompt("tencent-Hy3", USER, reasoning_effort=asked)
    for content in ("", "Wait."):
        messages = calling({}, content=content, reasoning_content="Um, so.")
        assert "analysis<|message|>Um, so." in prompt(oss, *messages, tools=TOOLS)
    parts = [{"type": "text", "text": text} for text in ("One", "Two")]
    assert "One\nTwo" in prompt(oss, {"role": "user", "content": parts})


def test_usual_schemas_and_a_message_after_a_result_keep_a_familys_format(encoders):
    properties = {
        "a": {"type": ["string", "null"]},
        "b": {"type": "integer", "enum": [1], "default": 1},
    }
    tools = [{"function": {"name": "look_up", "parameters": {"properties": properties}}}]

    def check(name, encoder):
        text = render(encoder, *calling({"a": "b"}), USER, tools=tools)[0]
        is_hermes = encoder.chat.call_format is FORMATS["Hermes"]
        assert is_hermes or FORMATS["Hermes"].write("look_up", {"a": "b"}) not in text

    for_each(encoders, check)
