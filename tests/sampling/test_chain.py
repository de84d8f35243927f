"""Each stage against libllama's own sampler, and those that it lacks against their definitions."""

import numpy as np
import pytest
from support.choosing import candidates_of, made_up_selector, offer_of
from support.driving import feed

from entropy_sampler import Settings
from entropy_sampler.bench.llama_samplers import LlamaChain
from entropy_sampler.sampling.chain import build_chain
from entropy_sampler.sampling.selector import Selector
from llama_capi import Context

OFF = Settings(alpha=-1, top_k=0, min_p=0)
STORY = (
    "The old house stood on the hill.\nThe old house creaked: the wind came in, and the wind came "
    'in again. "Who is there?" she said. The old house stood on the moor, and the wind came'
)


class NothingSpared:
    """The real vocabulary without end tokens or newlines, which our XTC treats differently."""

    end_tokens = suppressed_tokens = frozenset()

    def __init__(self, vocab):
        self._vocab, self.tokenize = vocab, vocab.tokenize

    def __len__(self):
        return len(self._vocab)

    def piece(self, token, *, special=False):
        return self._vocab.piece(token, special=True) if special else b"x"


@pytest.fixture(scope="module")
def cases(smol):
    """Rows with their histories: the model's own, and random ones with repetitive histories."""
    tokens, random = smol.vocab.tokenize(STORY), np.random.default_rng(0)
    cases = []
    with Context(smol, n_ctx=256, n_threads=2) as context:
        for end in (3, 11, 20, len(tokens) - 9, len(tokens)):
            cases.append((feed(context, tokens[context.positions(0).stop : end]), tokens[:end]))
    alphabet = [*smol.vocab.tokenize(" the wind came"), *smol.vocab.tokenize(":"), 57, 58]
    for index in range(12):
        history = random.choice(alphabet, 90, p=[0.55, 0.25, 0.1, 0.02, 0.04, 0.04]).tolist()
        history += history[10 : 10 + 4 * index]
        row = random.gumbel(0, 1.5 + index / 4, len(smol.vocab)).astype("f4")
        row[alphabet] = row.max() + random.normal(size=6)
        cases.append((row - row.max() * (index % 2), history))
    return cases


def chances_of(survivors):
    survivors = survivors[np.isfinite(survivors["logit"])]
    weights = np.exp(survivors["logit"].astype("f8") - survivors["logit"].max())
    return dict(zip(survivors["id"].tolist(), weights / weights.sum(), strict=True))


def assert_same(ours, theirs):
    mine = dict(zip(ours.tokens.tolist(), ours.chances(), strict=True))
    assert mine.keys() == theirs.keys()
    np.testing.assert_allclose([mine[t] for t in theirs], list(theirs.values()), 2e-3, 1e-7)


@pytest.mark.parametrize(
    ("names", "changes"),
    [
        ("penalties", {"repeat_penalty": 1.3}),
        ("penalties", {"frequency_penalty": 0.4, "presence_penalty": -0.7, "repeat_last_n": 9}),
        ("penalties", {"repeat_penalty": 0.8, "frequency_penalty": 0.1, "repeat_last_n": -1}),
        ("dry", {"dry_multiplier": 0.8}),
        ("dry", {"dry_multiplier": 0.3, "dry_base": 1.05, "dry_sequence_breakers": []}),
        ("dry", {"dry_multiplier": 2, "dry_allowed_length": 0, "dry_penalty_last_n": 30}),
        (
            "dry",
            {
                "dry_multiplier": 1,
                "dry_allowed_length": 1,
                "dry_sequence_breakers": ["d came", "IJ"],
            },
        ),
        ("top_n_sigma", {"top_n_sigma": 1.5}),
        ("top_k", {"top_k": 40}),
        ("typ_p", {"typical_p": 0.4}),
        ("top_k;typ_p", {"top_k": 50, "typical_p": 0.1, "min_keep": 7}),
        ("top_p", {"top_p": 0.7}),
        ("top_p", {"top_p": 0.1, "min_keep": 5}),
        ("min_p", {"min_p": 0.05}),
        ("min_p", {"min_p": 0.9, "min_keep": 3}),
        ("xtc", {"xtc_probability": 1, "xtc_threshold": 0.05}),
        ("top_k;xtc", {"xtc_probability": 1, "xtc_threshold": 0.05, "top_k": 6, "min_keep": 5}),
        ("temperature", {"temperature": 0.6}),
        ("top_k;temperature", {"top_k": 30, "dynatemp_range": 0.7, "dynatemp_exponent": 1.5}),
        (
            "temperature;top_k;top_p;min_p",
            {"temperature": 2, "top_k": 99, "top_p": 0.9, "min_p": 0.1},
        ),
        ("temperature;top_p", {"temperature": 0.7, "top_p": 0.8}),
        (
            "top_k;temperature;penalties;dry;min_p",
            {
                "top_k": 50,
                "temperature": 1.7,
                "presence_penalty": 1,
                "repeat_penalty": 1.1,
                "dry_multiplier": 0.5,
                "min_p": 0.1,
            },
        ),
        (
            "penalties;dry;top_k;typ_p;top_p;min_p;xtc;temperature",
            {
                "repeat_penalty": 1.1,
                "dry_multiplier": 0.8,
                "top_k": 40,
                "typical_p": 0.95,
                "top_p": 0.95,
                "min_p": 0.02,
                "xtc_probability": 1,
                "temperature": 0.8,
            },
        ),
    ],
)
def test_the_same_survivors_and_probabilities_as_libllama(smol, cases, names, changes):
    settings = OFF.updated({"samplers": names, **changes})
    selector = Selector(settings, NothingSpared(smol.vocab))
    has_acted = False
    for row, history in cases:
        theirs = LlamaChain(smol, settings, names.split(";"), len(row))
        theirs.accept(history)
        theirs.fill(row)
        survivors = theirs.apply()
        has_acted |= not np.array_equal(survivors["logit"], row)
        assert_same(candidates_of(selector, row, history), chances_of(survivors))
    assert has_acted


@pytest.mark.parametrize(
    ("names", "changes"),
    [
        ("temperature;mirostat", {"mirostat": 1, "mirostat_tau": 3, "temperature": 0.9}),
        ("temperature;mirostat_v2", {"mirostat": 2, "mirostat_eta": 0.3, "temperature": 1.2}),
        ("min_p;adaptive_p", {"adaptive_target": 0.3, "adaptive_decay": 0.7, "min_p": 0.01}),
    ],
)
def test_the_feedback_samplers_follow_libllamas_from_draw_to_draw(smol, cases, names, changes):
    settings = OFF.updated({"alpha": 0.5, **changes})
    assert not settings.looks_ahead
    theirs = LlamaChain(smol, settings, names.split(";"), len(smol.vocab))
    selector = Selector(settings, smol.vocab)
    state = selector.start
    for row, _ in cases:
        theirs.fill(row)
        selection = offer_of(selector, row, state=state)
        assert_same(selection.candidates, chances_of(theirs.apply()))
        theirs.accept([theirs.selected])
        state = selection.state_after(theirs.selected)


def kept(p, end_tokens=(), draw=0, **changes):
    selector = made_up_selector(OFF.updated(changes), len(p), end_tokens)
    candidates = candidates_of(selector, np.log(np.array(p, "f4")), draw=draw)
    assert np.isfinite(candidates.chances()).all()
    return candidates.tokens.tolist()


def test_xtc_skips_a_step_that_offers_the_end_token_or_a_newline():
    p = [0.01] * 12
    p[3], p[4], p[5] = 0.45, 0.3, 0.16
    assert kept(p, xtc_probability=1, end_tokens={0})[:2] == [5, 0]
    for end in (3, 5):
        assert kept(p, xtc_probability=1, end_tokens={end})[0] == 3
    p[4], p[ord("\n")] = 0.01, 0.3
    assert kept(p, xtc_probability=1)[0] == 3


def test_xtc_acts_at_its_probability():
    acted = [kept([0.6, 0.4], draw=draw, xtc_probability=0.3) == [1] for draw in range(1000)]
    assert 250 < sum(acted) < 350


@pytest.mark.parametrize(
    ("p", "z", "count"),
    [
        # The second differences are 0.2, 0.05, 0.02 and 0.02: running shares 0.69, 0.86, 0.93, 1.
        ([0.52, 0.23, 0.14, 0.10, 0.08, 0.08], 0.1, 1),
        ([0.52, 0.23, 0.14, 0.10, 0.08, 0.08], 0.87, 2),
        ([0.52, 0.23, 0.14, 0.10, 0.08, 0.08], 0.999, 3),
        ([0.52, 0.23, 0.14, 0.10, 0.08, 0.08], 1, 6),
        ([0.1] * 10, 0.5, 8),
        ([0.7, 0.3], 0.9, 1),
        ([1.0], 0.9, 1),
    ],
)
def test_tail_free(p, z, count):
    assert kept(p, tfs_z=z) == list(range(count))


@pytest.mark.parametrize("share", [0, 0.2, 0.4, 0.7, 0.99])
def test_top_h_keeps_the_longest_head_within_its_share_of_the_entropy(share):
    def entropy(q):
        return -(q / q.sum() * np.log(q / q.sum())).sum()

    p = np.sort(np.random.default_rng(1).dirichlet(np.full(40, 0.5)))[::-1]
    count = len(kept(p, top_h=share))
    assert entropy(p[:count]) <= share * entropy(p) < entropy(p[: count + 1])
    assert kept([1.0], top_h=share) == [0]


def test_a_stage_that_is_off_is_not_run(tiny):
    assert len(build_chain(OFF, tiny.vocab)) == 1  # The temperature.


def test_samplers_leaves_out_llama_cpps_stages_but_not_ours():
    p = [0.5, 0.3, 0.15, 0.05]
    assert len(kept(p, top_k=1, samplers="temp")) == 4
    assert len(kept(p, top_h=0.1, samplers="temp")) == 1
