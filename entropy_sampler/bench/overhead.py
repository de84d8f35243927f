"""Times each method against a bare greedy loop.

The methods take turns of a few tokens, in a shuffled order, so a machine that speeds up or slows
down does so for all.
"""

import multiprocessing
import random
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from entropy_sampler.bench import methods
from entropy_sampler.bench.common import describe_setup, prompt_tokens
from entropy_sampler.bench.memory import peak_megabytes
from entropy_sampler.engine.loading import open_model
from entropy_sampler.errors import SettingsError
from entropy_sampler.options import LoadOptions
from entropy_sampler.terminal import progress
from llama_capi import Model

METHODS = ("two-pass", "exhaustive", "lazy", "default", "plain")
_TURN_TOKENS = 4
_MEMORY_TOKENS = 4


@dataclass(frozen=True, kw_only=True)
class Plan:
    options: LoadOptions
    methods: list[str]
    top_ks: list[int]
    tokens: int
    repeats: int
    fork_width: int = 0


@dataclass(slots=True)
class _Cost:
    tokens: int = 0
    seconds: float = 0.0
    rows: int = 0
    decodes: int = 0
    decode_seconds: float = 0.0


def run(plan: Plan) -> dict[str, Any]:
    if unknown := set(plan.methods) - {"greedy", *METHODS}:
        raise SettingsError(f"there is no method {unknown.pop()}. There are: {', '.join(METHODS)}.")
    names = list(dict.fromkeys(["greedy", *plan.methods]))
    costs = {
        k: {name: [_Cost() for _ in range(plan.repeats)] for name in names} for k in plan.top_ks
    }
    with open_model(plan.options) as model:
        setup = describe_setup(model, plan.options)
        # Children must load the very same files, and fetch nothing.
        options = replace(plan.options, model=str(model.path), lib=str(model.library.path))
        with progress("Timing") as show:
            total, done = plan.repeats * len(costs) * plan.tokens, 0
            for repeat in range(plan.repeats):
                for top_k, by_name in costs.items():
                    text_costs = {name: by_name[name][repeat] for name in names}
                    for tokens in _time_one_text(model, plan, top_k, repeat, text_costs):
                        done += tokens
                        show(done / total)

    results: list[dict[str, Any]] = []
    spawn = multiprocessing.get_context("spawn")
    with (
        progress("Measuring memory") as show,
        ProcessPoolExecutor(1, mp_context=spawn, max_tasks_per_child=1) as children,
    ):
        for top_k, by_name in costs.items():
            for name in names:
                peak = children.submit(_peak_memory, name, options, top_k, plan.fork_width).result()
                figures = _summarise(by_name[name], by_name["greedy"])
                results.append({"top_k": top_k, "method": name, **figures, "peak_memory_mb": peak})
                show(len(results) / (len(costs) * len(names)))
    return {"setup": {**setup, "tokens": plan.tokens, "repeats": plan.repeats}, "results": results}


def _time_one_text(
    model: Model, plan: Plan, top_k: int, repeat: int, costs: dict[str, _Cost]
) -> Iterator[int]:
    """Fills in `costs`, and yields the number of tokens in each turn."""
    prompt = prompt_tokens(model, repeat)
    length = len(prompt) + plan.tokens + 1
    if length > model.n_ctx_train:
        raise SettingsError(f"the model's context holds {model.n_ctx_train}. Lower --tokens.")
    options = replace(plan.options, n_ctx=length)  # Several contexts are open at once.
    order = random.Random(repeat)
    with ExitStack() as stack:
        writers = {}
        for name in costs:
            settings = methods.settings_for(name, top_k, repeat, plan.fork_width)
            writer = methods.start(name, model, options, prompt, settings)
            writers[name] = stack.enter_context(closing(writer))
        # The first token carries the prefill, and is left out.
        tallies = {name: next(writer) for name, writer in writers.items()}
        for done in range(0, plan.tokens, _TURN_TOKENS):
            count = min(_TURN_TOKENS, plan.tokens - done)
            for name in order.sample(list(writers), len(writers)):
                cost, before, started = costs[name], tallies[name], time.perf_counter()
                *_, after = islice(writers[name], count)
                cost.seconds += time.perf_counter() - started
                cost.tokens += count
                cost.rows += after.rows - before.rows
                cost.decodes += after.decodes - before.decodes
                cost.decode_seconds += after.decode_seconds - before.decode_seconds
                tallies[name] = after
            yield count


def _summarise(costs: list[_Cost], greedy: list[_Cost]) -> dict[str, Any]:
    tokens, seconds = sum(c.tokens for c in costs), sum(c.seconds for c in costs)
    ratios = [cost.seconds / base.seconds for cost, base in zip(costs, greedy, strict=True)]
    decode_share = sum(c.decode_seconds for c in costs) / seconds
    return {
        "tokens_per_second": tokens / seconds,
        "overhead": seconds / sum(base.seconds for base in greedy),
        "overhead_range": [min(ratios), max(ratios)],
        "rows_per_token": sum(c.rows for c in costs) / tokens,
        "decodes_per_token": sum(c.decodes for c in costs) / tokens,
        "decode_share": decode_share,
        "own_share": 1 - decode_share,
    }


def _peak_memory(name: str, options: LoadOptions, top_k: int, fork_width: int) -> float | None:
    """Runs in a fresh process, at the full context size."""
    with open_model(options) as model:
        options = replace(options, n_ctx=options.n_ctx or model.n_ctx_train)
        settings = methods.settings_for(name, top_k, 0, fork_width)
        with closing(methods.start(name, model, options, prompt_tokens(model, 0), settings)) as w:
            list(islice(w, _MEMORY_TOKENS))
            return peak_megabytes()
