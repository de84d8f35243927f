"""Bans and stops in the forms that writers really give them."""

import itertools
import json
import unicodedata

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from support.driving import alone, assert_refused, cli
from support.scripted import write_speaker

from entropy_sampler import SettingsError
from entropy_sampler.files.phrase_lists import parse_phrase_list, phrase_warnings
from entropy_sampler.text.phrases import Phrases, Scan
from entropy_sampler.text.stream import TextStream
from entropy_sampler.text.word_history import plain_words
from llama_capi import Model

PHRASES = ["a testament to", "little did"]


@pytest.mark.parametrize(
    "text",
    [
        "a testament to\n\n little did \n",
        json.dumps(PHRASES),
        json.dumps(PHRASES, indent=2),
        repr(PHRASES),
        '"a testament to"\n"little did"',
        '"a testament to",\n"little did",',
        '"a testament to", "little did"',
        "“a testament to”\n“little did”",
        '[\n "a testament to", # So "tired".\n "little did",\n]',
        '["a testament to",\n "little did",]',
        'banned_strings = ["a testament to", "little did"]',
        'banned_strings = [\n"a testament to",\n"little did"\n]',
        '[["a testament to", 0.03], ["little did", 1]]',
        '[\n["a testament to", 0.03],\n["little did", 1e-3],\n]',
        '{"a testament to": 0.03, "little did": 7}',
        json.dumps({"banned_strings": PHRASES}),
        json.dumps({"temp": 1, "banned_tokens": '"a testament to"\n"little did"'}),
        "- a testament to\n- little did",
        '- "a testament to"\n- "little did"',
        "1. a testament to\n2. little did",
        "a testament to,\nlittle did,",
        "a testament to;\nlittle did",
        "1\ta testament to\n2\tlittle did",
        "a testament to,0.03\nlittle did,12",
        "a testament to\t3\t0.5\nlittle did\t12\t0.25",
        '"a testament to";0.03\n"little did";12',
        "```\na testament to\nlittle did\n```\n",
        f"```json\n{json.dumps(PHRASES)}\n```",
    ],
)
def test_each_form_of_a_list_gives_the_same_phrases(text):
    assert parse_phrase_list(text, "list").phrases == PHRASES
    assert not list(phrase_warnings(PHRASES, "list"))


def test_a_plain_list_keeps_its_punctuation():
    lines = ["[OOC", "[", '"', "* * *", "- and then", "However,", '"Well," she said', "1,000"]
    lines += ["'tis", "#1 fan", "route,66", "{", "]"]
    assert parse_phrase_list("\n".join(lines), "list").phrases == lines
    assert parse_phrase_list("```\na", "list").phrases == ["```", "a"]
    assert parse_phrase_list("[Author's note]", "list").phrases == ["[Author's note]"]
    assert parse_phrase_list('" rose "\n""No," he"\n"a\\nb"', "list").phrases == [
        " rose ",
        '"No," he',
        "a\nb",
    ]


@pytest.mark.parametrize(
    ("text", "item"),
    [
        ('[{"text": "a"}]', 1),
        ('{"slop": ["a", "b"]}', 1),
        ('["a", 5]', 2),
        ('{"banned_strings": ' * 600 + "[]" + "}" * 600, 1),
    ],
    ids=range(4),
)
def test_json_of_another_shape_is_refused(text, item):
    with pytest.raises(SettingsError, match=f"list is JSON, but item {item},.*not a phrase"):
        parse_phrase_list(text, "list")


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("tapestry,cliche", "two columns"),
        (r"\bdelve\b", "regular expression"),
        ("eyes (glint|gleam)", "regular expression"),
        ('"{{user}} smiles"', "macro"),
        ("tapestry, delve, testament", "several phrases"),
        ('["tapestry", "del', "JSON"),
    ],
)
def test_a_line_that_would_ban_nothing_is_named(text, kind):
    assert any(
        kind in doubt for doubt in phrase_warnings(parse_phrase_list(text, "list").phrases, "list")
    )


@pytest.mark.parametrize("separator", [",", ", ", ";", "\t", " | "])
def test_a_second_column_of_text_is_refused(separator):
    with pytest.raises(SettingsError, match="two columns"):
        parse_phrase_list(f"tapestry{separator}worn\ndelve{separator}worse", "list")


def test_a_list_may_hold_token_ids():
    assert parse_phrase_list('"dragon"\n[655]\n[1, 2]', "list") == (["dragon"], [655, 1, 2])


def test_turkish_letters_match_in_either_case():
    for one, other in [("ışık", "Işık"), ("ışık", "IŞIK"), ("için", "İçin"), ("ırmak", "Irmak")]:
        assert is_banned(one, other)
        assert is_banned(other, one)
        assert plain_words(one) == plain_words(other)
    assert is_banned("It", "it")
    assert not is_banned("kır", "kir")


def test_the_command_reads_such_files_and_warns(tiny, tmp_path):
    path = tmp_path / "bans.json"
    flags = ["generate", "Hi", "-m", tiny.path, "--grammar", "root ::= [a-c]{9}"]
    flags += ["--banned-strings-file", path]
    path.write_text('[["a", 0.03], ["b", 0.5], ["{{user}}", 1]]', "utf-16")
    outcome = cli(*flags, "--banned-strings", "slop.txt")
    assert outcome.stdout == "c" * 9 + "\n"
    assert all(part in outcome.stderr for part in ("macro", "--banned-strings-file"))
    report = json.loads(cli(*flags, "--stop", r"\nUser:\\n", "--json").stdout)
    assert report["settings"]["stop"] == ["\nUser:\\n"]
    path.write_text("[]")
    assert "bans nothing" in cli(*flags).stderr
    path.write_text("[{}]")
    assert_refused(cli(*flags), "bans.json", "not a phrase")


def is_banned(phrase, text):
    scan, phrases = Scan(), Phrases((phrase,))
    for place, byte in enumerate(text.encode()):
        if (scan := phrases.advance(scan, bytes([byte]), place)).found_at is not None:
            return True
    return False


@pytest.mark.parametrize(
    "spellings",
    [
        ["couldn't help", "couldn’t help", "COULDNʼT\xa0help"],
        ['said "no"', "said “no”", "said „no“"],
        ["well-worn", "well\u2011worn", "ｗｅｌｌ－ｗｏｒｎ"],
        ["flicker...", "ﬂicker…", "flick\xader...", "flicker\u200b..."],
        *([text, unicodedata.normalize("NFD", text)] for text in ("Café crème", "한국", "việt")),
    ],
)
def test_equivalent_spellings_match_each_other(spellings):
    for phrase, text in itertools.product(spellings, repeat=2):
        assert is_banned(phrase, f"So {text} it was"), (phrase, text)


@pytest.mark.parametrize(
    ("phrase", "text"),
    [("cafe", "café"), ("하", "한"), ("ㅠ", "규"), ("’", "'"), ("\xa0", " "), ("™", "batman")],
)
def test_a_ban_does_not_spread_to_other_text(phrase, text):
    assert is_banned(phrase, phrase)
    assert not is_banned(phrase, text)


@pytest.mark.parametrize(
    ("grammar", "bans", "expected"),
    [
        ('"I will have the " ("red" | "white")', ["have the red"], "I will have the white"),
        ('"I had " ("red wine with the fish" | "water")', ["fish"], "I had water"),
        ('("I" | "i") " have " ("red" | "5")', ["i have red", "nothing"], "i have 5"),
        ('"the " ("red" | "rose" | "white")', ["the red", "the white"], "the rose"),
        ('"the" (" a" | " 5")', ["the a"], "the 5"),
    ],
)
@pytest.mark.parametrize("preset", ["plain", "default"])
def test_a_ban_under_a_grammar_finds_the_other_way(
    tiny, make_engine, grammar, bans, expected, preset
):
    bias = dict.fromkeys([*b"re", 259, 276], 20)  # The last two are " a" and " r".
    shared = {"grammar": f"root ::= {grammar}", "banned_strings": bans, "logit_bias": bias}
    result = alone(make_engine(tiny), [72], preset, **shared).result
    assert (result.text.lower(), result.is_stuck) == (expected.lower(), False)
    assert result.stats.rewinds > 0


def test_a_ban_under_a_grammar_with_a_real_vocabulary(smol, make_engine):
    grammar = 'root ::= "I will have the " ("red" | "white")'
    prompt, engine = smol.vocab.tokenize("Red wine, red wine.\n"), make_engine(smol)
    for banned, other in (("red", "white"), ("white", "red")):
        result = alone(
            engine, prompt, "plain", grammar=grammar, banned_strings=[f"have the {banned}"]
        ).result
        assert result.text == f"I will have the {other}"


WORDS = st.text("ab ", min_size=1, max_size=3)


@settings(max_examples=120, derandomize=True, suppress_health_check=[*HealthCheck])
@given(
    st.lists(st.lists(WORDS, min_size=1, max_size=2), min_size=2, max_size=4),
    st.lists(st.text("ab ", min_size=2, max_size=5), min_size=1, max_size=4),
)
def test_a_text_is_stuck_only_if_the_grammar_has_none_without_a_ban(tiny, make_engine, parts, bans):
    grammar = "root ::= " + " ".join(f"({' | '.join(map(json.dumps, p))})" for p in parts) + ' "."'
    texts = {"".join(words) + "." for words in itertools.product(*parts)}
    free = {text for text in texts if not any(ban in text for ban in bans)}
    engine = make_engine(tiny, n_ctx=64)
    result = alone(engine, [72], "plain", grammar=grammar, banned_strings=bans).result
    assert not any(ban in result.text for ban in bans)
    assert result.text in free if free else result.is_stuck


def test_many_bans_under_a_grammar_do_not_count_as_stuck(tiny, make_engine):
    shared = {"grammar": "root ::= [a-z]{40}", "logit_bias": {ord("z"): -20}}
    bans = list("abcdefghijklmnopqrstuvwxy")
    result = alone(make_engine(tiny), [72], "plain", banned_strings=bans, **shared).result
    assert result.text == "z" * 40


@pytest.fixture(scope="module")
def speaker(library, tmp_path_factory):
    script = ["1", "Hi", "\n", "<turn>", "us", "er", "!"]
    path = write_speaker(tmp_path_factory.mktemp("speaker"), "", [script], control=["<turn>"])
    with Model(library, path) as model:
        yield model


@pytest.mark.parametrize(
    ("stop", "text", "is_met"),
    [
        ("<turn>user", "Hi\n", True),
        ("\n<turn>", "Hi", True),
        ("i\n<turn>u", "H", True),
        ("\nuser", "Hi", True),
        ("<turn>system", "Hi\nuser!", False),
        ("turn", "Hi\nuser!", False),
    ],
)
def test_a_stop_may_mix_control_tokens_and_text(speaker, make_engine, stop, text, is_met):
    run = alone(make_engine(speaker), b"1", "plain", stop=[stop, "<turn>x"], temperature=0)
    assert (run.result.text, run.result.stop_string) == (text, stop if is_met else None)
    assert "".join(event.text for event in run.events) == text


def test_a_ban_may_name_a_control_token(speaker, make_engine):
    def tokens(ban):
        shared = {"banned_strings": [ban], "temperature": 0, "max_tokens": 6}
        return alone(make_engine(speaker), b"1", "plain", **shared).result.token_ids

    assert tokens("<turn>user")[:2] == tokens("<turn>system")[:2]
    assert tokens("<turn>user")[2:3] != tokens("<turn>system")[2:3] == tokens("turn")[2:3]


@settings(max_examples=400, derandomize=True)
@given(st.text("ab#", max_size=10), st.lists(st.text("ab#", min_size=1, max_size=4), max_size=3))
@example("a#a#", ["aa#"])
def test_a_stop_with_a_control_token_ends_the_text_where_it_began(written, stops):
    stops, expected = [stop + "#" * ("#" not in stop) for stop in stops], written
    for end in range(len(written) + 1):
        if ended := [len(stop) for stop in stops if written[:end].endswith(stop)]:
            expected = written[: end - max(ended)]
            break
    stream = TextStream([stop.replace("#", "<c>") for stop in stops])
    texts = [
        stream.push(b"", control="<c>") if c == "#" else stream.push(c.encode()) for c in written
    ]
    assert "".join(texts) + stream.push(b"", final=True) == expected.replace("#", "")


@pytest.mark.parametrize(
    "text",
    [
        "ash: 12\nelm: 3\noak: 1",
        "ash  12\nelm  3\noak  1",
        "1 ash\n2 elm\n3 oak",
        "ash，\nelm，\noak",
        "ash,\nelm\noak,",
    ],
)
def test_counts_numbers_and_stray_commas_are_not_part_of_a_phrase(text):
    assert parse_phrase_list(text, "list") == (["ash", "elm", "oak"], [])


def test_one_line_may_end_in_a_comma_or_hold_token_ids():
    assert parse_phrase_list("dragon,", "list") == (["dragon"], [])
    assert parse_phrase_list('"dragon", [655]', "list") == (["dragon"], [655])
