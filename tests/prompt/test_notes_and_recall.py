"""Notes and recall: what the model is given of a text that is longer than its context."""

import os
import random

import pytest
from support.scripted import write_speaker
from support.templates import PLAIN, REPLY

from entropy_sampler import EntropySampler, PromptError, Settings
from entropy_sampler.prompt.encoder import PromptEncoder
from entropy_sampler.prompt.inputs import ChatPrompt, RawPrompt
from entropy_sampler.prompt.recall import search
from entropy_sampler.text.notes import fold, parse_notes

WORDS = "the road was long and grey when they came down to it in rain or wind"
FACT = "At the harvest dance Ottilie wore a shawl of saffron wool."
CUE = "He remembered how Ottilie had danced, in her shawl of"
NOTES = "It is 1920.\nKeys: Ann, the pilot\nAnn is left-handed.\nKeys: Bo\nBo is a dog."


def filler(sentences, seed=0):
    chance = random.Random(seed)
    words = WORDS.split()
    lines = (" ".join(chance.choices(words, k=11)).capitalize() + "." for _ in range(sentences))
    return "".join(line + chance.choice("   \n").replace("\n", "\n\n") for line in lines)


def given(model, prompt, limit=2048, template=PLAIN + REPLY, **settings):
    encoder = PromptEncoder(model, limit, template)
    prompt = RawPrompt([prompt]) if isinstance(prompt, str) else prompt
    tokens, layout = encoder.encode(prompt, Settings(max_tokens=100).updated(settings))
    assert len(tokens) + 100 <= limit
    return encoder.tokenizer.decode(tokens) + layout.healing.text.decode(), layout


@pytest.mark.parametrize(
    ("key", "text", "is_named"),
    [
        ("Ann", "Then ANN\u2019s turn came.", True),
        ("Ann", "Anna and Joann", False),
        ("the pilot", "the\npilot", True),
        ("O'Hara", "O\u2019Hara", True),
        ("Straße", "STRASSE", True),
        ("Zoe\u0308", "Zo\u00eb", True),
        ("Zoe", "Zoe\u0308", False),
        ("Ann; Bo", "Bo", True),
        ("太郎", "山田太郎は", True),
        ("a.b (c)", "axb (c)", False),
    ],
)
def test_a_key_is_named_as_whole_words_in_any_case(key, text, is_named):
    (note,) = parse_notes(f"keys: x, {key}\nA note.")
    assert (note.last_mention(fold(text)) >= 0) == is_named


@pytest.mark.parametrize("template", [PLAIN + REPLY, None])
def test_a_note_enters_when_the_text_or_the_direction_names_it(smol, template):
    def notes_in(text, **settings):
        seen = given(smol, text, template=template, notes=NOTES, **settings)[0]
        assert seen.endswith(text)
        return [word for word in ("1920", "left-handed", "a dog", "Keys") if word in seen]

    assert notes_in("The boat left") == ["1920"]
    assert notes_in("The pilot left") == ["1920", "left-handed"]
    assert notes_in("The boat left", direction="Bo barks.") == ["1920", "a dog"]


def test_the_notes_that_were_named_last_get_the_room(smol):
    notes = "".join(f"Keys: n{n}\nNote {n} says {filler(8, n)}\n" for n in range(20))
    seen, layout = given(smol, " ".join(f"n{n}" for n in range(20)), notes=notes)
    kept = [n for n in range(20) if f"Note {n} says" in seen]
    assert kept == list(range(layout.notes_left_out, 20))
    assert 0 < len(kept) < 20
    with pytest.raises(PromptError, match="always apply"):
        given(smol, "Once", notes=filler(200))


def test_a_passage_from_beyond_the_window_is_recalled(smol):
    book = f"{filler(300)}\n\n{FACT}\n\n{filler(900, 1)}\n\n{CUE}"
    seen, layout = given(smol, book, recall=True)
    assert FACT in seen
    assert seen.endswith(CUE)
    assert book[layout.window_start :][:200] in seen
    assert FACT not in given(smol, book, context_shift=True)[0]


def test_a_chat_recalls_the_turns_that_it_drops(smol):
    contents = [FACT, *(filler(10, n) for n in range(59)), "What did Ottilie wear at the dance?"]
    turns = [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]
    chat = ChatPrompt([{"role": "system", "content": "Be brief."}, *turns])
    seen, layout = given(smol, chat, recall=True)
    assert seen.startswith(f"<system>Be brief.<user>{contents[layout.window_start][:40]}")
    assert FACT in seen.rpartition("<user>")[2]


def test_a_text_that_fits_stays_as_it_is(smol):
    assert given(smol, text := f"{FACT} {filler(20)}{CUE}", recall=True)[0] == text


@pytest.mark.parametrize("scene", ['" OR * NEAR( ^a:b', "\0", "", "x" * 100_000])
def test_a_scene_is_no_query(scene):
    assert search(f"{filler(50)}{FACT}", scene, "the saffron")[0][1].endswith(FACT)


def test_a_script_without_spaces_is_searched():
    earlier = "雨が降っていた。" * 200 + "花子は黄色い着物を着ていた。" + "風が吹いた。" * 200
    assert "黄色い" in search(earlier, "あの日の花子の着物は", "")[0][1]


@pytest.mark.parametrize("limit", [4096, 8192])
def test_twenty_continues_reuse_most_of_their_prompts(smol, limit):
    chance, encoder = random.Random(0), PromptEncoder(smol, limit)
    names = [f"Name{n}" for n in range(200)]

    def passage(seed):
        return f"{filler(8, seed)}{chance.choice(names)} met {chance.choice(names)}. "

    text = "".join(map(passage, range(400)))
    notes = "".join(f"Keys: {name}\n{name} is tall.\n" for name in names[:10])
    settings = Settings(max_tokens=100, recall=True, notes=notes)
    before, reused, total = encoder.encode(RawPrompt([text]), settings).tokens, 0, 0
    for seed in range(20):
        tokens = encoder.encode(RawPrompt([text := text + passage(-seed)]), settings).tokens
        reused, total = reused + len(os.path.commonprefix([before, tokens])), total + len(tokens)  # noqa: RUF071
        before = tokens
    assert reused / total >= 0.8


def test_the_model_reads_the_passage_that_it_rewrites(smol):
    prompt = RawPrompt(["She came in. "], " Then he left.")
    seen, layout = given(smol, prompt, rewrite="He was very sad.", direction="shorter")
    request = seen.rpartition("<user>")[2]
    assert all(words in request for words in ("He was very sad.", "shorter"))
    assert "She came in." in seen
    assert layout.min_tokens == 0


def test_long_notes_leave_the_text_room(smol):
    keyed = "".join(f"Keys: n{n}\n{filler(10, n)}\n" for n in range(20))
    text = f"{filler(10, 99)}{CUE}"
    seen, layout = given(smol, text, recall=True, max_tokens=-1, notes=f"{filler(75)}\n{keyed}")
    assert (layout.window_start, seen.endswith(CUE)) == (0, True)


def test_a_reply_that_is_longer_than_the_window_keeps_its_request(smol):
    turns = [("user", "Write a book."), ("assistant", f"{filler(400)}{CUE}")]
    seen = given(smol, ChatPrompt([{"role": r, "content": c} for r, c in turns]), recall=True)[0]
    assert "Write a book." in seen
    assert seen.endswith(CUE)


def test_a_rewritten_paragraph_ends_at_the_next_blank_line(library, tmp_path):
    path = write_speaker(tmp_path, PLAIN + REPLY + "?", [["?", "Short.", "\n\n", "More."]])
    with EntropySampler(path) as sampler:
        results = [list(sampler.stream("Hi", rewrite=r))[-1].result for r in ("A.", "A.\n\nB.")]
    assert [result.text for result in results] == ["Short.", "Short.\n\nMore."]
    assert (results[0].finish_cause, results[0].stop_string) == ("end", None)
