"""What a GBNF grammar allows, asked of llguidance itself."""

import json

import pytest
from support.driving import cli

from entropy_sampler import Settings
from entropy_sampler.grammar.constraint import Constraint
from entropy_sampler.sampling.vocabulary import tokenize_continuation

LIST = 'root ::= "[" ws (item ("," ws item)*)? "]"\nitem ::= root | [0-9]+ # n\nws ::= | " "'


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
        (LIST, "[ 1,[], [22]]", "[[1]"),
    ],
)
def test_what_a_grammar_allows(tiny, grammar, good, bad):
    def allows(text):
        constraint = Constraint(Settings(grammar=grammar), tiny.vocab)
        for token in tokenize_continuation(tiny.vocab, text):
            if not constraint.allowed()[token]:
                return False
            constraint.accept(token)
        return constraint.is_satisfied

    assert (allows(good), allows(bad)) == (True, False)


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
