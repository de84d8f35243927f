"""Runs the greedy loop on a second libllama, in a child process: one process can load only one."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from typing import TypeVar

from entropy_sampler.bench import methods
from entropy_sampler.bench.common import describe_library
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.settings import Settings
from entropy_sampler.runtime.models import open_model
from llama_capi import Model

T = TypeVar("T")

# The child's state.
_open_model = cache(open_model)
_shared_prefix = cache(lambda tokens: methods.SharedPrefix(list(tokens)) if tokens else None)
_streams: list[methods.TokenStream] = []


class Baseline:
    def __init__(self, child: ProcessPoolExecutor, options: LoadOptions, lib: str) -> None:
        self._child = child
        self._options = replace(options, lib=lib)
        self.library = self.call(_describe)

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Calls `function(model, options, *arguments)` in the child."""
        return self._child.submit(_call, function, self._options, *arguments).result()

    def start(self, workload: methods.Workload, n_ctx: int) -> methods.Turn:
        prefix = tuple(workload.prefix.tokens) if workload.prefix else ()
        self.call(_start, workload.prompt, prefix, n_ctx)
        return lambda count: self._child.submit(_take_turn, count).result()


def _call(function: Callable[..., T], options: LoadOptions, *arguments: object) -> T:
    return function(_open_model(options), options, *arguments)


def _describe(model: Model, options: LoadOptions) -> str:
    return describe_library(model.library)


def _start(
    model: Model, options: LoadOptions, prompt: list[int], prefix: tuple[int, ...], n_ctx: int
) -> None:
    while _streams:
        _streams.pop().close()
    workload = methods.Workload(prompt, Settings(), _shared_prefix(prefix))
    _streams.append(methods.start("greedy", model, replace(options, n_ctx=n_ctx), workload))


def _take_turn(count: int) -> tuple[methods.Totals, float]:
    return methods.take_turn(_streams[0], count)
