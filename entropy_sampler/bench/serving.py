"""The server's throughput with concurrent clients, and what the prefix cache saves."""

import random
import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

from entropy_sampler.bench import common
from entropy_sampler.bench.baseline import Baseline
from entropy_sampler.bench.clients import Server, running, serving
from entropy_sampler.bench.common import Arguments, Report, prompt_tokens
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.presets import build_settings
from entropy_sampler.errors import GenerationError
from entropy_sampler.provision.libraries import find_library
from entropy_sampler.runtime.models import max_length, open_context, open_model, thread_count
from entropy_sampler.terminal import notice, with_progress
from llama_capi import Batch, Model

_CHAT_TOKENS = 1500
_SINGLE_CLIENT_RUNS = 4
_MIN_TOKENS = 16  # Fewer may all be held back for the loop guard, and arrive at once.

# Takes the number of clients and the turn. Returns the tokens generated and the seconds taken.
_Measure = Callable[[int, int], tuple[float, float]]


def run(args: Arguments) -> Report:
    """Looks for llama-server next to `--baseline-lib` if given, else next to our library."""
    options, clients, tokens = args.options, args.clients, args.tokens
    with open_model(options) as model, ExitStack() as servers:
        ours = servers.enter_context(serving(options, "--parallel", str(clients)))
        details: dict[str, object] = {}
        measures: dict[str, _Measure] = {
            "bare decodes": partial(_bare, model, options, tokens),
            "default": partial(throughput, ours, "default", model, tokens),
            "plain": partial(throughput, ours, "plain", model, tokens),
        }
        if args.baseline_lib:
            child = servers.enter_context(common.child_process())
            baseline = Baseline(child, options, args.baseline_lib)
            details["baseline"] = baseline.library
            measures["bare decodes, baseline"] = partial(baseline.call, _bare, tokens)
        if command := _llama_server(model, options, clients, args.baseline_lib):
            theirs = servers.enter_context(running(command, "llama-server"))
            measures["llama-server"] = partial(throughput, theirs, "plain", model, tokens)
        else:
            notice("There is no llama-server next to this library, so it is left out.")

        timings: dict[tuple[str, int], list[tuple[float, float]]] = defaultdict(list)
        # One client's speed varies with the text and over time, so it gets several spread-out runs.
        loads = ([1] * _SINGLE_CLIENT_RUNS + [clients]) * args.repeats
        for turn, load in enumerate(with_progress("Timing", loads, len(loads))):
            for name in random.Random(turn).sample(list(measures), len(measures)):
                timings[name, load].append(measures[name](load, turn))
        text = common.long_text(model, min(_CHAT_TOKENS, max_length(model, options) // 2))
        turns = _chat_turns(ours, text) if model.chat_template else []

    speeds = {key: common.tokens_per_second(each) for key, each in timings.items()}
    results = [
        {
            "measure": name,
            "one_client": speeds[name, 1],
            "all_clients": speeds[name, clients],
            "gain": speeds[name, clients] / speeds[name, 1],
        }
        for name in measures
    ]
    details |= {"clients": clients, "tokens": tokens, "repeats": args.repeats}
    return args.report(results, **details) | {"chat": turns}


def _llama_server(model: Model, options: LoadOptions, clients: int, lib: str | None) -> list[str]:
    other = find_library(lib) if lib else None
    folder = (other.path if other else model.library.path).parent
    found = (shutil.which("llama-server", path=f) for f in (folder, folder.parent / "bin"))
    if (program := next(filter(None, found), None)) is None:
        return []
    flags = ["-m", model.path, "-c", options.n_ctx, "-t", thread_count(options)]
    flags += ["--parallel", clients, "-ngl", options.n_gpu_layers]
    return [program, *map(str, flags)]


def throughput(
    server: Server, preset: str, model: Model, tokens: int, clients: int, turn: int
) -> tuple[float, float]:
    """Counts only the time in which every client is streaming."""
    if tokens < _MIN_TOKENS:
        raise GenerationError(f"a server's rate needs --tokens of {_MIN_TOKENS} or more.")
    settings = build_settings(preset, {})
    shared = {name: getattr(settings, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    shared |= {"model": preset, "n_predict": tokens, "ignore_eos": True}

    def client(index: int) -> list[float]:
        body = {**shared, "prompt": prompt_tokens(model, turn + index), "seed": turn * 1000 + index}
        return [at for at, event in server.stream("/completion", body) if not event.get("stop")]

    with ThreadPoolExecutor(clients) as threads:
        arrivals = list(threads.map(client, range(clients)))
    start, end = max(times[0] for times in arrivals), min(times[-1] for times in arrivals)
    if end <= start:
        raise GenerationError("the clients never streamed at the same time. Raise --tokens.")
    # Clients receive one step's tokens at slightly different times, so each gets its own rate.
    spans = [[at for at in times if start <= at <= end] for times in arrivals]
    rate = sum((len(span) - 1) / (span[-1] - span[0]) for span in spans if len(span) > 1)
    return rate * (end - start), end - start


def _bare(
    model: Model, options: LoadOptions, tokens: int, rows: int, turn: int
) -> tuple[float, float]:
    """Times `llama_decode` alone, on one token for each of `rows` sequences."""
    prompt = prompt_tokens(model, turn)
    cells = len(prompt) + rows * tokens
    with open_context(model, options, max(cells, rows), rows, is_shared=True) as context:
        batch = Batch(context.n_batch)
        for position, token in enumerate(prompt):
            batch.add(token, position, 0, logits=position == 0)
        context.decode(batch)
        for sequence in range(1, rows):
            context.copy_sequence(0, sequence)
        started = time.perf_counter()
        for position in range(len(prompt), len(prompt) + tokens):
            batch.clear()
            for sequence in range(rows):
                batch.add(prompt[(position + sequence) % len(prompt)], position, sequence)
            context.decode(batch)
        return rows * tokens, time.perf_counter() - started


def _chat_turns(server: Server, text: str) -> list[dict[str, Any]]:
    """The time to a second turn's first token, with the first turn cached and without."""

    def ask(messages: list[dict[str, str]], **fields: Any) -> tuple[dict[str, Any], str]:
        body = {"messages": messages, "seed": 0, "max_tokens": 16, "ignore_eos": True, **fields}
        body["stream_options"] = {"include_usage": True}
        started = time.perf_counter()
        *chunks, (_, last) = server.stream("/v1/chat/completions", body)
        figures = {
            "tokens": last["usage"]["prompt_tokens"],
            "cached_tokens": last["usage"]["prompt_tokens_details"]["cached_tokens"],
            "seconds": chunks[0][0] - started,
        }
        return figures, "".join(c["choices"][0]["delta"].get("content", "") for _, c in chunks)

    chat = [{"role": "user", "content": text}]
    chat += [{"role": "assistant", "content": ask(chat)[1]}]
    chat += [{"role": "user", "content": "Now make it sadder, and set it in winter."}]
    return [
        {"measure": "second turn, cached", **ask(chat)[0]},
        {"measure": "second turn, cold", **ask(chat, cache_prompt=False)[0]},
    ]
