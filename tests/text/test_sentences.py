"""Sentence ends in many languages, and the space before a suffix."""

import pytest
from support.scripted import write_speaker
from support.templates import PLAIN

from entropy_sampler import EntropySampler
from entropy_sampler.prompt.breaks import next_break
from entropy_sampler.sampling.divergence import Divergence, Siblings
from entropy_sampler.text.sentences import ends_sentence, needs_space_before
from entropy_sampler.tuning.texts import overlap
from llama_capi import Model

SCRIPTS = [
    ["1", " the", " depths", " of", " night"],
    ["2", "Viens", ".", " »", " Elle", " part"],
    ["3", "वह", " आया", "।", " फिर", " गया"],
]


@pytest.fixture(scope="module")
def speaker(library, tmp_path_factory):
    path = write_speaker(tmp_path_factory.mktemp("speaker"), PLAIN, SCRIPTS)
    with EntropySampler(path, n_ctx=256, temperature=0) as sampler:
        yield sampler, Model(library, path).vocab


@pytest.mark.parametrize(
    "text",
    [
        "Go.",
        "« Viens. »",
        "«Viens\u202f!\u202f»",
        "„Komm!“",
        "आया।",
        "لماذا؟",
        "「来い。」",
        "*So…*",
    ],
)
def test_a_sentence_ends(text):
    assert ends_sentence(text)


@pytest.mark.parametrize("text", ["Go,", "Go. «", "Go. ", "Go.(", "Geh. »K", "आया"])
def test_a_sentence_does_not_end(text):
    assert not ends_sentence(text)


def test_what_needs_a_space_before_it():
    assert all(map(needs_space_before, ["By", "« Non", "¿Qué", "„Ja", "Утром", "फिर", "12"]))
    assert not any(map(needs_space_before, [" By", ", and", "\nBy", "朝", ""]))
    assert all(map(needs_space_before, ["$5 each", "— Bonjour", "'Tis", "'so be it'", '"No']))
    assert not any(map(needs_space_before, ['" she said.', "'s hat", "” She", "’ll go", "—and"]))


@pytest.mark.parametrize(
    ("options", "cause", "text"),
    [
        ({"max_tokens": 3}, "max_tokens", " the depths of "),
        ({"stop": "night"}, "stop_string", " the depths of "),
        ({"stop": " night"}, "stop_string", " the depths of "),
        ({}, "end", " the depths of night "),
        ({"grammar": 'root ::= " the" " depths"?'}, "grammar", " the depths"),
        ({"grammar": "root ::= [ a-z]+"}, "end", " the depths of night"),
    ],
)
def test_a_gap_ends_in_a_space_unless_a_grammar_decides(speaker, options, cause, text):
    result = list(speaker[0].stream("1", suffix="By morning", **options))[-1].result
    assert (result.text, result.finish_cause) == (text, cause)


@pytest.mark.parametrize(
    ("prompt", "count", "suffix", "text"),
    [
        ("« 2", 4, "Le soir", "Viens. » "),
        ("« 2", 2, "Vite. »", "Viens. "),
        ("3", 4, "सुबह", "वह आया। "),
    ],
)
def test_a_gap_ends_with_its_sentence_and_its_quotation(speaker, prompt, count, suffix, text):
    assert speaker[0].generate(prompt, count, suffix=suffix) == text


def test_a_window_is_cut_after_a_hindi_sentence(speaker):
    tokens = speaker[1].tokenize("वह आया। फिर गया")
    assert next_break(tokens, range(1, 5), speaker[1], b"") == 3


def test_a_name_may_start_with_any_capital(smol):
    siblings, vocab = Siblings(), smol.vocab
    (before,), (name, *_) = vocab.tokenize(" vit"), vocab.tokenize(" Émile")
    Divergence(siblings, 0, [], vocab).record(before, name, 9)
    assert Divergence(siblings, 1, [], vocab).taken(9) == {name}
    assert overlap(["Тут жила Анна.", "Там была Анна."], "").names == 1
