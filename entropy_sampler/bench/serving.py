"""The server's throughput with concurrent clients, and what the prefix cache saves."""

import random
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

from entropy_sampler.bench.baseline import open_baseline
from entropy_sampler.bench.clients import Server, running
from entropy_sampler.bench.common import command_line, describe_setup, long_text, prompt_tokens
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.presets import build_settings
from entropy_sampler.errors import GenerationError
from entropy_sampler.provision.libraries import find_library
from entropy_sampler.runtime.models import open_context, open_model, thread_count
from entropy_sampler.terminal import notice, progress
from llama_capi import Batch, Model

_CHAT_TOKENS = 1500
_LONE_TEXTS = 4

# Given a number of clients and the turn: tokens, and the seconds that they took.
_Measure = Callable[[int, int], tuple[float, float]]


def run(
    options: LoadOptions, clients: int, tokens: int, repeats: int, baseline_lib: str | None = None
) -> dict[str, Any]:
    """llama-server is taken from beside `baseline_lib`, or else from beside our library."""
    with open_model(options) as model, ExitStack() as servers:
        setup = describe_setup(model, options)
        serve = command_line("serve", "--parallel", str(clients), options=options)
        ours = servers.enter_context(running(serve))
        measures: dict[str, _Measure] = {
            "bare decodes": partial(_bare, model, options, tokens),
            "default": partial(throughput, ours, "default", model, tokens),
            "plain": partial(throughput, ours, "plain", model, tokens),
        }
        if baseline_lib:
            baseline = servers.enter_context(open_baseline(options, baseline_lib))
            setup["baseline"] = baseline.describe()
            measures["bare decodes, baseline"] = partial(baseline.call, _bare, tokens)
        if command := _llama_server(model, options, clients, baseline_lib):
            theirs = servers.enter_context(running(command, "llama-server"))
            measures["llama-server"] = partial(throughput, theirs, "plain", model, tokens)
        else:
            notice("There is no llama-server beside this library, so it is left out.")

        samples: dict[tuple[str, int], list[tuple[float, float]]] = {
            (name, load): [] for load in (1, clients) for name in measures
        }
        # Cost depends on the text and the machine drifts, so lone texts are many and alternate.
        loads = ([1] * _LONE_TEXTS + [clients]) * repeats
        with progress("Timing") as show:
            for turn, load in enumerate(loads):
                for name in random.Random(turn).sample(list(measures), len(measures)):
                    samples[name, load].append(measures[name](load, turn))
                show((turn + 1) / (len(loads) + 1))
            turns = _chat_turns(ours, model) if model.chat_template else []

    speeds = {key: sum(t for t, _ in got) / sum(s for _, s in got) for key, got in samples.items()}
    results = [
        {
            "measure": name,
            "one_client": speeds[name, 1],
            "all_clients": speeds[name, clients],
            "gain": speeds[name, clients] / speeds[name, 1],
        }
        for name in measures
    ]
    setup |= {"clients": clients, "tokens": tokens, "repeats": repeats}
    return {"setup": setup, "results": results, "chat": turns}


def _llama_server(model: Model, options: LoadOptions, clients: int, lib: str | None) -> list[str]:
    other = find_library(lib) if lib else None
    folder = (other.path if other else model.library.path).parent
    found = (shutil.which("llama-server", path=f) for f in (folder, folder.parent / "bin"))
    if (program := next(filter(None, found), None)) is None:
        return []
    flags = {
        "-m": model.path,
        "-c": options.n_ctx,
        "-t": thread_count(options),
        "--parallel": clients,
    }
    flags["-ngl"] = options.n_gpu_layers
    return [program, *(str(word) for pair in flags.items() for word in pair)]


def throughput(
    server: Server, preset: str, model: Model, tokens: int, clients: int, turn: int
) -> tuple[float, float]:
    """Counts only the time in which every client is streaming."""
    settings = build_settings(preset, {})
    shared = {name: getattr(settings, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    shared |= {"model": preset, "n_predict": tokens, "ignore_eos": True}

    def client(index: int) -> list[float]:
        body = {**shared, "prompt": prompt_tokens(model, turn + index), "seed": turn * 1000 + index}
        return [at for at, event in server.stream("/completion", body) if not event.get("stop")]

    with ThreadPoolExecutor(clients) as threads:
        texts = list(threads.map(client, range(clients)))
    start, end = max(times[0] for times in texts), min(times[-1] for times in texts)
    if end <= start:
        raise GenerationError("the clients never streamed at the same time. Raise --tokens.")
    # A step's tokens arrive spread over an instant, so each client's rate is taken by itself.
    spans = [[at for at in times if start <= at <= end] for times in texts]
    rate = sum((len(span) - 1) / (span[-1] - span[0]) for span in spans if len(span) > 1)
    return rate * (end - start), end - start


def _bare(
    model: Model, options: LoadOptions, tokens: int, rows: int, turn: int
) -> tuple[float, float]:
    """Decodes of one row for each of several sequences, and nothing else."""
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


def _chat_turns(server: Server, model: Model) -> list[dict[str, Any]]:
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

    chat = [{"role": "user", "content": long_text(model, _CHAT_TOKENS)}]
    chat += [{"role": "assistant", "content": ask(chat)[1]}]
    chat += [{"role": "user", "content": "Now make it sadder, and set it in winter."}]
    return [
        {"measure": "second turn, cached", **ask(chat)[0]},
        {"measure": "second turn, cold", **ask(chat, cache_prompt=False)[0]},
    ]
