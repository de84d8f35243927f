"""Small random grammars allow the same tokens here as in libllama, after every short text."""

import os
import random

import pytest
from support.native_grammar import NativeGrammar
from support.tiny import IM_END, IM_START

from entropy_sampler import Settings
from entropy_sampler.grammar.constraint import Constraint

ROUNDS = int(os.environ.get("GRAMMAR_ROUNDS", "60"))
SPACE_A, SPACE_B = 259, 260  # Tokens of two characters, which may span two lexemes.
CHARACTERS = ['"a"', '"b"', '" "', '"ab"', '"a b"', '""', "[ab]", "[a ]", "[^a]", "."]
WIDE = ['"é"', '"è"', '"aé"', "[é-ê]", "[aè]", '"a"']
TOKENS = ["<[97]>", "!<[98]>", "<|im_start|>", "!<|im_start|>", "<[32,98-99]>", f"<[{SPACE_A}]>"]
BOUNDED, ENDLESS = ["?", "{2}", "{0,2}", "{1,3}", "{2}?"], ["*", "+", "{2,}"]


def make_grammar(rng, atoms):
    """Every rule can end, and `plain` reaches no recursion, so it may become a lexeme.

    libllama refuses or hangs on left recursion, and on endless repeats of what may be empty.
    """
    may_be_empty = {'""', "root", "other"}

    def expression(depth, names):
        kind = rng.random()
        if depth == 0 or kind < 0.15:
            return rng.choice(names if names and rng.random() < 0.45 else atoms)
        parts = [expression(depth - 1, names) for _ in range(rng.randint(2, 3))]
        empty = [part in may_be_empty for part in parts]
        if kind < 0.45:
            repeat = rng.choice(BOUNDED if empty[0] else BOUNDED + 2 * ENDLESS)
            text = f"({parts[0]}){repeat}"
            is_empty = empty[0] or repeat in ("*", "?", "{0,2}", "{2}?")
        elif kind < 0.8:
            text, is_empty = f"({' '.join(parts)})", all(empty)
        else:
            text, is_empty = f"({' | '.join(parts)})", any(empty)
        may_be_empty.update([text] * is_empty)
        return text

    def recursive():
        again = f"{rng.choice(atoms[:3])} {expression(2, ['root', 'other', 'plain'])}"
        return f"{expression(1, ['plain'])} | {again}"

    plain = expression(2, [])
    may_be_empty.update(["plain"] * (plain in may_be_empty))
    root = f"{expression(2, ['plain', 'other'])} {expression(1, ['plain'])} | {recursive()}"
    return f"root ::= {root}\nother ::= {recursive()}\nplain ::= {plain}\n"


def compare(ours, theirs, letters, before, depth):
    """Returns after how many texts the masks were compared."""
    tokens, among = sum(before, ()), [*sum(letters, ()), IM_END]
    expected, mask = theirs.allowed_after(tokens, among), ours.allowed()
    if mask.sum() == 1 and (mask[SPACE_A] or mask[SPACE_B]):
        mask[32] = True  # Text that has to come next is only offered in its usual tokens.
    firsts = [letter[0] for letter in letters if len(letter) == 1] + [IM_END]
    assert mask[firsts].tolist() == [expected[token] for token in firsts], before
    assert ours.is_satisfied == expected[IM_END], before
    count = 1
    for letter in letters if depth else ():
        fits = expected[letter[0]]
        if letter[1:]:
            fits = fits and theirs.allowed_after([*tokens, letter[0]], among)[letter[1]]
            assert fits == (mask[letter[0]] and ours.allowed_after(letter[:1])[letter[1]]), before
        if fits:
            for token in letter:
                ours.accept(token)
            count += compare(ours, theirs, letters, [*before, letter], depth - 1)
            ours.rewind(len(letter))
    return count


@pytest.mark.parametrize(
    ("atoms", "letters"),
    [
        (CHARACTERS, [(97,), (98,), (32,), (SPACE_B,)]),
        (WIDE, [(97,), tuple("é".encode()), tuple("è".encode())]),
        (CHARACTERS[:7] + TOKENS, [(97,), (98,), (SPACE_A,), (IM_START,)]),
    ],
    ids=["characters", "characters that share a byte", "token references"],
)
def test_a_random_grammar_has_libllamas_language(tiny, atoms, letters):
    texts = 0
    for seed in range(ROUNDS):
        grammar = make_grammar(random.Random(seed), atoms)
        ours = Constraint(Settings(grammar=grammar), tiny.vocab)
        try:
            texts += compare(ours, NativeGrammar(tiny, grammar), letters, [], depth=3)
        except Exception as error:
            error.add_note(grammar)
            raise
    assert texts > 10 * ROUNDS
