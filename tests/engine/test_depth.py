"""Looking further than one token, and scores that are imported or see the text."""

import json

import numpy as np
import pytest
from support.architectures import write_model
from support.driving import CHEAP_ROWS, alone, assert_refused, cli, feed
from support.serving import assert_error, serving

from entropy_sampler import EntropySampler, Token
from entropy_sampler.sampling.rows import future_entropy
from llama_capi import Context, Model

PROMPT = list(b"It was a dark night")
OPEN = {"alpha": 0.5, "confidence_threshold": 1, "max_tokens": 20, "ignore_eos": True}
SCORES = "def ascii(logits, candidate, text):\n    return float(candidate.isascii())\n"


def test_h_is_the_mean_along_the_likeliest_path(tiny, make_engine):
    run = alone(make_engine(tiny), PROMPT, depth=3, word_depth=0, **OPEN)
    tokens, checked = list(PROMPT), 0
    with Context(tiny, n_ctx=512, n_threads=1, flash_attn=False, cache_type="f32") as context:
        for step in run.steps:
            for candidate in (c for c in step.candidates if c.future_entropy is not None):
                context.remove_sequence(0)
                rows = [feed(context, [*tokens, candidate.id])]
                while len(rows) < 3 and rows[-1].argmax() not in tiny.vocab.end_tokens:
                    rows.append(feed(context, [int(rows[-1].argmax())]))
                expected = np.mean([future_entropy(row, 20) for row in rows])
                assert candidate.future_entropy == pytest.approx(expected, abs=1e-4)
                checked += 1
            tokens.append(step.token_id)
    assert checked >= 20


@pytest.mark.parametrize("kind", ["tiny", "mamba", "gemma3"])
def test_at_any_depth_the_lazy_search_draws_as_the_exhaustive_one(
    library, tiny, make_engine, tmp_path, kind
):
    model = tiny if kind == "tiny" else Model(library, write_model(tmp_path / "m.gguf", kind))
    engine = make_engine(model, 64, fork_width=3)
    drafting = make_engine(model, 64, model.path, CHEAP_ROWS)
    ways = [(engine, {}), (engine, {"exhaustive": True, "fork_width": 3}), (drafting, {})]
    settings = OPEN | {"depth": 4, "max_tokens": -1}  # Up to the context's very end.
    deep = {tuple(alone(e, PROMPT, **way, **settings).result.token_ids) for e, way in ways}
    assert len(deep) == 1


def test_a_score_may_see_the_candidate_and_the_text(tiny):
    calls = []

    def score(logits, candidate, text):
        calls.append((text, candidate))
        return 0.5

    letters = dict.fromkeys(b"abc", 20)
    with EntropySampler(tiny.path, word_depth=0, logit_bias=letters, seed=1, **OPEN) as sampler:
        events = sampler.stream(
            "So", raw=True, future_score=score, exhaustive=True, min_p=0, top_k=3
        )
        pieces = [event.text for event in events if isinstance(event, Token)]
    assert {("So" + "".join(pieces[:n]), piece) for n, piece in enumerate(pieces)} <= set(calls)


def test_tune_sweeps_a_score_by_its_import_name(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(SCORES)
    (tmp_path / "p.txt").write_text("One.\nTwo.\n")
    command = ["tune", "-m", tiny.path, "--out", tmp_path / "run", "--rivals", "none", "-n", 30]
    command += ["--prompts", tmp_path / "p.txt", "--alpha", 0, "--seeds", 1]
    command += ["--grid", 'future_score=["entropy", "mine:ascii"]']
    assert_refused(cli(*command), "mine:ascii", "PYTHONPATH")
    assert cli(*command, env={"PYTHONPATH": tmp_path}).returncode == 0
    samples = [json.loads(line) for line in (tmp_path / "run/samples.jsonl").open()]
    broken = {s["configuration"]: s["text"].count("\ufffd") for s in samples}
    assert broken["future_score=mine:ascii"] < broken["future_score=entropy"]


def test_a_request_cannot_make_the_server_import(tiny):
    with serving(tiny.path) as server:
        reply = server.send("/completion", {"prompt": "a", "future_score": "antigravity:x"})
        assert_error(reply, 400, "future_score is certainty or entropy")
