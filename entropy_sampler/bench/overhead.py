"""Times each method against a bare greedy loop.

The methods take turns of a few tokens, in a shuffled order, so a machine that speeds up or slows
down does so for all.
"""

import multiprocessing
import random
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile
from typing import Any

from entropy_sampler.bench import methods
from entropy_sampler.bench.common import PROMPTS, describe_setup, prompt_tokens
from entropy_sampler.bench.memory import peak_megabytes
from entropy_sampler.errors import SettingsError
from entropy_sampler.options import LoadOptions
from entropy_sampler.settings import Settings
from entropy_sampler.startup.loading import open_model
from entropy_sampler.terminal import progress
from llama_capi import Model

_TURN_TOKENS = 4
_MEMORY_TOKENS = 4


@dataclass(frozen=True, kw_only=True)
class Plan:
    options: LoadOptions
    methods: list[str]
    top_ks: list[int]
    tokens: int
    repeats: int
    changes: Mapping[str, Any] = field(default_factory=dict)
    """To every method's settings."""
    context: int = 0
    """Tokens of filler before each prompt."""
    measures_memory: bool = True


@dataclass(slots=True)
class _Cost:
    tokens: int = 0
    seconds: float = 0.0
    rows: int = 0
    decodes: int = 0
    decode_seconds: float = 0.0
    scout_rows: int = 0


def run(plan: Plan) -> dict[str, Any]:
    names = list(dict.fromkeys(["greedy", *plan.methods]))
    scouted = [name for name in names if methods.settings_for(name, 2, 0, plan.changes).use_scout]
    if scouted and not plan.options.scout_model:
        raise SettingsError(f"the method {scouted[0]} needs --scout-model.")
    costs = {
        k: {name: [_Cost() for _ in range(plan.repeats)] for name in names} for k in plan.top_ks
    }
    with open_model(plan.options) as model:
        setup = describe_setup(model, plan.options)
        if plan.context + plan.tokens > model.n_ctx_train:
            raise _too_long(model)
        # Children must load the very same files, and fetch nothing.
        options = replace(plan.options, model=str(model.path), lib=str(model.library.path))
        opening = _shared_opening(model, plan)
        with progress("Timing") as show:
            total, done = plan.repeats * len(costs) * plan.tokens, 0
            for repeat in range(plan.repeats):
                for top_k, by_name in costs.items():
                    text_costs = {name: by_name[name][repeat] for name in names}
                    for tokens in _time_one_text(model, plan, top_k, repeat, opening, text_costs):
                        done += tokens
                        show(done / total)

    results = [
        {"top_k": top_k, "method": name, **_summarise(by_name[name], by_name["greedy"])}
        for top_k, by_name in costs.items()
        for name in names
    ]
    if not scouted:
        for result in results:
            del result["scout_rows_per_token"]
    if plan.measures_memory:
        _add_peak_memory(results, options, plan.changes)
    sizes = {"tokens": plan.tokens, "repeats": plan.repeats, "context": plan.context}
    return {"setup": {**setup, **sizes}, "results": results}


def _too_long(model: Model) -> SettingsError:
    return SettingsError(
        f"the model's context holds {model.n_ctx_train}. Lower --tokens or --context."
    )


def _shared_opening(model: Model, plan: Plan) -> methods.Opening | None:
    if not plan.context:
        return None
    prompts = [
        prompt_tokens(model, index, plan.context, options=plan.options)
        for index in range(len(PROMPTS))
    ]
    agreeing = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False))
    return methods.Opening([tokens[0] for tokens in agreeing])


def _time_one_text(
    model: Model,
    plan: Plan,
    top_k: int,
    repeat: int,
    opening: methods.Opening | None,
    costs: dict[str, _Cost],
) -> Iterator[int]:
    """Fills in `costs`, and yields the number of tokens in each turn."""
    prompt = prompt_tokens(model, repeat, plan.context, options=plan.options)
    length = len(prompt) + plan.tokens + 2  # A text's very last token needs no row.
    if length > model.n_ctx_train:
        raise _too_long(model)
    options = replace(plan.options, n_ctx=length)  # Several contexts are open at once.
    order = random.Random(repeat)
    with ExitStack() as stack:
        writers = {}
        for name in costs:
            settings = methods.settings_for(name, top_k, repeat, plan.changes)
            writer = methods.start(name, model, options, methods.Text(prompt, settings, opening))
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
                cost.scout_rows += after.scout_rows - before.scout_rows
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
        "scout_rows_per_token": sum(c.scout_rows for c in costs) / tokens,
        "decodes_per_token": sum(c.decodes for c in costs) / tokens,
        "decode_share": decode_share,
        "own_share": 1 - decode_share,
    }


def _add_peak_memory(
    results: list[dict[str, Any]], options: LoadOptions, changes: Mapping[str, Any]
) -> None:
    spawn = multiprocessing.get_context("spawn")
    with (
        progress("Measuring memory") as show,
        ProcessPoolExecutor(1, mp_context=spawn, max_tasks_per_child=1) as children,
    ):
        for done, result in enumerate(results, start=1):
            settings = methods.settings_for(result["method"], result["top_k"], 0, changes)
            child = children.submit(_peak_memory, result["method"], options, settings)
            result["peak_memory_mb"] = child.result()
            show(done / len(results))


def _peak_memory(name: str, options: LoadOptions, settings: Settings) -> float | None:
    """Runs in a fresh process, at the full context size."""
    with open_model(options) as model:
        options = replace(options, n_ctx=options.n_ctx or model.n_ctx_train)
        text = methods.Text(prompt_tokens(model, 0, options=options), settings)
        with closing(methods.start(name, model, options, text)) as writer:
            list(islice(writer, _MEMORY_TOKENS))
            return peak_megabytes()
