import math
from itertools import pairwise, product

import numpy as np
import pytest
from support import tiny as tiny_models
from support.choosing import made_up_selector, offer_of
from support.driving import alone

from entropy_sampler import Settings
from entropy_sampler.config.presets import build_settings
from entropy_sampler.sampling import entropix
from entropy_sampler.sampling.entropix import Entropix, GoBack
from entropy_sampler.sampling.selector import Selector

PROMPT = list(b"It was ")
ENDLESS = {"ignore_eos": True, "max_tokens": 60}


def test_entropy_and_varentropy_are_in_bits():
    row = np.array([math.log(0.5), math.log(0.25), math.log(0.25), -np.inf], "f4") + 7
    assert entropix.measure_uncertainty(row, row.max()) == pytest.approx((1.5, 0.25), abs=1e-5)


@pytest.mark.parametrize(
    ("uncertainty", "mode"),
    [
        ((0.9, 1.4), "argmax"),
        ((0.9, 1.5), "sample"),
        ((1, 1.4), "think"),
        ((1, 1.5), "adaptive"),
        ((1, 2.25), "adaptive"),
        ((1, 2.3), "resample"),
    ],
)
def test_the_modes(uncertainty, mode):
    assert entropix.choose_mode(uncertainty, Settings()) == mode


def test_the_mode_follows_a_decaying_average_of_50_tokens_at_its_interval():
    def modes(entropies, **changes):
        state, settings = Entropix(), Settings(**{"entropix_interval": 1, **changes})
        return [(state := state.after((entropy, 0), settings)).mode for entropy in entropies]

    # (0 + 0.95 * 2.1) / 1.95 is just above 1, and with 2 just below.
    assert (modes([2.1, 0])[1], modes([2, 0])[1]) == ("think", "argmax")
    assert modes([1e6, *[0] * 50])[-2:] == ["think", "argmax"]
    assert modes([0, 9, 9, 9], entropix_interval=3) == ["argmax"] * 3 + ["think"]


def test_adaptive_is_the_likeliest_of_five_draws_with_its_own_filters():
    p = np.array([0.5, 0.2, 0.15, 0.1, 0.05])
    settings = build_settings(
        "entropix", {"entropix_varentropy_low": 0, "entropix_varentropy_high": 99}
    )
    selection = offer_of(made_up_selector(settings, 5), np.log(p).astype("f4"))
    tempered = p[:4] ** (1 / 0.666) / (p[:4] ** (1 / 0.666)).sum()  # top-p 0.9 drops the last.
    expected = np.zeros(4)
    for draws in product(range(4), repeat=5):
        expected[min(draws)] += tempered[list(draws)].prod()
    assert selection.state.entropix.mode == "adaptive"
    assert selection.candidates.chances() == pytest.approx(expected, rel=1e-4)


def test_steps_report_their_rows_uncertainty_and_mode(tiny, make_engine):
    run = alone(make_engine(tiny), PROMPT, "entropix", max_tokens=1)
    row = tiny_models.forward(PROMPT, 10_000 ** -(np.arange(8) / 8))
    p = np.exp(row) / np.exp(row).sum()
    entropy = -(p * np.log2(p)).sum()
    varentropy = (p * (np.log2(p) + entropy) ** 2).sum()
    (step,) = run.steps
    assert (step.entropy, step.varentropy) == pytest.approx((entropy, varentropy), rel=1e-3)
    assert step.mode == entropix.choose_mode((entropy, varentropy), Settings())


@pytest.mark.parametrize("alpha", [-1, 0])
def test_the_think_text_goes_in_once_for_each_stretch_of_thinking(
    tiny, make_engine, monkeypatch, alpha
):
    script = iter(["think"] * 20 + ["resample"] * 5 + ["think"] * 99)
    monkeypatch.setattr(entropix, "choose_mode", lambda *_: next(script))
    run = alone(
        make_engine(tiny),
        PROMPT,
        "entropix",
        think_text="Wait,",
        entropix_interval=1,
        alpha=alpha,
        **ENDLESS,
    )
    written = "".join(chr(token) for token in run.result.token_ids)
    assert (written[:20].count("Wait,"), written[20:].count("Wait,")) == (1, 1)


def test_go_backs_bar_rises_and_falls():
    go_back = GoBack()
    assert not go_back.rejects((9, 9), 4)
    assert not go_back.rejects((9, 5), 5)
    history = [(go_back.rejects((8, 8), 5), go_back.depth) for _ in range(5)]
    assert history == [(True, 1), (True, 2), (False, 1.5), (False, 1), (True, 2)]
    assert go_back.extra_temperature == 1


@pytest.mark.parametrize("preset", ["entropix", "default"])
def test_go_back_ends_on_a_model_that_is_always_lost(tiny, make_engine, monkeypatch, preset):
    heats, select = [], Selector.select
    monkeypatch.setattr("entropy_sampler.engine.decoder.measure_uncertainty", lambda *_: (8.3, 50))
    monkeypatch.setattr(Selector, "select", lambda *a: heats.append(a[5]) or select(*a))
    run = alone(make_engine(tiny), PROMPT, preset, go_back=True, **ENDLESS)
    assert [step.token_id for step in run.steps] == run.result.token_ids
    assert (len(run.steps), run.result.finish_reason) == (60, "length")
    assert heats[:8] == [0, 0, 0, 0, 0, 0.5, 1, 0]
    assert run.result.stats.rewinds == sum(heat > 0 for heat in heats) > 20
    assert all(a.alpha == b.alpha for a, b in pairwise(run.steps))
