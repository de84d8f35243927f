"""Noisy neighbours: how an expensive request delays /health and a short concurrent request."""

import json
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from itertools import count
from typing import Any, NamedTuple

from entropy_sampler.bench.clients import Server, serving
from entropy_sampler.bench.common import PROMPTS, Arguments, Report, child_process, seconds_taken
from entropy_sampler.bench.memory import status_megabytes
from entropy_sampler.runtime.models import open_model
from entropy_sampler.terminal import with_progress

_ROUTE = "/v1/completions"
_LONG = {"prompt": PROMPTS[0], "max_tokens": 400, "ignore_eos": True}
_SPARE_MEGABYTES = 2048
_SECONDS = 12
_POLL_SECONDS = 0.02


class _Neighbour(NamedTuple):
    body: dict[str, Any]
    route: str = _ROUTE
    clients: int = 1


def _neighbours(control_token: str) -> dict[str, _Neighbour]:
    with_steps = {"n": 128, "return_steps": True, "top_k": 256, "min_p": 0, "temperature": 2}
    words = [f"word{number} " * 4 for number in range(100_000)]
    choices = "|".join(f'"{number:x}"' for number in range(9000))
    keys: dict[str, Any] = {f"{number:x}": {} for number in range(6000)}
    schema = json.dumps({"type": "object", "properties": keys}, separators=(",", ":"))
    return {
        "one long text": _Neighbour(_LONG),
        "128 texts": _Neighbour(_LONG | {"n": 128}),
        "128 texts with steps": _Neighbour(_LONG | with_steps),
        "40 prompts of control tokens": _Neighbour(
            {"prompt": f"{control_token}a " * 40_000}, clients=40
        ),
        "8 MB to tokenize": _Neighbour(
            {"content": "a b " * 2_000_000, "with_pieces": True}, "/tokenize"
        ),
        "an ambiguous grammar": _Neighbour(_LONG | {"grammar": "root ::= root root | [a-z ]"}),
        "a grammar of 9,000 choices": _Neighbour(
            _LONG | {"grammar": f"root ::= ({choices}) root?"}
        ),
        "8 schemas of 6,000 keys": _Neighbour(_LONG | {"json_schema": schema}, clients=8),
        "4 MB of biased text": _Neighbour(_LONG | {"logit_bias": dict.fromkeys(words, 1)}),
        "4 MB of DRY breakers": _Neighbour(
            _LONG | {"dry_multiplier": 1, "dry_sequence_breakers": words}
        ),
    }


def run(args: Arguments) -> Report:
    """Each expensive request is sent again as soon as it is answered. Reports the worst times."""
    with open_model(args.options) as model:
        neighbours = _neighbours(model.vocab.text(min(model.vocab.control_tokens, default=0)))
    results: list[dict[str, Any]] = []
    with (
        serving(args.options) as server,
        # In this process the probes would compete with the other clients for the GIL.
        child_process() as prober,
    ):
        prober.submit(_time_short_request, server, 0).result()
        _cap_memory(server.pid)
        for name, neighbour in with_progress("Timing", neighbours.items(), len(neighbours)):
            with _sending(server, neighbour) as statuses:
                health, short = prober.submit(_probe, server).result()
            results.append(
                {
                    "beside": name,
                    "answer": ", ".join(map(str, sorted(statuses))) or "none in time",
                    "health_ms": health * 1000,
                    "seconds": short,
                    "overhead": short / (results[0]["seconds"] if results else short),
                    "peak_memory_mb": status_megabytes(server.pid, "VmHWM"),
                }
            )
    return args.report(results)


def _cap_memory(process: int) -> None:
    if sys.platform == "linux":
        import resource

        cap = int((status_megabytes(process, "VmData") or 0) + _SPARE_MEGABYTES) << 20
        resource.prlimit(process, resource.RLIMIT_DATA, (cap, cap))


@contextmanager
def _sending(server: Server, neighbour: _Neighbour) -> Iterator[set[int]]:
    """Keeps sending the request during the block. Yields a set that collects the statuses."""
    statuses: set[int] = set()
    connections: list[HTTPConnection] = []
    body, is_over = json.dumps(neighbour.body).encode(), threading.Event()

    def keep_sending() -> None:
        while not is_over.wait(_POLL_SECONDS):
            with suppress(OSError, HTTPException), ExitStack() as opened:
                connection = opened.enter_context(closing(server.send(neighbour.route, body)))
                connections.append(connection)
                if not is_over.is_set():
                    response = opened.enter_context(connection.getresponse())
                    statuses.add(response.status)
                    while response.read(1 << 16):
                        pass

    with ThreadPoolExecutor(neighbour.clients) as clients:
        for _ in range(neighbour.clients):
            clients.submit(keep_sending)
        try:
            yield statuses
        finally:
            is_over.set()
            for connection in list(connections):
                with suppress(OSError, AttributeError):  # The socket may be closed already.
                    connection.sock.shutdown(socket.SHUT_RDWR)


def _probe(server: Server) -> tuple[float, float]:
    """The longest times of /health and of a short request."""
    deadline = time.monotonic() + _SECONDS

    def time_health() -> float:
        longest = 0.0
        while time.monotonic() < deadline:
            started = time.perf_counter()
            with server.request("/health") as response:
                response.read()
            longest = max(longest, time.perf_counter() - started)
            time.sleep(_POLL_SECONDS)
        return longest

    with ThreadPoolExecutor(1) as thread:
        health, short = thread.submit(time_health), 0.0
        for seed in count():
            short = max(short, _time_short_request(server, seed))
            if time.monotonic() > deadline:
                break
        return health.result(), short


def _time_short_request(server: Server, seed: int) -> float:
    body = {"prompt": PROMPTS[1], "max_tokens": 24, "ignore_eos": True, "seed": seed}
    return seconds_taken(server.stream, _ROUTE, body)
