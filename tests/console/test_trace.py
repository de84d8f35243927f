"""`--trace`, and the facts of a step that it rests on."""

import io
import re

import pytest
from support.driving import alone, cli

from entropy_sampler import Candidate, Settings, Step, Token
from entropy_sampler.console.trace import Trace

ESCAPE = "\x1b]0;owned\x07\x9b"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def token(text, entropy, *, plain=1, **facts):
    candidates = (Candidate(2, "\x1b[2J", 0.5, 0.1), Candidate(1, text, 0.25, entropy))
    return Token(text, Step(1, 0.5, candidates, plain_token_id=plain, **facts))


TOKENS = [
    token("It", None),
    token(" rained", 0.9, plain=2, preceding_entropy=0.1),
    token(ESCAPE, None),
]


@pytest.fixture(autouse=True)
def _ordinary_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("NO_COLOR", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)


def shown(events, in_detail=False, **settings):
    out = Terminal()
    assert list(Trace(Settings(**settings), in_detail).showing(events, out)) == events
    assert not re.search("[\x1b\x07\x9b]", re.sub(r"\x1b\[[\d;]+m", "", out.getvalue()))
    return out.getvalue()


def test_colour_shows_the_entropy_and_an_underline_the_change():
    text, _, scale, mark = shown(TOKENS).splitlines()
    assert text == "\x1b[38;5;33mIt\x1b[0m \x1b[4;38;5;197mrained\x1b[0m\\x1b]0;owned\\x07\\x9b"
    assert "\x1b[38;5;197m0.8-1" in scale
    assert mark.startswith("\x1b[4mlook-ahead changed")


def test_no_color_gets_marks_in_place_of_escapes(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    assert shown(TOKENS).startswith("It▁ [rained]█\\x1b")
    by_mode = shown([token("Hm", 0.9, mode="think")], strategy="entropix")
    assert by_mode.startswith("Hm⁴\n")
    assert "think⁴" in by_mode
    assert "\x1b" not in shown(TOKENS) + shown(TOKENS, in_detail=True)


@pytest.mark.parametrize(
    ("name", "scores"), [("entropy", ["0.071", "0.400"]), ("certainty", ["0.524", "0.034"])]
)
def test_the_detailed_form_lists_p_h_and_the_score(name, scores):
    text = shown(TOKENS, True, entropy_ceiling=0.8, future_score=name)
    lines = re.sub(r"\x1b\[[\d;]+m", "", text).splitlines()
    second = lines.index(next(line for line in lines if line.startswith("2. alpha 0.50")))
    assert [line.split() for line in lines[second + 1 : second + 3]] == [
        ["~", r"'\x1b[2J'", "0.500", "0.100", scores[0]],
        [">", "'", "rained'", "0.250", "0.900", scores[1]],
    ]


@pytest.mark.parametrize("alpha", [0, 0.5, 1])
def test_a_step_knows_what_plain_sampling_would_draw(tiny, make_engine, alpha):
    engine, changed = make_engine(tiny), 0
    for seed in range(40):
        options = {"seed": seed, "max_tokens": 2, "ignore_eos": True, "word_depth": 0}
        options["confidence_threshold"] = 1
        first, second = alone(engine, [seed], alpha=alpha, exhaustive=True, **options).steps
        assert first.plain_token_id == alone(engine, [seed], alpha=-1, **options).steps[0].token_id
        chosen = next(each for each in first.candidates if each.id == first.token_id)
        assert second.preceding_entropy == pytest.approx(chosen.future_entropy)
        changed += first.plain_token_id != first.token_id
    assert changed


def test_a_pipe_gets_the_text_and_stderr_the_trace(tiny):
    command = ("generate", "Hi", "-m", tiny.path, "-n", 20, "--seed", 1)
    traced = cli(*command, "--trace")
    assert traced.stdout == cli(*command).stdout
    assert "future entropy" in traced.stderr
    assert "\x1b" not in traced.stderr
