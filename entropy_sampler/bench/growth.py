"""How a request's time and memory grow when its input is ten times as large."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from entropy_sampler.bench.clients import Server, serving
from entropy_sampler.bench.common import Arguments, Report
from entropy_sampler.bench.memory import status_megabytes
from entropy_sampler.errors import SettingsError
from entropy_sampler.runtime.models import open_model
from entropy_sampler.terminal import with_progress

_ONE_TOKEN = {"prompt": "Once", "max_tokens": 1, "model": "plain"}
_WITH_STEPS = {"ignore_eos": True, "return_steps": True, "top_k": 256, "min_p": 0}


class _Input(NamedTuple):
    size: int
    """The larger of the two sizes. It is within the server's limits."""
    body: Callable[[int], dict[str, Any]]
    route: str = "/v1/completions"


def _inputs(control_token: str) -> dict[str, _Input]:
    def words(count: int) -> list[str]:
        return [f"{number * 7919 % 1_000_003} word" for number in range(count)]

    def messages(count: int) -> list[dict[str, str]]:
        roles = ("user", "assistant")
        return [{"role": roles[n % 2], "content": f"Line {n}. " * 20} for n in range(count | 1)]

    def grammar(count: int) -> str:
        return "root ::= " + " | ".join(map(json.dumps, words(count)))

    def schema(count: int) -> dict[str, Any]:
        return {"type": "object", "properties": {name: {"type": "string"} for name in words(count)}}

    return {
        "words to tokenize": _Input(
            4_000_000, lambda n: {"content": "a " * n, "with_pieces": True}, "/tokenize"
        ),
        "control tokens": _Input(
            200_000, lambda n: {"content": f"{control_token}a " * n}, "/tokenize"
        ),
        "tokens to detokenize": _Input(2_000_000, lambda n: {"tokens": [97] * n}, "/detokenize"),
        "messages": _Input(9990, lambda n: {"messages": messages(n)}, "/apply-template"),
        "logit biases": _Input(300_000, lambda n: _ONE_TOKEN | {"logit_bias": [[97, 1]] * n}),
        "banned phrases": _Input(100_000, lambda n: _ONE_TOKEN | {"banned_strings": words(n)}),
        "a grammar's choices": _Input(4000, lambda n: _ONE_TOKEN | {"grammar": grammar(n)}),
        "a schema's properties": _Input(1000, lambda n: _ONE_TOKEN | {"json_schema": schema(n)}),
        "tokens with steps": _Input(1000, lambda n: _ONE_TOKEN | _WITH_STEPS | {"max_tokens": n}),
    }


def run(args: Arguments) -> Report:
    """Each size gets a fresh server, because memory freed by an earlier request would be reused."""
    if status_megabytes("self", "VmHWM") is None:
        raise SettingsError("bench growth needs Linux, since it reads memory use from /proc.")
    with open_model(args.options) as model:
        inputs = _inputs(model.vocab.text(min(model.vocab.control_tokens, default=0)))
        if not model.chat_template:
            del inputs["messages"]
    results = []
    for name, given in with_progress("Timing", inputs.items(), len(inputs)):
        sizes = (given.size // 10, given.size)
        costs = [_cost(args, given, size) for size in sizes]
        seconds, megabytes = zip(*costs, strict=True)
        results.append(
            {
                "input": name,
                "sizes": ", ".join(f"{size:,}" for size in sizes),
                "both_seconds": seconds,
                "time_growth": seconds[1] / seconds[0],
                "both_mb": megabytes,
            }
        )
    return args.report(results)


def _cost(args: Arguments, given: _Input, size: int) -> tuple[float, float]:
    """The fastest request's seconds, and how far the first request raised peak memory."""
    with serving(args.options) as server:
        _time(server, given, 2)  # A warm-up.
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # This resets the peak.
        before = status_megabytes(server.pid, "VmHWM") or 0
        first = _time(server, given, size)
        megabytes = (status_megabytes(server.pid, "VmHWM") or 0) - before
        # Each repeat is a little smaller, so that no compiled grammar is reused.
        later = [_time(server, given, size - n) for n in range(1, args.repeats)]
        return min([first, *later]), megabytes


def _time(server: Server, given: _Input, size: int) -> float:
    data, started = json.dumps(given.body(size)).encode(), time.perf_counter()
    with server.post(given.route, data) as response:
        response.read()
    return time.perf_counter() - started
