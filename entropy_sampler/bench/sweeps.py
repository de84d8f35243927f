"""A sweep's throughput beside the server's, and what reporting on a large run takes."""

import random
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from entropy_sampler.bench import serving
from entropy_sampler.bench.clients import running
from entropy_sampler.bench.common import PROMPTS, command_line, describe_setup, prompt_tokens
from entropy_sampler.bench.memory import peak_megabytes
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.request import Request
from entropy_sampler.runtime.batches import batch_capacity
from entropy_sampler.runtime.engines import open_engine
from entropy_sampler.runtime.models import open_model
from entropy_sampler.terminal import progress
from entropy_sampler.tuning.batches import run_tasks
from entropy_sampler.tuning.grid import DEFAULT_GRID, RIVALS, parse_axes, plan_configurations
from entropy_sampler.tuning.options import TuneOptions
from entropy_sampler.tuning.plan import Plan
from entropy_sampler.tuning.prompts import BUILT_IN_PROMPTS, read_prompts
from entropy_sampler.tuning.reporting import report
from entropy_sampler.tuning.store import Key, Sample, Score, Store, open_store
from llama_capi import Model

_TURNS_IN_REPEAT = 2
_WORDS_IN_SAMPLE = 80


def throughput(options: LoadOptions, clients: int, tokens: int, repeats: int) -> dict[str, Any]:
    """Both write with the default preset, in turns. Only the sweep's time includes prefills."""
    timings: dict[str, list[tuple[float, float]]] = {"sweep": [], "server": []}
    serve = command_line("serve", "--parallel", str(clients), options=options)
    with open_model(options) as model, running(serve) as server, progress("Timing") as show:
        turns = _TURNS_IN_REPEAT * repeats
        for turn, timing in enumerate(_sweep(model, options, tokens, turns)):
            timings["sweep"].append(timing)
            timings["server"].append(
                serving.throughput(server, "default", model, tokens, clients, turn)
            )
            show((turn + 1) / turns)
        setup = describe_setup(model, options) | {"clients": clients, "tokens": tokens}
    results = [
        {"measure": name, "tokens_per_second": sum(t for t, _ in got) / sum(s for _, s in got)}
        for name, got in timings.items()
    ]
    return {"setup": setup, "results": results}


def _sweep(
    model: Model, options: LoadOptions, tokens: int, turns: int
) -> Iterator[tuple[float, float]]:
    """One sweep, from its first prefill to its last sample. It pauses after each prompt's worth."""
    size, settings = TuneOptions().parallel, Settings(max_tokens=tokens, ignore_eos=True)
    tasks = [
        (Key(0, turn, n), Request(prompt, replace(settings, seed=seed), lists_candidates=False))
        for turn, prompt in enumerate(prompt_tokens(model, turn) for turn in range(turns))
        for n, seed in enumerate(range(turn * 1000, turn * 1000 + size))
    ]
    engine = open_engine(model, options, batch_capacity(size))
    with engine.context, tempfile.TemporaryDirectory() as folder, open_store(Path(folder)) as store:
        outcomes = run_tasks(engine, tasks)
        for _ in range(turns):
            started = time.perf_counter()
            for outcome in islice(outcomes, size):
                store.add_sample(outcome.sample)
            yield size * tokens, time.perf_counter() - started


def reporting(samples: int) -> dict[str, Any]:
    """Every report file for at least this many samples of random words. No model is loaded."""
    with tempfile.TemporaryDirectory() as folder, open_store(Path(folder)) as store:
        count = _fill(store, samples)
        started = time.perf_counter()
        report(store, None, None)
        seconds = time.perf_counter() - started
    figures = {"samples": count, "seconds": seconds, "peak_memory_mb": peak_megabytes()}
    return {"setup": {}, "results": [figures]}


def _fill(store: Store, samples: int) -> int:
    """The default sweep, with more seeds."""
    prompts = read_prompts(BUILT_IN_PROMPTS)
    configurations = plan_configurations(Settings(), parse_axes(DEFAULT_GRID), list(RIVALS))
    seeds = -(-samples // (len(prompts) * len(configurations)))
    store.claim({"name": "random words", "fingerprint": ""}, prompts)
    numbers = store.number_settings([each.settings for each in configurations])
    plan = Plan(configurations, numbers, prompts, store.halves(), seeds, seeds, "random scores", "")
    plan.save(store)
    words = " ".join([*PROMPTS, *(prompt.text for prompt in prompts)]).split()
    chance, keys = random.Random(0), plan.keys_to_write()
    with store.transaction():
        for key in keys:
            text = " ".join(chance.choices(words, k=_WORDS_IN_SAMPLE))
            store.add_sample(Sample(key, 0, text, 100, "length", 140, 20, 2.0))
            store.add_score("", key, Score(-chance.uniform(100, 200), 100))
    return len(keys)
