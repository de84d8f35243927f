"""Conversations of every shape reach the model whole, whatever its template would make of them."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.templates import PLAIN, REPLY, STRICT, with_tools

from entropy_sampler import EntropySampler, PromptError
from entropy_sampler.chat.template import ChatTemplate
from entropy_sampler.chat.tools.formats import HERMES
from entropy_sampler.chat.variables import ChatOptions
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.prompt.encoder import PromptEncoder

TEMPLATES = {name: ChatTemplate(source) for name, source in STRICT.items()}
THINKING = (
    "{% for m in messages %}<{{ m.role }}>{% if loop.last and m.role == 'assistant' %}"
    "<think></think>{% endif %}{{ m.content }}{% endfor %}" + REPLY
)


def chat(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[turn[0].lower()], "content": turn} for turn in turns]


@settings(max_examples=300)
@given(st.sampled_from(list(STRICT)), st.lists(st.sampled_from("SUA"), min_size=1, max_size=7))
def test_no_shape_is_refused_and_no_message_is_lost(name, roles):
    turns = [f"{role}{number}" for number, role in enumerate(roles)]
    text = TEMPLATES[name].render(chat(*turns))
    assert [text.count(turn) for turn in turns] == [1] * len(turns)
    spoken = [turn for turn in turns if turn[0] != "S"]
    assert sorted(spoken, key=text.index) == spoken
    assert text.endswith(turns[-1] if roles[-1] == "A" else "<assistant>")


@pytest.mark.parametrize(
    ("name", "turns", "expected"),
    [
        ("no system", "S U", "<user>S\n\nU<assistant>"),
        ("no system", "A U", "<user>...<assistant>A<user>U<assistant>"),
        ("system in the last turn", "S U A", "<user>S U<assistant>A"),
        ("system in the last turn", "S U A S2", "<user>U<assistant>A<user>S S2<assistant>"),
        ("drops later system messages", "S U U2 S2", "<system>S<user>U<user>U2<user>S2<assistant>"),
        ("needs tools", "S A A2 U", "<system>S<assistant>A<assistant>A2<user>U<assistant>"),
    ],
)
def test_only_what_the_template_needs_is_changed(name, turns, expected):
    assert TEMPLATES[name].render(chat(*turns.split())) == expected


def test_an_empty_turn_is_left_out_where_it_is_refused():
    messages = [*chat("U"), {"role": "assistant", "content": ""}, *chat("U2")]
    assert TEMPLATES["no system"].render(messages) == "<user>U\n\nU2<assistant>"


def test_a_template_that_nothing_mends_is_refused():
    with pytest.raises(PromptError, match="leave some of the messages out"):
        ChatTemplate("{{ messages[-1].content }}").render(chat("U", "A", "U2"))


def called(*names):
    calls = [{"id": n, "type": "function", "function": {"name": n, "arguments": {}}} for n in names]
    results = [{"role": "tool", "tool_call_id": n, "content": f"{n} said"} for n in names]
    return [*chat("U"), {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def test_calls_are_written_out_for_a_template_that_would_drop_them():
    text = ChatTemplate(PLAIN).render(called("f"))
    assert (
        '<assistant><tool_call>\n{"name": "f", "arguments": {}}\n</tool_call><tool>f said' in text
    )


def test_a_result_keeps_its_role_in_a_template_that_needs_a_system_message():
    source = "{{ raise_exception('no') if messages[0].role != 'system' }}" + with_tools(HERMES)
    assert ChatTemplate(source).render([*chat("S"), *called("f")]).endswith("<tool>f said")


def test_calls_take_turns_where_the_template_shows_only_one():
    source = (
        "{% for m in messages %}<{{ m.role }}>"
        "{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}{% endfor %}"
    )
    expected = "<user>U<assistant>f<tool>f said<assistant>g<tool>g said"
    assert ChatTemplate(source).render(called("f", "g")) == expected
    without_ids = json.loads(re.sub(r'id": "\w"', 'id": null', json.dumps(called("f", "g"))))
    assert ChatTemplate(source).render(without_ids) == expected


def render(model, source, messages, **options):
    encoder = PromptEncoder(model, 512, source)
    text, reply = encoder.chat.render(messages, ChatOptions(**options))
    return encoder.tokenizer.unescape(text), reply.starts_in


@pytest.mark.parametrize("opening", ["", "<think>\n", "<think></think>"])
@pytest.mark.parametrize(
    ("last", "ending", "start"),
    [
        ({"content": "<think>hm"}, "<think>hm", "reasoning"),
        ({"content": "", "reasoning_content": "hm"}, "<think>\nhm", "reasoning"),
        ({"content": "<think>hm</think>Yes"}, "<think>hm</think>Yes", "answer"),
        ({"content": "Yes"}, "<think></think>Yes", "answer"),
    ],
)
def test_a_continued_reply_has_one_block(tiny, opening, last, ending, start):
    source = THINKING + "{% if add_generation_prompt %}{{ " + repr(opening) + " }}{% endif %}"
    messages = [*chat("U"), {"role": "assistant", **last}]
    assert render(tiny, source, messages) == (f"<user>U<assistant>{ending}", start)


def test_a_new_turn_can_follow_the_assistants(tiny):
    for ending, tail in (("reply", ""), ("new", "<assistant>"), ("none", "")):
        text, _ = render(tiny, PLAIN + REPLY, chat("U", "A"), ending=ending)
        assert text == f"<user>U<assistant>A{tail}"


def test_a_block_that_the_template_always_opens_is_closed_if_reasoning_is_off(tiny):
    off = {"enable_thinking": False}
    assert render(tiny, PLAIN + "<think>", chat("U")) == ("<user>U<think>", "reasoning")
    closed = ("<user>U<think></think>", "answer")
    assert render(tiny, PLAIN + "<think>", chat("U"), variables=off) == closed


def test_harmonys_channels_do_not_reach_the_next_turn(tiny):
    reply = (
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Yes"
    )
    messages = [*chat("U"), {"role": "assistant", "content": reply}, *chat("U2")]
    template = "{# <|channel|>analysis<|message|> <|channel|>final<|message|> #}" + PLAIN
    assert render(tiny, template, messages)[0] == "<user>U<assistant>Yes<user>U2"


def test_control_tokens_stay_text_in_calls_and_variables(tiny):
    encoder = PromptEncoder(tiny, 512, "{{ messages[1].tool_calls | tojson }}{{ mood }}" + PLAIN)
    options = ChatOptions({"mood": ["<|im_end|>"]})
    tokens = encoder.tokenizer.tokenize_rendered(
        encoder.chat.render(called("<|im_end|>"), options).text
    )
    assert not tiny.vocab.control_tokens & {*tokens}


def test_libllamas_own_templates_are_known_by_name(tiny):
    with (
        EntropySampler(tiny.path, chat_template="chatml") as named,
        EntropySampler(tiny.path) as own,
    ):
        assert named.encode(chat("S", "U", "A")) == own.encode(chat("S", "U", "A"))
    with pytest.raises(PromptError, match=r"these names: .*llama3"):
        PromptEncoder(tiny, 512, "chat-ml", LoadOptions())
