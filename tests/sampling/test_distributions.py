"""The frequencies of the tokens that the engine draws, against the distribution that is promised.

That is libllama's where it has the stages, and otherwise the formula in the docs.
"""

import math
from collections import Counter

import numpy as np
import pytest
from support.driving import alone, feed

from entropy_sampler import Finished
from entropy_sampler.bench.llama_samplers import LlamaChain
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.presets import BUILT_IN, build_settings
from entropy_sampler.engine.request import Request
from entropy_sampler.runtime.engines import open_engine
from entropy_sampler.runtime.sizes import Capacity
from entropy_sampler.sampling.candidates import Candidates
from llama_capi import Context

DRAWS = 1200
TEMPERATURES = (0.6, 1.0, 1.8)
# It repeats itself, for DRY. No end token or line break is likely after it, which XTC would spare.
PROMPT = list(b"xyab-xyab-xyab-xya")
LLAMA_STAGES = ("dry", "top_k", "top_p", "min_p", "xtc", "temperature")
BY_LIBLLAMA = ("plain", "min-p", "top-p", "xtc", "xtc-dry", "asked", "mirostat")
BY_FORMULA = ("tail-free", "top-h", "entropix", "entropix-attention")
# The logits that a bias gives the first few tokens, over a tail of the model's own.
SHAPES = {"open": [12, 11.6, 11.1, 10.2, 9.6, 9, 8.1, 7], "confident": [14, 11.1, 9.5, 9, 8]}


@pytest.fixture(scope="module")
def engine(tiny):
    options = LoadOptions(n_ctx=512, threads=1, attention=True)
    engine = open_engine(tiny, options, Capacity(parallel=16, cached_prefixes=2))
    yield engine
    engine.context.close()


@pytest.fixture(scope="module")
def model_row(tiny):
    with Context(tiny, n_ctx=256, flash_attn=False, cache_type="f32") as context:
        return feed(context, PROMPT)


def shaped(model_row, shape):
    """The bias that gives this shape, and the row with it."""
    bias = {ord("a") + n: float(x - model_row[ord("a") + n]) for n, x in enumerate(SHAPES[shape])}
    row = model_row.copy()
    row[list(bias)] += np.array(list(bias.values()), "f4")
    return bias, row


def drawn(engine, settings):
    """How often each first token comes, over many choices of one seed. -1 is an end token."""
    counts = Counter()

    def listen(event):
        if isinstance(event, Finished):
            counts[[*event.result.token_ids, -1][0]] += 1

    for choice in range(DRAWS):
        request = Request(PROMPT, settings, choice=choice, lists_candidates=False)
        engine.submit(engine.prepare(request, listen))
        while engine.has_work:
            engine.step()
    assert counts.total() == DRAWS
    return counts


def softmax(logits):
    weights = np.exp(logits.astype("f8") - logits.max())
    return weights / weights.sum()


def entropy(p):
    return -(p * np.log2(p)).sum()


def by_libllama(model, settings, row, stages=LLAMA_STAGES):
    """The mean over many steps, since XTC applies to only some."""
    chain, chances = LlamaChain(model, settings, stages, len(row)), np.zeros(len(row))
    chain.accept(PROMPT)
    steps = 20_000 if settings.xtc_probability else 1
    for _ in range(steps):
        chain.fill(row)
        survivors = chain.apply()
        chances[survivors["id"]] += softmax(survivors["logit"]) / steps
    return chances


def of_likeliest(row, count, temperature):
    tokens, chances = np.argsort(-row)[: max(1, count)], np.zeros(len(row))
    chances[tokens] = softmax(row[tokens] / temperature)
    return chances


def by_entropix(model, settings, row, attention):
    p = softmax(row)
    e = entropy(p)
    v = (p * (-np.log2(p) - e) ** 2).sum()
    t, top_p, k, is_adaptive = settings.temperature, settings.top_p, settings.top_k, False
    if settings.strategy == "entropix":  # The rows here have a high varentropy.
        assert v > 2.25
        t, top_p, k, min_p = (0.7, 0.9, 50, 0.02) if e < 1 else (1.0, 0.98, 200, 0.005)
    else:
        assert 0.1 < v < 5
        a, is_adaptive = attention, True
        t *= 1 + 0.3 * (e + v) + 0.2 * (a.entropy + a.varentropy) - 2 * a.agreement
        top_p = min(1, top_p * (1 + 0.1 * a.varentropy))
        k = min(100, round(k * (1 + 0.3 * a.interaction - 2 * a.agreement)))
        min_p = max(0.01, 0.01 * (2 - 0.5 * (e + v)))
    mode = settings.updated({"temperature": t, "top_p": top_p, "top_k": k, "min_p": min_p})
    chances = by_libllama(model, mode, row)
    if is_adaptive:  # The likeliest of five draws.
        order = np.argsort(row)
        chances[order] = np.diff(np.cumsum(chances[order]) ** 5, prepend=0)
    return chances


def promised(engine, preset, settings, row):
    model, p = engine.context.model, np.sort(softmax(row))[::-1]
    if preset == "tail-free":
        bends = np.abs(np.diff(p, 2))
        count = (np.cumsum(bends) / bends.sum() <= settings.tfs_z).sum()
        return of_likeliest(row, count, settings.temperature)
    if preset == "top-h":
        entropies = [entropy(p[:n] / p[:n].sum()) for n in range(1, settings.top_k + 1)]
        count = sum(each <= settings.top_h * entropies[-1] for each in entropies)
        return of_likeliest(row, count, settings.temperature)
    if preset.startswith("entropix"):
        (step,) = alone(engine, PROMPT, preset, max_tokens=1, ignore_eos=True).steps
        return by_entropix(model, settings, row, step.attention)
    stages = ("temperature", "mirostat_v2") if preset == "mirostat" else LLAMA_STAGES
    return by_libllama(model, settings, row, stages)


def assert_follows(counts, chances, end_tokens):
    """Pearson's test, which a right sampler fails once in about 100,000 times."""
    expected = Counter()
    for token in np.flatnonzero(chances).tolist():
        expected[-1 if token in end_tokens else token] += chances[token] * DRAWS
    assert counts.keys() <= expected.keys()
    cells = [(counts[token], mean) for token, mean in expected.items() if mean >= 5]
    rare = (DRAWS - sum(seen for seen, _ in cells), DRAWS - sum(mean for _, mean in cells))
    cells += [rare] if rare[1] > 1 else []
    statistic = sum((seen - mean) ** 2 / mean for seen, mean in cells)
    spread = 2 / (9 * (freedom := max(1, len(cells) - 1)))
    assert statistic < freedom * (1 - spread + 4.3 * math.sqrt(spread)) ** 3, cells


def test_every_rival_is_covered():
    ours = {"default", "article", "wave", "prose"}
    assert {*BY_LIBLLAMA, *BY_FORMULA} == BUILT_IN.keys() - ours


@pytest.mark.parametrize("temperature", TEMPERATURES)
@pytest.mark.parametrize(
    ("preset", "shape"),
    [
        ("default", "confident"),
        ("default", "open"),
        *((p, "open") for p in BY_LIBLLAMA + BY_FORMULA),
    ],
)
def test_drawn_tokens_follow_the_promised_distribution(
    engine, model_row, preset, shape, temperature
):
    bias, row = shaped(model_row, shape)
    changes = {"temperature": temperature, "logit_bias": bias, "max_tokens": 1, "seed": 1}
    settings = build_settings(preset, changes | ({"alpha": -1} if preset == "default" else {}))
    if shape == "confident":
        assert softmax(row).max() > settings.confidence_threshold
    chances = promised(engine, preset, settings, row)
    assert_follows(drawn(engine, settings), chances, engine.context.model.vocab.end_tokens)


def test_the_test_tells_two_temperatures_apart(engine, model_row):
    bias, row = shaped(model_row, "open")
    settings = build_settings("min-p", {"logit_bias": bias, "max_tokens": 1, "seed": 1})
    chances = promised(engine, "min-p", settings.updated({"temperature": 1.4}), row)
    with pytest.raises(AssertionError):
        assert_follows(drawn(engine, settings), chances, ())


@pytest.mark.parametrize(
    ("logits", "temperature", "confident"),
    [([0, -2.9], 1, 0), ([0, -2.9], 0, 0), ([0, -2.9], 2, None), ([-1, 3], 1, None)],
)
def test_the_gate_heeds_the_temperature_and_contrasts(logits, temperature, confident):
    candidates = Candidates(np.arange(2), np.array(logits), temperature, np.log([0.92, 0.05]))
    assert candidates.confident(0.9) == confident


def test_temperature_0_writes_the_likeliest_tokens(tiny, make_engine):
    written = alone(make_engine(tiny), PROMPT, temperature=0, max_tokens=40).result.token_ids
    with Context(tiny, n_ctx=256, flash_attn=False, cache_type="f32") as context:
        greedy = [int(feed(context, PROMPT).argmax())]
        greedy += [int(feed(context, [token]).argmax()) for token in written[:-1]]
    assert len(written) == 40
    assert written == greedy
