"""Times each method against a bare greedy loop.

The methods take turns of a few tokens, in a shuffled order, so a machine that speeds up or slows
down does so for all.
"""

import multiprocessing
import random
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, takewhile
from typing import Any

from entropy_sampler.bench import methods
from entropy_sampler.bench.baseline import Baseline, Turn, open_baseline, take_turn
from entropy_sampler.bench.common import PROMPTS, describe_setup, fitted_prompt, prompt_tokens
from entropy_sampler.bench.memory import peak_megabytes
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import SettingsError
from entropy_sampler.runtime.models import open_model
from entropy_sampler.terminal import progress
from llama_capi import Model

_TURN_TOKENS = 4
_MEMORY_TOKENS = 4
_CONTRAST_CELLS = 512
_BASELINE = "baseline"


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
    baseline_lib: str | None = None
    """Another libllama, on which the greedy loop takes turns too."""


@dataclass(slots=True)
class _Cost:
    tokens: int = 0
    seconds: float = 0.0
    rows: int = 0
    decodes: int = 0
    decode_seconds: float = 0.0
    drafted: int = 0
    kept: int = 0


def run(plan: Plan) -> dict[str, Any]:
    names = list(dict.fromkeys(["greedy", *plan.methods]))
    for name in names:  # A mistake is reported before the model loads.
        methods.settings_for(name, 2, 0, plan.changes)
    if any(map(methods.drafts, names)) and not plan.options.max_draft_tokens:
        raise SettingsError("the method draft needs --draft-model or --draft-lookup.")
    names = [_BASELINE] * bool(plan.baseline_lib) + names
    costs = {
        k: {name: [_Cost() for _ in range(plan.repeats)] for name in names} for k in plan.top_ks
    }
    with open_model(plan.options) as model, ExitStack() as stack:
        setup = describe_setup(model, plan.options)
        if plan.context + plan.tokens > model.n_ctx_train:
            raise _too_long(model)
        # Children must load the very same files, and fetch nothing.
        options = replace(plan.options, model=str(model.path), lib=str(model.library.path))
        opening, baseline = _shared_opening(model, plan), None
        if plan.baseline_lib:
            baseline = stack.enter_context(open_baseline(options, plan.baseline_lib))
            setup["baseline"] = baseline.describe()
        time_text = partial(_time_one_text, model, plan, opening, baseline)
        with progress("Timing") as show:
            total, done = plan.repeats * len(costs) * plan.tokens, 0
            for repeat in range(plan.repeats):
                for top_k, by_name in costs.items():
                    text_costs = {name: by_name[name][repeat] for name in names}
                    for tokens in time_text(top_k, repeat, text_costs):
                        done += tokens
                        show(done / total)

    results = [
        {"top_k": top_k, "method": name, **_summarise(by_name[name], by_name)}
        for top_k, by_name in costs.items()
        for name in names
    ]
    for result in results:
        if not any(map(methods.drafts, names)):
            del result["guesses_kept"]
    if plan.measures_memory:
        _add_peak_memory(results, options, plan)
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
    opening: methods.Opening | None,
    baseline: Baseline | None,
    top_k: int,
    repeat: int,
    costs: dict[str, _Cost],
) -> Iterator[int]:
    """Fills in `costs`, and yields the number of tokens in each turn."""
    order = random.Random(repeat)
    with ExitStack() as stack:
        turns: dict[str, Turn] = {}
        for name in costs:
            method = "greedy" if name == _BASELINE else name
            settings = methods.settings_for(method, top_k, repeat, plan.changes)
            prompt, layout = fitted_prompt(model, repeat, plan.context, plan.options, settings)
            length = len(prompt) + plan.tokens + 2  # A text's very last token needs no row.
            if length > model.n_ctx_train:
                raise _too_long(model)
            # Several contexts are open at once, so each is as small as it can be.
            options = replace(plan.options, n_ctx=length + _CONTRAST_CELLS * settings.contrasts)
            text = methods.Text(prompt, settings, opening, layout)
            if baseline and name == _BASELINE:
                turns[name] = baseline.start(text, length)
            else:
                writer = stack.enter_context(closing(methods.start(name, model, options, text)))
                turns[name] = partial(take_turn, writer)
        # The first token carries the prefill, and is left out.
        tallies = {name: turn(1)[0] for name, turn in turns.items()}
        for done in range(0, plan.tokens, _TURN_TOKENS):
            count = min(_TURN_TOKENS, plan.tokens - done)
            for name in order.sample(list(turns), len(turns)):
                cost, before, (after, seconds) = costs[name], tallies[name], turns[name](count)
                cost.seconds += seconds
                cost.tokens += count
                cost.rows += after.rows - before.rows
                cost.decodes += after.decodes - before.decodes
                cost.decode_seconds += after.decode_seconds - before.decode_seconds
                cost.drafted += after.drafted - before.drafted
                cost.kept += after.kept - before.kept
                tallies[name] = after
            yield count


def _summarise(costs: list[_Cost], by_name: Mapping[str, list[_Cost]]) -> dict[str, Any]:
    greedy, drafted = by_name["greedy"], sum(cost.drafted for cost in costs)
    tokens, seconds = sum(c.tokens for c in costs), sum(c.seconds for c in costs)
    ratios = [cost.seconds / base.seconds for cost, base in zip(costs, greedy, strict=True)]
    decode_share = sum(c.decode_seconds for c in costs) / seconds
    baseline = sum(cost.seconds for cost in by_name.get(_BASELINE, ()))
    return {
        "tokens_per_second": tokens / seconds,
        **({"over_baseline": seconds / baseline} if baseline else {}),
        "overhead": seconds / sum(base.seconds for base in greedy),
        "overhead_range": [min(ratios), max(ratios)],
        "rows_per_token": sum(c.rows for c in costs) / tokens,
        "decodes_per_token": sum(c.decodes for c in costs) / tokens,
        "guesses_kept": sum(c.kept for c in costs) / drafted if drafted else None,
        "decode_share": decode_share,
        "own_share": 1 - decode_share,
    }


def _add_peak_memory(results: list[dict[str, Any]], options: LoadOptions, plan: Plan) -> None:
    spawn = multiprocessing.get_context("spawn")
    with (
        progress("Measuring memory") as show,
        ProcessPoolExecutor(1, mp_context=spawn, max_tasks_per_child=1) as children,
    ):
        for done, result in enumerate(results, start=1):
            name, own = result["method"], options
            if name == _BASELINE:
                name, own = "greedy", replace(options, lib=plan.baseline_lib)
            settings = methods.settings_for(name, result["top_k"], 0, plan.changes)
            child = children.submit(_peak_memory, name, own, settings)
            result["peak_memory_mb"] = child.result()
            show(done / len(results))


def _peak_memory(name: str, options: LoadOptions, settings: Settings) -> float | None:
    """Runs in a fresh process, at the full context size."""
    with open_model(options) as model:
        options = replace(options, n_ctx=options.n_ctx or model.n_ctx_train)
        prompt, layout = fitted_prompt(model, 0, 0, options, settings)
        text = methods.Text(prompt, settings, layout=layout)
        with closing(methods.start(name, model, options, text)) as writer:
            list(islice(writer, _MEMORY_TOKENS))
            return peak_megabytes()
