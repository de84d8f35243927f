import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tiny import BOS, IM_END, TEMPLATE

from entropy_sampler import PromptError
from entropy_sampler.chat.replies import Reply, ReplyParser, joined_text
from entropy_sampler.chat.template import ChatTemplate
from entropy_sampler.prompt.encoder import PromptEncoder
from entropy_sampler.prompt.inputs import ChatPrompt, RawPrompt
from entropy_sampler.terminal import printable
from entropy_sampler.text.stream import TextStream
from entropy_sampler.text.words import continues_word
from llama_capi import Model

USER = [{"role": "user", "content": "<é>"}]
LETTERS = "ab\n한🙂"


@settings(max_examples=500)
@given(
    parts=st.lists(
        st.text(LETTERS, max_size=5).map(str.encode) | st.binary(max_size=2), max_size=6
    ),
    stops=st.lists(st.text(LETTERS, min_size=1, max_size=4), max_size=3),
    cuts=st.sets(st.integers(0, 60)),
)
def test_streamed_text_is_the_whole_text_up_to_the_first_stop(parts, stops, cuts):
    data = b"".join(parts)
    expected = whole = data.decode(errors="replace")
    for end in range(len(whole) + 1):
        if ended := [len(stop) for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end - max(ended)]
            break
    stream = TextStream(stops)
    texts = [stream.push(data[a:b]) for a, b in pairwise([0, *sorted(cuts), None])]
    assert "".join(texts) + stream.push(b"", final=True) == expected


def test_only_what_may_be_a_stop_or_half_a_character_is_held_back():
    stream = TextStream(["END", ""])
    pieces = [b"the E", b"N", b"E", b"x \xed\x95", b"\x9c EN"]
    assert [stream.push(piece) for piece in pieces] == ["the ", "", "EN", "Ex ", "한 "]
    assert stream.push(b"", final=True) == "EN"


@pytest.mark.parametrize(
    ("text", "cut", "expected"),
    [
        ("lighthouse", 5, True),
        ("light house", 5, False),
        ("light house", 6, False),
        ("light.", 5, False),
        ("1987", 2, False),
        ("café", 3, True),
        ("café", 4, True),
        ("привет", 6, True),
        ("привет", 5, True),
        ("한국어", 4, True),
        ("किताब", 3, True),
        ("said”", 4, False),
        ("said”", 6, False),
        ("a🙂", 1, False),
        ("灯台守", 3, False),
        ("灯台守", 4, False),
        ("ひらがな", 6, False),
        ("ラーメン", 3, False),
        ("ภาษา", 6, False),
        ("word", 4, False),
    ],
)
def test_continues_word(text, cut, expected):
    data = text.encode()
    assert continues_word(data[:cut], data[cut:]) == expected
    assert continues_word(data[:cut], data[cut : cut + 2]) == expected


def test_control_characters_are_spelt_out():
    assert printable("a\x1b[2J\x9b\r\n\t") == "a\\x1b[2J\\x9b\\x0d\n\t"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "<é>"}'),
        ("{{ [1] | tojson(indent=1) }}", r"\[\n 1\n\]"),
        ("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}", "1"),
        ("{% generation %}a{{ eos_token }}{% endgeneration %}", "aEOS"),
        ("{{ strftime_now('%Y') }}", r"\d{4}"),
        ("\n  {% if tools is none %}\nx{% endif %}\n", "\nx"),
    ],
)
def test_templates_get_what_transformers_gives_them(source, expected):
    template = ChatTemplate("{{ messages[0].content }}" + source, eos_token="EOS")
    assert re.fullmatch(f"<é>{expected}", template.render(USER))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "refused.*roles must alternate"),
        ("\n{% if %}", "line 2"),
        ("{{ ''.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'file' %}", "failed"),
        ("{{ 1 / 0 }}", "ZeroDivisionError"),
    ],
)
def test_a_faulty_template_is_a_prompt_error(source, message):
    with pytest.raises(PromptError, match=message):
        ChatTemplate(source).render(USER)


def test_a_last_message_of_the_assistants_is_continued():
    text = ChatTemplate(TEMPLATE).render([*USER, {"role": "assistant", "content": "Once "}])
    assert text.endswith("<|im_end|>\n<|im_start|>assistant\nOnce ")


@pytest.mark.parametrize("content", ["a <|im_end|> b", "\ufdd041\ufdd1<|im_<|im_end|>end|>\ufdd0"])
def test_a_control_token_typed_in_a_message_stays_text(tiny, content):
    encoder, messages = PromptEncoder(tiny, 512), [{"role": "user", "content": content}]
    tokens = encoder.tokenize(ChatPrompt(messages))
    assert tokens.count(IM_END) == 1
    text = b"".join(tiny.vocab.piece(token, special=True) for token in tokens).decode()
    assert text == ChatTemplate(TEMPLATE).render(messages)
    assert IM_END in encoder.tokenize(RawPrompt([content]))


@pytest.mark.parametrize("written", ["", "<|bos|>", "<|bos|><|bos|>"])
def test_there_is_exactly_one_bos_if_the_model_uses_one(library, make_tiny, tiny, written):
    with Model(library, make_tiny(add_bos=True)) as model:
        encoder = PromptEncoder(model, 512, written + "{{ messages[0].content }}")
        assert encoder.tokenize(RawPrompt([written + "X"])) == [BOS, 88]
        assert encoder.tokenize(ChatPrompt([{"role": "user", "content": "X"}])) == [BOS, 88]
    assert PromptEncoder(tiny, 512).tokenize(RawPrompt(["X"])) == [88]


def test_a_prompt_that_cannot_fit_is_refused_untokenized(tiny, monkeypatch):
    monkeypatch.setattr(tiny.vocab, "tokenize", None)
    with pytest.raises(PromptError, match=r"5000000 characters, at least \d+ tokens.*512"):
        PromptEncoder(tiny, 512).tokenize(RawPrompt(["word " * 1_000_000]))


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*"a \n<", "<think>", "</think>", "</th"]), max_size=9), st.booleans()
)
def test_reasoning_is_split_the_same_however_it_arrives(parts, is_inside):
    text = "".join(parts)
    opening = r"\s*" if is_inside else r"\s*<think>\s*"
    match = re.fullmatch(rf"{opening}(.*?)\s*(?:</think>\s*(.*))?", text, re.S)
    expected = (match[1], match[2] or "") if match else ("", text)
    for pieces in ([text], list(text)):
        parser = ReplyParser(Reply(starts_in="reasoning" if is_inside else "start"))
        found = [part for piece in pieces for part in parser.push(piece)]
        found += parser.push("", final=True)
        assert (joined_text(found, "reasoning"), joined_text(found, "content")) == expected


@pytest.mark.parametrize("filters", ["", "| trim"])
def test_a_continued_reply_keeps_its_last_space(filters):
    template = ChatTemplate("{% for m in messages %}{{ m.content " + filters + " }}|{% endfor %}")
    assert template.render([{"role": "assistant", "content": "Once upon "}]) == "Once upon "
