"""Ways to drive the binding, the engine and the command."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from entropy_sampler import Finished, Token
from entropy_sampler.config.presets import build_settings
from entropy_sampler.engine.request import Request
from entropy_sampler.prompt.layout import PromptLayout
from entropy_sampler.sampling.fork_width import DecodeCosts
from llama_capi import Batch

CHEAP_ROWS = DecodeCosts((1, 8, 64), (1.0, 1.2, 9.0))
ROOT = Path(__file__).parents[2]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or files")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct:F32"


def nmse(actual, expected):
    return float(np.square(actual - expected).sum() / np.square(expected).sum())


def feed(context, tokens, *, sequence=0):
    """Decodes `tokens` after what the sequence holds, and returns a copy of the last row."""
    batch = Batch(len(tokens))
    start = context.positions(sequence).stop
    for offset, token in enumerate(tokens):
        batch.add(token, start + offset, sequence, logits=offset == len(tokens) - 1)
    context.decode(batch)
    return context.logits(len(tokens) - 1).copy()


def given_costs(writer, costs, model, *_):
    """Stands in for `StoredCosts`. Any model but the writer takes a twentieth of the time."""
    if model is not writer:
        costs = replace(costs, seconds=tuple(seconds / 20 for seconds in costs.seconds))
    return SimpleNamespace(load=lambda: costs)


class Run:
    """A request in an engine, with everything that its listener got."""

    def __init__(self, engine, prompt, preset=None, *, choice=0, expendable=False, **settings):
        self.events, layout = [], settings.pop("layout", PromptLayout())
        owner = settings.pop("owner", None)
        chosen = build_settings(preset, {"seed": 1, **settings})
        request = Request(
            list(prompt), chosen, choice=choice, expendable=expendable, layout=layout, owner=owner
        )
        self.job = engine.submit(engine.prepare(request, self.events.append))

    @property
    def result(self):
        assert isinstance(self.events[-1], Finished), self.events[-1]
        return self.events[-1].result

    @property
    def steps(self):
        return [event.step for event in self.events if isinstance(event, Token)]


def drain(engine):
    for _ in range(50_000):
        if not engine.has_work:
            return
        engine.step()
    raise AssertionError("the engine never finished")


def alone(engine, *arguments, **settings):
    run = Run(engine, *arguments, **settings)
    drain(engine)
    return run


def assert_nothing_held(engine):
    for runner in engine.runners:
        runner.prefixes.clear()
        sequences = list(range(runner.context.n_seq_max))
        assert sorted(runner.cache.free_ids) == sequences
        assert runner.cache.used_cells == 0
        assert [s for s in sequences if runner.context.positions(s)] == []


def start_cli(*arguments, env=None, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = {k: str(v) for k, v in {**os.environ, **(env or {})}.items() if v is not None}
    command = [sys.executable, ROOT / "cli.py", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, **pipes | options)


def cli(*arguments, stdin=b"", **options):
    with start_cli(*arguments, **options) as process:
        try:
            out, err = process.communicate(stdin, timeout=300)
        finally:
            process.kill()
    return subprocess.CompletedProcess(
        arguments, process.returncode, (out or b"").decode(), err.decode()
    )


def assert_refused(outcome, *phrases):
    assert outcome.returncode in (1, 2), outcome.stderr
    assert "Traceback" not in outcome.stderr
    assert outcome.stdout == ""
    for phrase in phrases:
        assert str(phrase) in outcome.stderr
