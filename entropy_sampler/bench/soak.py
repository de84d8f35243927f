"""A soak test: sends mixed, dropped and malformed requests, and counts failures and leaks."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from entropy_sampler.bench.clients import Server, serving
from entropy_sampler.bench.common import PROMPTS, Arguments, Report
from entropy_sampler.bench.memory import status_megabytes
from entropy_sampler.config.presets import BUILT_IN
from entropy_sampler.runtime.models import open_model
from entropy_sampler.terminal import progress

_STAGES = 5
_SETTLE_SECONDS = 30
_PRESETS = [name for name in BUILT_IN if name != "entropix-attention"]  # That one needs a flag.
_MALFORMED: tuple[object, ...] = (
    b"{",
    b"[" * 5000,
    b'{"prompt": "\\ud800", "messages": "\xff"}',
    {"prompt": [10**9], "messages": []},
    {"prompt": "a", "messages": [{"role": "user", "content": "a"}], "alpha": 7},
    {"prompt": "1" * 300_000, "messages": [{"role": "king"}]},
)


def run(args: Arguments) -> Report:
    options, clients, requests = args.options, args.clients, args.requests
    with open_model(options) as model:
        routes = ["/v1/completions", "/completion"]
        routes += ["/v1/chat/completions"] if model.chat_template else []
    outcomes: Counter[str] = Counter(dict.fromkeys(("ok", "dropped", "refused", "failed"), 0))
    results = []
    with (
        serving(options) as server,
        ThreadPoolExecutor(clients) as threads,
        progress("Soaking") as show,
    ):
        for stage in range(_STAGES):
            numbers = range(requests * stage // _STAGES, requests * (stage + 1) // _STAGES)
            for outcome in threads.map(lambda number: _send(server, routes, number), numbers):
                outcomes[outcome] += 1
                show(outcomes.total() / requests)
            metrics = _idle_metrics(server)
            leaks = {
                "leaked_cells": metrics["cells_used"] - metrics["cells_cached"],
                "leaked_ids": metrics["sequences_used"] - metrics["sequences_cached"],
                "memory_mb": status_megabytes(server.pid, "VmRSS"),
            }
            results.append({"requests": outcomes.total(), **outcomes, **leaks})
    return args.report(results, clients=clients)


def _send(server: Server, routes: list[str], number: int) -> str:
    """Returns the outcome. `failed` means any unexpected reply, including a 5xx."""
    choose = random.Random(number)
    route = choose.choice(routes)
    if number % 10 == 3:
        with server.request(route, choose.choice(_MALFORMED)) as response:
            return "refused" if response.status == 400 else "failed"

    text = choose.choice(PROMPTS) + choose.choice(["", f" Number {number}."])
    body = {
        "prompt": text,
        "messages": [{"role": "user", "content": text}],
        "model": choose.choice(_PRESETS),
        "seed": number,
        "max_tokens": choose.randint(1, 12),
        "n": choose.choice([1, 1, 1, 2]),
        "stream": choose.random() < 0.5,
        "stop": choose.choice([None, ["\n", " the"]]),
        "logprobs": choose.choice([None, True]),
        "echo": choose.random() < 0.2,
    }
    if number % 10 == 7:
        body |= {"max_tokens": 500, "ignore_eos": True, "stop": None}
        with closing(server.send(route, body)) as connection:
            if body["stream"]:
                with connection.getresponse() as response:
                    response.readline()
            time.sleep(choose.random())
        return "dropped"
    with server.request(route, body) as response:
        is_fine = b'{"error":' not in response.read() and response.status == 200
    return "ok" if is_fine else "failed"


def _idle_metrics(server: Server) -> dict[str, float]:
    deadline, quiet_polls = time.monotonic() + _SETTLE_SECONDS, 0
    while quiet_polls < 2 and time.monotonic() < deadline:
        time.sleep(0.1)
        metrics = server.metrics()
        quiet_polls = 0 if metrics["running"] or metrics["queued"] else quiet_polls + 1
    return metrics
