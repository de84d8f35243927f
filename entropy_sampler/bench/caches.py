"""Memory used by the KV cache and recurrent states, compared with llama-server."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from logging.handlers import BufferingHandler

from entropy_sampler.bench.common import Arguments, Report
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.runtime.engines import open_engine
from entropy_sampler.runtime.models import open_context, open_model
from entropy_sampler.runtime.sizes import Capacity
from entropy_sampler.server.options import CACHED_PREFIXES, ServerOptions
from llama_capi import Context

_LLAMA_SERVER_SLOTS = 4


def run(args: Arguments) -> Report:
    """llama-server's row is for a context with its defaults: four slots in a unified KV cache."""
    options = args.options
    with open_model(options) as model:

        def serve(chosen: LoadOptions) -> Context:
            capacity = Capacity(ServerOptions.parallel, CACHED_PREFIXES)
            return open_engine(model, chosen, capacity).context

        cells, slots = options.n_ctx or model.n_ctx_train, _LLAMA_SERVER_SLOTS
        windows = slots if model.sliding_window else None
        contexts: dict[str, Callable[[], Context]] = {
            "llama-server": lambda: open_context(model, options, cells, slots, windows=windows),
            "serve": lambda: serve(options),
            "generate": lambda: open_engine(model, options, Capacity(2)).context,
        }
        if model.sliding_window:
            contexts["serve --swa-full"] = lambda: serve(replace(options, swa_full=True))
        sizes = {name: cache_megabytes(make) for name, make in contexts.items()}
        theirs = sum(sizes["llama-server"])
        results = [
            {"measure": name, "cells_mb": kv, "states_mb": rs, "overhead": (kv + rs) / theirs}
            for name, (kv, rs) in sizes.items()
        ]
        return args.report(results, context=cells)


def cache_megabytes(make: Callable[[], Context]) -> tuple[float, float]:
    """The sizes of a new context's KV cache and recurrent states, from libllama's log."""
    logger, lines = logging.getLogger("llama_capi"), BufferingHandler(capacity=1 << 30)
    level = logger.level
    logger.addHandler(lines)
    logger.setLevel(logging.DEBUG)
    try:
        make().close()
    finally:
        logger.removeHandler(lines)
        logger.setLevel(level)
    text = "\n".join(record.getMessage() for record in lines.buffer)
    cells, states = (
        re.findall(rf"{kind} buffer size = +([\d.]+) MiB", text) for kind in ("KV", "RS")
    )
    return sum(map(float, cells)), sum(map(float, states))
