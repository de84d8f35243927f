"""A tuning sweep's throughput, and the cost of writing the reports for a large run."""

import math
import random
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from entropy_sampler.bench.clients import serving
from entropy_sampler.bench.common import (
    PROMPTS,
    Arguments,
    Report,
    prompt_tokens,
    seconds_taken,
    tokens_per_second,
)
from entropy_sampler.bench.memory import peak_megabytes
from entropy_sampler.bench.serving import throughput as server_throughput
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.request import Request
from entropy_sampler.runtime.batches import batch_capacity
from entropy_sampler.runtime.engines import open_engine
from entropy_sampler.runtime.models import open_model
from entropy_sampler.terminal import with_progress
from entropy_sampler.tuning.batches import run_tasks
from entropy_sampler.tuning.grid import DEFAULT_GRID, RIVALS, parse_axes, plan_configurations
from entropy_sampler.tuning.options import TuneOptions, require_extra
from entropy_sampler.tuning.plan import Plan
from entropy_sampler.tuning.prompts import BUILT_IN_PROMPTS, read_prompts
from entropy_sampler.tuning.store import Key, Sample, Score, Store, open_store
from llama_capi import Model

_TURNS_PER_REPEAT = 2
_WORDS_PER_SAMPLE = 80


def throughput(args: Arguments) -> Report:
    """A sweep and the server take turns. Only the sweep's time includes prefill."""
    options, clients, tokens = args.options, args.clients, args.tokens
    turns, swept, served = _TURNS_PER_REPEAT * args.repeats, [], []
    with open_model(options) as model, serving(options, "--parallel", str(clients)) as server:
        sweep = with_progress("Timing", _sweep(model, options, tokens, turns), turns)
        for turn, timing in enumerate(sweep):
            swept.append(timing)
            served.append(server_throughput(server, "default", model, tokens, clients, turn))
    results = [
        {"measure": "sweep", "tokens_per_second": tokens_per_second(swept)},
        {"measure": "server", "tokens_per_second": tokens_per_second(served)},
    ]
    return args.report(results, clients=clients, tokens=tokens)


def _sweep(
    model: Model, options: LoadOptions, tokens: int, turns: int
) -> Iterator[tuple[float, float]]:
    """Runs one sweep, and yields the tokens and seconds for each prompt's samples."""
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


def reporting(args: Arguments) -> Report:
    """Writes every report file for samples of random words. No model is loaded."""
    require_extra()
    from entropy_sampler.tuning.reporting import report

    with tempfile.TemporaryDirectory() as folder, open_store(Path(folder)) as store:
        count = _fill(store, args.samples)
        seconds = seconds_taken(report, store, None, None)
    figures = {"samples": count, "seconds": seconds, "peak_memory_mb": peak_megabytes()}
    return {"setup": {}, "results": [figures]}


def _fill(store: Store, samples: int) -> int:
    """Stores the default sweep with enough seeds for `samples`, and returns the actual count."""
    prompts = read_prompts(BUILT_IN_PROMPTS)
    configurations = plan_configurations(Settings(), parse_axes(DEFAULT_GRID), list(RIVALS))
    seeds = math.ceil(samples / (len(prompts) * len(configurations)))
    store.pin_inputs({"name": "random words", "fingerprint": ""}, prompts)
    numbers = store.settings_ids([each.settings for each in configurations])
    plan = Plan(configurations, numbers, prompts, store.halves(), seeds, seeds, "random scores", "")
    plan.save(store)
    words = " ".join([*PROMPTS, *(prompt.text for prompt in prompts)]).split()
    chance, keys = random.Random(0), plan.keys_to_generate()
    with store.transaction():
        for key in keys:
            text = " ".join(chance.choices(words, k=_WORDS_PER_SAMPLE))
            store.add_sample(Sample(key, 0, text, 100, "length", 140, 20, 2.0))
            store.add_score("", key, Score(-chance.uniform(100, 200), 100))
    return len(keys)
