"""Rewinds and masks in the engine, and look-ahead with every stage on."""

import json
import re
import string

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.architectures import write_model
from support.driving import Run, alone, assert_refused, cli, drain

from entropy_sampler import SettingsError
from entropy_sampler.sampling.selector import Selector
from entropy_sampler.text.phrases import Phrases, Scan
from llama_capi import Model

PROMPT = list(b"It was ")
ENDLESS = {"ignore_eos": True, "max_tokens": 80}
# The tiny model then writes little but these.
FEW_LETTERS = {"logit_bias": dict.fromkeys(b"abAB ", 9)}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"enum": ["Åsa", "Bo"]},
        "age": {"type": "integer", "minimum": 1, "maximum": 99},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}


@settings(max_examples=400)
@given(
    text=st.text("aAbß한 ", max_size=10),
    phrases=st.lists(st.text("aBsß한 ", min_size=1, max_size=3), min_size=1, max_size=3),
    sizes=st.lists(st.integers(1, 4), min_size=30, max_size=30),
)
def test_a_phrase_is_found_at_the_token_where_it_began_however_it_is_cut(text, phrases, sizes):
    data, token_of_byte = text.encode(), [n for n, size in enumerate(sizes) for _ in range(size)]
    places = [
        token_of_byte[len(text[:i].encode())] for i, c in enumerate(text) for _ in c.casefold()
    ]
    hits = [(text.casefold().find(p.casefold()), len(p.casefold())) for p in phrases]
    first = min(((at + size, at) for at, size in hits if at >= 0), default=None)

    scan, banned, held_from = Scan(), Phrases(tuple(phrases)), 0
    for place, size in enumerate(sizes):
        held_from = place if scan.open_from is None else scan.open_from
        scan, data = banned.advance(scan, data[:size], place), data[size:]
        if scan.found_at is not None:
            break
    assert scan.found_at == (first and places[first[1]])
    assert scan.found_at is None or scan.found_at >= held_from


@pytest.mark.parametrize("is_recurrent", [False, True])
@pytest.mark.parametrize("preset", ["plain", "default", "mirostat", "entropix"])
def test_a_banned_phrase_is_never_shown(tiny, make_engine, tmp_path, preset, is_recurrent):
    model, shared = tiny, {**FEW_LETTERS, **ENDLESS}
    if is_recurrent:
        model = Model(tiny.library, write_model(tmp_path / "m.gguf", "mamba"))
        shared["logit_bias"] = {3 + byte: 7 for byte in b"abAB "}
    engine = make_engine(model)
    free = alone(engine, PROMPT, preset, **shared).result.text
    phrases = [match.swapcase() for match in re.findall("[abAB ]{3}", free)[1:4]]
    run = alone(engine, PROMPT, preset, banned_strings=phrases, **shared)
    assert len(phrases) == 3
    assert not any(phrase.lower() in run.result.text.lower() for phrase in phrases)
    assert "".join(event.text for event in run.events) == run.result.text
    assert [step.token_id for step in run.steps] == run.result.token_ids
    assert (len(run.steps), run.result.stats.rewinds > 0) == (80, True)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text("ab ", min_size=2, max_size=7), min_size=1, max_size=30), st.integers(0, 99)
)
def test_overlapping_phrases_never_take_back_what_was_sent(tiny, make_engine, phrases, seed):
    shared = {"banned_strings": phrases, "seed": seed, "grammar": "root ::= [ab ]+", **ENDLESS}
    run = alone(make_engine(tiny, n_ctx=64), PROMPT, "plain", **shared)
    assert [step.token_id for step in run.steps] == run.result.token_ids
    assert not any(phrase in run.result.text for phrase in phrases)


def test_a_ban_that_is_never_met_changes_nothing(tiny, make_engine):
    engine = make_engine(tiny)
    banned = alone(engine, PROMPT, banned_strings=["never written"], **ENDLESS).result
    assert banned.token_ids == alone(engine, PROMPT, **ENDLESS).result.token_ids


def test_a_rewind_goes_to_the_phrases_first_token_and_forbids_only_that(tiny, make_engine):
    engine, greedy = make_engine(tiny), {"temperature": 0, "grammar": "root ::= [a-z]*", **ENDLESS}
    free = alone(engine, PROMPT, "plain", **greedy)
    phrase = free.result.text[10:15]
    start = free.result.text.index(phrase)
    banned = alone(
        engine, PROMPT, "plain", banned_strings=[phrase.upper()], top_k=2, min_p=0, **greedy
    )
    runner_up = (
        alone(engine, PROMPT, "plain", top_k=2, min_p=0, **greedy).steps[start].candidates[1]
    )
    assert banned.result.token_ids[: start + 1] == [*free.result.token_ids[:start], runner_up.id]


@pytest.mark.parametrize(
    "method", [{"mirostat": 2}, {"adaptive_target": 0.3}, {"strategy": "entropix"}]
)
def test_a_rewind_takes_all_state_back_but_the_draw_number(tiny, make_engine, monkeypatch, method):
    seen, keys, select = [], [], Selector.select

    def record(selector, pool, history, state, noise, *rest):
        del seen[len(history) - len(PROMPT) + 1 :]
        if len(seen) > len(history) - len(PROMPT):
            assert seen.pop() == state
        seen.append(state)
        keys.append(noise.stop_uniform)
        return select(selector, pool, history, state, noise, *rest)

    monkeypatch.setattr(Selector, "select", record)
    wave = {"wave_period": 7, "wave_amplitude": 0.5, "repeat_penalty": 1.05, **method}
    engine = make_engine(tiny)
    run = alone(
        engine, PROMPT, banned_strings=["ab", "ba", "a a"], **wave, **FEW_LETTERS, **ENDLESS
    )
    assert len(set(keys)) == len(keys) >= 80 + run.result.stats.rewinds > 85
    monkeypatch.undo()
    free = alone(engine, PROMPT, **wave, **ENDLESS)
    assert [step.alpha for step in run.steps] == [step.alpha for step in free.steps]


def test_rows_after_a_rewind_are_those_of_a_fresh_prefill(tiny, make_engine):
    engine, shared = (
        make_engine(tiny),
        {"repeat_penalty": 1.2, "min_p": 0, **FEW_LETTERS, **ENDLESS},
    )
    run = alone(engine, PROMPT, banned_strings=["ab", "ba"], **shared)
    assert run.result.stats.rewinds > 0
    for index, step in enumerate(run.steps[::4]):
        prompt = PROMPT + run.result.token_ids[: 4 * index]
        fresh = {
            c.id: c.p
            for c in alone(engine, prompt, **shared | {"max_tokens": 1}).steps[0].candidates
        }
        # A forbidden token scales all of the others' p alike.
        ratios = [c.p / fresh[c.id] for c in step.candidates if c.id in fresh]
        assert ratios == pytest.approx([ratios[0]] * len(ratios), rel=1e-3)


def test_stop_strings_see_only_committed_text(tiny, make_engine):
    shared = {"grammar": 'root ::= "XY" ("ab" | "cd") "Z!"', "logit_bias": {97: 30}}
    run = alone(make_engine(tiny), PROMPT, banned_strings=["ab"], stop=["Ya", "Z"], **shared)
    assert (run.result.text, run.result.stop_string) == ("XYcd", "Z")
    assert bytes(run.result.token_ids) == b"XYcdZ"


def test_when_every_continuation_is_banned_it_rewinds_further(tiny, make_engine):
    shared = {"grammar": 'root ::= "q" [0-2] | "z9"', "logit_bias": {ord("q"): 30}}
    result = alone(make_engine(tiny), PROMPT, banned_strings=["0", "1", "2"], **shared).result
    assert (result.text, result.is_stuck) == ("z9", False)


def test_when_everything_is_banned_it_ends_within_a_bound(tiny, make_engine):
    engine = make_engine(tiny)
    shared = {"grammar": "root ::= [a-z]+", "ignore_eos": True}
    pairs = [a + b for a in string.ascii_lowercase for b in string.ascii_lowercase]
    for phrases, longest in ((list(string.ascii_lowercase), 0), (pairs, 1)):
        result = alone(engine, PROMPT, banned_strings=phrases, **shared).result
        assert (result.finish_reason, result.is_stuck) == (
            "stop" if result.text else "length",
            True,
        )
        assert len(result.text) <= longest
        assert result.stats.rewinds <= 260


@pytest.mark.parametrize("preset", ["plain", "default", "article", "xtc", "mirostat", "entropix"])
def test_the_text_follows_the_grammar_or_schema(tiny, make_engine, preset):
    engine = make_engine(tiny, parallel=2)
    grammar = 'root ::= word (", " word){2} "."\nword ::= "é" [a-c]{1,3} | "<|im_end|>"'
    listed = Run(engine, PROMPT, preset, grammar=grammar, top_k=1 if preset == "plain" else None)
    record = Run(engine, PROMPT, preset, json_schema=SCHEMA, ignore_eos=True)
    drain(engine)
    word = r"(é[a-c]{1,3}|<\|im_end\|>)"
    assert re.fullmatch(rf"{word}, {word}, {word}\.", listed.result.text)
    value = json.loads(record.result.text)
    assert (value["name"] in ("Åsa", "Bo"), 1 <= value["age"] <= 99) == (True, True)
    assert (record.result.finish_reason, record.result.is_stuck) == ("stop", False)


def test_the_mask_comes_before_the_candidates(smol, make_engine):
    prompt = smol.vocab.tokenize("The capital of France is")
    run = alone(make_engine(smol), prompt, "article", grammar="root ::= [0-9]{2}")
    assert sorted(c.text for c in run.steps[0].candidates) == list(string.digits)
    assert sum(c.p for c in run.steps[0].candidates) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grammar": 'root ::= a\n\na ::= ("x"'}, "line 3"),
        ({"grammar": "root ::= missing"}, "line 1, column 10.*'missing' is not defined"),
        ({"grammar": 'root ::= "a"\nroot ::= "b"'}, "line 2.*twice"),
        ({"grammar": "root ::= [z-a]"}, "column 10.*backwards"),
        ({"grammar": 'root ::= "\\q"'}, "column 11.*escape"),
        ({"grammar": 'root ::= "a" )'}, "column 14"),
        ({"grammar": 'root ::= "a"{3,2}'}, "column 13"),
        ({"grammar": 'start ::= "a"'}, "root"),
        ({"grammar": "root ::= " + "(" * 5000 + '"a"' + ")" * 5000}, "nested"),
        ({"grammar": "root ::= " + ".? " * 2001}, "more than 2000"),
        ({"grammar": "".join(f"{n}::={n + 1} " for n in range(201)) + "201::=. root::=0"}, "200"),
        ({"grammar": "#" * 70_000}, "70000 characters; the limit is 65536"),
        ({"json_schema": '{\n"type": }'}, "line 2"),
        ({"json_schema": {"type": "thing"}}, "thing"),
        ({"json_schema": {"$ref": "#/absent"}}, "absent"),
        ({"json_schema": "{}", "grammar": 'root ::= "a"'}, "one of them"),
        ({"banned_strings": ["a" * 1025]}, "1024"),
        ({"think_text": "\udcff"}, "(?i)unicode"),
        ({"samplers": "top_k;top_q"}, "top_q"),
    ],
)
def test_a_bad_grammar_or_list_says_where(tiny, make_engine, changes, message):
    with pytest.raises(SettingsError, match=message):
        Run(make_engine(tiny), PROMPT, **changes)


def test_phrases_and_grammars_come_from_files(tiny, tmp_path):
    (tmp_path / "bans.txt").write_bytes("\r\n  A \r\n\r\nb\r\n".encode("utf-16"))
    (tmp_path / "g.gbnf").write_bytes("# Letters\r\nroot ::= [a-d]{9}\r\n".encode("utf-8-sig"))
    flags = ["generate", "Hi", "-m", tiny.path, "--grammar-file", tmp_path / "g.gbnf"]
    flags += ["--banned-strings-file", tmp_path / "bans.txt", "--banned-strings", "c"]
    assert cli(*flags).stdout == "d" * 9 + "\n"
    assert "no way on" in cli(*flags, "--banned-strings", "d").stderr
    assert_refused(cli(*flags, "--grammar", "x"), "one of them")


STAGES = {
    "repeat_penalty": st.floats(0.8, 1.5),
    "frequency_penalty": st.floats(-0.5, 1),
    "dry_multiplier": st.floats(0, 2),
    "dry_allowed_length": st.integers(0, 2),
    "top_n_sigma": st.floats(0.5, 3),
    "typical_p": st.floats(0.3, 1),
    "tfs_z": st.floats(0.8, 1),
    "top_h": st.floats(0.4, 1),
    "top_p": st.floats(0.5, 1),
    "min_p": st.floats(0, 0.1),
    "min_keep": st.integers(0, 4),
    "xtc_probability": st.floats(0, 1),
    "temperature": st.floats(0, 2),
    "dynatemp_range": st.floats(0, 1),
    "samplers": st.permutations(["penalties", "dry", "top_k", "typ_p", "min_p", "xtc", "temp"]),
    "strategy": st.just("entropix"),
    "go_back": st.just(True),
    "banned_strings": st.just(["a", "e", "ou"]),
    "grammar": st.just("root ::= [a-z ]+"),
    "alpha": st.floats(-1, 1),
    "wave_period": st.just(5),
    "fork_width": st.integers(1, 4),
}


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(changes=st.fixed_dictionaries({"seed": st.integers(0, 999)}, optional=STAGES))
def test_lazy_equals_exhaustive_with_any_stages_on(tiny, make_engine, changes):
    engine = make_engine(tiny, n_ctx=64)
    lazy, full = (
        alone(engine, PROMPT, max_tokens=12, exhaustive=e, **changes) for e in (False, True)
    )
    assert lazy.result.token_ids == full.result.token_ids


def test_a_phrase_saved_with_decomposed_accents_or_no_break_spaces_is_found():
    phrases = Phrases(("cafe\u0301\xa0noir",))
    assert phrases.advance(Scan(), "Café noir".encode(), 3).found_at == 3


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"enum": [1, -(2**63) + 1]}, "out of range"),
        ({"type": "integer", "const": -1e308}, "out of range"),
        ({"type": "number", "multipleOf": 2**31}, "rounder"),
        ({"type": "number", "multipleOf": 40_960_000}, "rounder"),
        ({"allOf": [{"multipleOf": 997}, {"multipleOf": 9.91}]}, "rounder"),
    ],
)
def test_a_schema_that_would_crash_or_stall_llguidance_is_refused(
    tiny, make_engine, schema, message
):
    with pytest.raises(SettingsError, match=message):
        Run(make_engine(tiny), [1], json_schema=schema)


def test_ordinary_numbers_in_a_schema_pass(tiny, make_engine):
    steps = {
        "a": {"multipleOf": 0.07},
        "b": {"multipleOf": 3600},
        "multipleOf": {"const": -(2**53)},
    }
    schema = {"anyOf": [{"const": -5, "maximum": 2**63 - 1}], "$defs": steps}
    assert alone(make_engine(tiny), [1], json_schema=schema).result.text == "-5"
