"""A sweep's throughput beside the server's, and what reporting on a large run takes."""

import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from entropy_sampler.bench import serving
from entropy_sampler.bench.clients import running
from entropy_sampler.bench.common import PROMPTS, command_line, describe_setup, prompt_tokens
from entropy_sampler.bench.memory import peak_megabytes
from entropy_sampler.engine.job import Request
from entropy_sampler.engine.loading import open_model
from entropy_sampler.options import LoadOptions
from entropy_sampler.settings import Settings
from entropy_sampler.terminal import progress
from entropy_sampler.tuning.batches import open_batch_engine, run_tasks
from entropy_sampler.tuning.grid import DEFAULT_GRID, RIVALS, parse_axes, plan_configurations
from entropy_sampler.tuning.options import TuneOptions
from entropy_sampler.tuning.plan import Plan
from entropy_sampler.tuning.prompts import BUILT_IN_PROMPTS, read_prompts
from entropy_sampler.tuning.reporting import report
from entropy_sampler.tuning.store import Key, Sample, Score, Store, open_store
from llama_capi import Model

_SAMPLES_FOR_CLIENT = 6
_WORDS_IN_SAMPLE = 80


def throughput(options: LoadOptions, clients: int, tokens: int, repeats: int) -> dict[str, Any]:
    """Both write with the default preset, in turns. Only the sweep's time includes prefills."""
    timings: dict[str, list[tuple[float, float]]] = {"sweep": [], "server": []}
    serve = command_line("serve", "--parallel", str(clients), options=options)
    with open_model(options) as model, running(serve) as server, progress("Timing") as show:
        for turn in range(repeats):
            timings["server"].append(
                serving.throughput(server, "default", model, tokens, clients, 2 * turn)
            )
            timings["sweep"].append(_sweep(model, options, tokens, clients, turn))
            timings["server"].append(
                serving.throughput(server, "default", model, tokens, clients, 2 * turn + 1)
            )
            show((turn + 1) / repeats)
        setup = describe_setup(model, options) | {"clients": clients, "tokens": tokens}
    results = [
        {"measure": name, "tokens_per_second": sum(t for t, _ in got) / sum(s for _, s in got)}
        for name, got in timings.items()
    ]
    return {"setup": setup, "results": results}


def _sweep(
    model: Model, options: LoadOptions, tokens: int, prompts: int, turn: int
) -> tuple[float, float]:
    settings = Settings(max_tokens=tokens, ignore_eos=True)
    keys = [Key(turn, p, repeat) for p in range(prompts) for repeat in range(_SAMPLES_FOR_CLIENT)]
    encoded = [prompt_tokens(model, index) for index in range(prompts)]
    seeded = (replace(settings, seed=turn * 1000 + index) for index in range(len(keys)))
    tasks = [
        (key, Request(encoded[key.prompt], chosen, lists_candidates=False))
        for key, chosen in zip(keys, seeded, strict=True)
    ]
    engine = open_batch_engine(model, options, TuneOptions().parallel)
    with engine.context, tempfile.TemporaryDirectory() as folder, open_store(Path(folder)) as store:
        started = time.perf_counter()
        for outcome in run_tasks(engine, tasks):
            store.add_sample(outcome.sample)
        return len(tasks) * tokens, time.perf_counter() - started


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
    store.claim("random words", "", prompts)
    numbers = store.number_settings([each.settings for each in configurations])
    plan = Plan(configurations, numbers, prompts, seeds, seeds, "random scores", "")
    plan.save(store)
    words = " ".join([*PROMPTS, *(prompt.text for prompt in prompts)]).split()
    chance, keys = random.Random(0), plan.keys_to_write()
    with store.transaction():
        for key in keys:
            text = " ".join(chance.choices(words, k=_WORDS_IN_SAMPLE))
            store.add_sample(Sample(key, 0, text, 100, "length", 140, 20, 2.0))
            store.add_score("", key, Score(-chance.uniform(100, 200), 100))
    return len(keys)
