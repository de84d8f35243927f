"""What a GBNF grammar allows, asked of llguidance itself."""

import json
import re

import pytest
from support.driving import alone, cli
from support.tiny import IM_START

from entropy_sampler import Settings, SettingsError
from entropy_sampler.errors import ConstraintError
from entropy_sampler.grammar import lexemes
from entropy_sampler.grammar.constraint import Constraint
from entropy_sampler.text.vocabulary import tokenize_continuation

LIST = 'root ::= "[" ws (item ("," ws item)*)? "]"\nitem ::= root | [0-9]+ # n\nws ::= | " "'
SWALLOWING = 'root ::= item "\\n"\nitem ::= digit | "(" item ")"\ndigit ::= [0-9] [ \\n]*'
WORDS = '(w " "? | "(" root ")")+'


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (r'root ::= "\u00e9\u04100\U0001F600"', "éА0😀", "é䄀😀"),
        (r"root ::= [\u0410-\u044f]{3}", "Дом", "Dom"),
        (r"root ::= [^\x00-\x1f/]+", "a é", "a/"),
        ("root ::= . . [^]", "a\n한", "a\n"),
        ('root ::= "\\[\\]\\\\\\"\t\\x01\\x7f/"', '[]\\"\t\x01\x7f/', "[]"),
        (r"root ::= [a&&b~\]-]+", "&a]-~b", "c"),
        ('root ::= start Start 1st\nstart ::= "a"\nStart ::= "b"\n1st ::= "c"', "abc", "aac"),
        ('root ::= "a"{0} "b"{2,} "c"{ 0, 1 } "d"{0,}', "bbbdd", "abb"),
        ('root ::=\n  "a" |\n  ( "b"\n "#" )', "b#", "b"),
        ('root ::= [a-z]+ "x"', "xaxx", "xa"),
        (SWALLOWING, "(1 )\n", "(1\n"),
        (SWALLOWING, "1\n\n", "1 "),
        ('root ::= ("ab" | "abcd") "c" "e" | "(" root ")"', "(abce)", "(abe)"),
        ('root ::= "a"{2}{1,2} "b"+? "c"{1,99999}', "aaaacc", "aaac"),
        ("root ::= " + WORDS + "\nw ::= [a-z]+", "ab (cd e)f " * 60, "ab (cd"),
        (LIST, "[ 1,[], [22]]", "[[1]"),
        ('```gbnf\nroot ::= "```" [a-z]\n```\n', "```a", "a"),
    ],
)
@pytest.mark.parametrize("is_too_long_to_check", [False, True])
def test_what_a_grammar_allows(tiny, monkeypatch, grammar, good, bad, is_too_long_to_check):
    if is_too_long_to_check:
        monkeypatch.setattr(lexemes, "_MAX_STEPS", 0)
        grammar += "\n"  # The last grammar is kept compiled.

    def allows(text):
        constraint = Constraint(Settings(grammar=grammar), tiny.vocab)
        for token in tokenize_continuation(tiny.vocab, text):
            if not constraint.allowed()[token]:
                return False
            constraint.accept(token)
        return constraint.is_satisfied

    assert (allows(good), allows(bad)) == (True, False)


def test_a_text_follows_token_references(tiny, make_engine):
    grammar = 'root ::= <|im_start|> (!<[0-96,123-319]>){3} <[33]> "ok"'
    result = alone(make_engine(tiny), [1], grammar=grammar).result
    assert result.token_ids[0] == IM_START
    assert re.fullmatch("[a-z]{3}!ok", result.text)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("<think>", "column 10.*not one token"),
        ("<[320]>", "no token in 320"),
        ("<[5-]>", "expected ids"),
        ("!<[0-999]>", "every token"),
        (" ".join(f"<[{n}]>" for n in range(70)), "more than 64"),
    ],
)
def test_a_bad_token_reference_says_why(tiny, reference, message):
    with pytest.raises(SettingsError, match=message):
        Constraint(Settings(grammar=f"root ::= {reference}"), tiny.vocab)


def test_readings_of_a_text_cannot_multiply_without_end(tiny):
    constraint = Constraint(Settings(grammar="root ::= (. | !<[1]>)*"), tiny.vocab)
    for token in b"abcd":
        constraint.accept(token)
    with pytest.raises(ConstraintError, match="more than 16 ways"):
        constraint.accept(ord("e"))


def test_only_a_grammar_whose_work_keeps_growing_ends_with_an_error(smol):
    def follow(grammar):
        constraint = Constraint(Settings(grammar=grammar), smol.vocab)
        for token in smol.vocab.tokenize(" something" * 100):
            assert constraint.allowed()[token]
            constraint.accept(token)

    follow("root ::= root [a-z ] | [a-z ]")
    follow(f"root ::= {WORDS}\nw ::= [a-z ]+")
    with pytest.raises(ConstraintError, match="in many ways"):
        follow("root ::= root root | [a-z ]")


def chain_of_references(length):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
    return json.dumps({"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}, separators=",:")


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("--json-schema", chain_of_references(1650)),
        ("--grammar", "".join(f"{n:x}::={n + 1:x} " for n in range(6000)) + '1770::="a" root::=0'),
        (
            "--grammar",
            "".join(f"{n:x}::={n + 1:x}? " for n in range(5000)) + '1388::="a"0 root::=0',
        ),
        (
            "--grammar",
            "".join(f'{n:x}::={n + 1:x}*"b"' for n in range(4000)) + 'fa0::="a" root::=0',
        ),
    ],
    ids=["references", "rules", "recursive rules", "nested repeats"],
)
def test_the_longest_chain_within_the_size_limit_does_not_abort(tiny, flag, text):
    assert len(text) <= 65_536
    outcome = cli("generate", "Hi", "-m", tiny.path, "-n", 5, flag, text)
    assert outcome.returncode in (0, 1)
    assert "Traceback" not in outcome.stderr


def test_one_mask_of_a_very_wide_grammar_is_cut_short(smol):
    choices = "|".join(f'"{number:x}"' for number in range(9000))
    constraint = Constraint(Settings(grammar=f"root ::= ({choices}) root?"), smol.vocab)
    with pytest.raises(ConstraintError, match="too many of its rules apply at once"):
        constraint.allowed()


def test_the_text_around_a_grammar_may_hold_any_character(tiny):
    constraint = Constraint(Settings(grammar='root ::= "a"'), tiny.vocab, header='"\x7f\\')
    for token in b'"\x7f\\a':
        constraint.accept(token)
    assert constraint.is_complete
