"""Times each method against a bare greedy loop.

The methods take turns of a few tokens in random order, so that changes in the machine's speed
affect them all equally.
"""

import random
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import product, takewhile
from typing import Any

from entropy_sampler.bench import methods
from entropy_sampler.bench.baseline import Baseline
from entropy_sampler.bench.common import (
    PROMPTS,
    Arguments,
    Report,
    child_process,
    encode_prompt,
    prompt_tokens,
)
from entropy_sampler.bench.memory import peak_megabytes
from entropy_sampler.bench.methods import Turn, take_turn
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import SettingsError
from entropy_sampler.runtime.models import open_model
from entropy_sampler.terminal import with_progress
from llama_capi import Model

_TURN_TOKENS = 4
_MEMORY_TOKENS = 4
_CONTRAST_CELLS = 512
_BASELINE = "baseline"
_COUNTERS = ("rows", "decodes", "decode_seconds", "drafted", "accepted")

_Cost = dict[str, float]
"""What one completion took: `tokens`, `seconds`, and each of `_COUNTERS`."""


def run(args: Arguments) -> Report:
    names = _method_names(args)
    costs: dict[int, dict[str, list[_Cost]]] = {top_k: defaultdict(list) for top_k in args.top_ks}
    with open_model(args.options) as model, ExitStack() as stack:
        _check_length(model, args.context + args.tokens)
        # Child processes must load the same files, and download nothing.
        options = replace(args.options, model=str(model.path), lib=str(model.library.path))
        prefix, baseline = _shared_prefix(model, args), None
        if args.baseline_lib:
            baseline = Baseline(stack.enter_context(child_process()), options, args.baseline_lib)
            names.insert(0, _BASELINE)
        runs = list(product(range(args.repeats), costs))
        for repeat, top_k in with_progress("Timing", runs, len(runs)):
            with ExitStack() as streams:
                turns: dict[str, Turn] = {}
                for name in names:
                    workload, n_ctx = _workload(model, args, name, top_k, repeat, prefix)
                    if baseline and name == _BASELINE:
                        turns[name] = baseline.start(workload, n_ctx)
                    else:
                        sized = replace(args.options, n_ctx=n_ctx)
                        stream = methods.start(name, model, sized, workload)
                        turns[name] = partial(take_turn, streams.enter_context(closing(stream)))
                for name, cost in _time_turns(turns, args.tokens, repeat).items():
                    costs[top_k][name].append(cost)

    results = [
        {"top_k": top_k, "method": name, **_summarise(name, by_name)}
        for top_k, by_name in costs.items()
        for name in names
    ]
    if not any(map(methods.uses_drafting, names)):
        for result in results:
            del result["guesses_kept"]
    if args.measures_memory:
        _add_peak_memory(results, options, args)
    other = {"baseline": baseline.library} if baseline else {}
    return args.report(
        results, **other, tokens=args.tokens, repeats=args.repeats, context=args.context
    )


def _method_names(args: Arguments) -> list[str]:
    """Checks the methods, so that a mistake is reported before the model loads."""
    can_draft = bool(args.options.max_draft_tokens)
    left_out = ("prose", "prose-draft", *(() if can_draft else ("draft",)))
    names = args.methods or [name for name in methods.METHODS if name not in left_out]
    names = list(dict.fromkeys(["greedy", *names]))
    for name in names:
        methods.settings_for(name, 2, 0, args.settings)
    if any(map(methods.uses_drafting, names)) and not can_draft:
        raise SettingsError("the method draft needs --draft-model or --draft-lookup.")
    return names


def _check_length(model: Model, tokens: int) -> None:
    if tokens > model.n_ctx_train:
        raise SettingsError(
            f"the model's context holds {model.n_ctx_train} tokens. Lower --tokens or --context."
        )


def _shared_prefix(model: Model, args: Arguments) -> methods.SharedPrefix | None:
    if not args.context:
        return None
    prompts = [
        prompt_tokens(model, index, args.context, options=args.options)
        for index in range(len(PROMPTS))
    ]
    agreeing = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False))
    return methods.SharedPrefix([tokens[0] for tokens in agreeing])


def _workload(
    model: Model,
    args: Arguments,
    name: str,
    top_k: int,
    repeat: int,
    prefix: methods.SharedPrefix | None,
) -> tuple[methods.Workload, int]:
    """Also returns the smallest context size for it, since many contexts are open at once."""
    method = "greedy" if name == _BASELINE else name
    settings = methods.settings_for(method, top_k, repeat, args.settings)
    prompt, layout = encode_prompt(model, repeat, args.context, args.options, settings)
    # One untimed token comes first. One comes last, because a final token is never decoded.
    length = len(prompt) + args.tokens + 2
    _check_length(model, length)
    n_ctx = length + _CONTRAST_CELLS * settings.contrasts
    return methods.Workload(prompt, settings, prefix, layout), n_ctx


def _time_turns(turns: Mapping[str, Turn], tokens: int, seed: int) -> dict[str, _Cost]:
    # The first token includes the prefill, so it is not timed.
    first = {name: turn(1)[0] for name, turn in turns.items()}
    last, seconds, order = dict(first), dict.fromkeys(turns, 0.0), random.Random(seed)
    for done in range(0, tokens, _TURN_TOKENS):
        for name in order.sample(list(turns), len(turns)):
            last[name], taken = turns[name](min(_TURN_TOKENS, tokens - done))
            seconds[name] += taken
    return {
        name: {"tokens": tokens, "seconds": seconds[name]}
        | {key: getattr(last[name], key) - getattr(first[name], key) for key in _COUNTERS}
        for name in turns
    }


def _summarise(name: str, costs: Mapping[str, list[_Cost]]) -> dict[str, Any]:
    def total(key: str, method: str = name) -> float:
        return sum(cost[key] for cost in costs.get(method, ()))

    tokens, seconds, drafted = total("tokens"), total("seconds"), total("drafted")
    baseline, decode_share = total("seconds", _BASELINE), total("decode_seconds") / seconds
    pairs = zip(costs[name], costs["greedy"], strict=True)
    ratios = [cost["seconds"] / greedy["seconds"] for cost, greedy in pairs]
    return {
        "tokens_per_second": tokens / seconds,
        **({"over_baseline": seconds / baseline} if baseline else {}),
        "overhead": seconds / total("seconds", "greedy"),
        "overhead_range": [min(ratios), max(ratios)],
        "rows_per_token": total("rows") / tokens,
        "decodes_per_token": total("decodes") / tokens,
        "guesses_kept": total("accepted") / drafted if drafted else None,
        "decode_share": decode_share,
        "own_share": 1 - decode_share,
    }


def _add_peak_memory(results: list[dict[str, Any]], options: LoadOptions, args: Arguments) -> None:
    with child_process(max_tasks=1) as child:
        for result in with_progress("Measuring memory", results, len(results)):
            name, own = result["method"], options
            if name == _BASELINE:
                name, own = "greedy", replace(options, lib=args.baseline_lib)
            settings = methods.settings_for(name, result["top_k"], 0, args.settings)
            result["peak_memory_mb"] = child.submit(_peak_memory, name, own, settings).result()


def _peak_memory(name: str, options: LoadOptions, settings: Settings) -> float | None:
    """Runs in a fresh process, at the full context size."""
    with open_model(options) as model:
        options = replace(options, n_ctx=options.n_ctx or model.n_ctx_train)
        prompt, layout = encode_prompt(model, 0, 0, options, settings)
        workload = methods.Workload(prompt, settings, layout=layout)
        with closing(methods.start(name, model, options, workload)) as stream:
            take_turn(stream, _MEMORY_TOKENS)
            return peak_megabytes()
