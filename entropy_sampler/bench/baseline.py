"""The bare greedy loop on another libllama. A process can load only one, so it has its own."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import TypeVar

from entropy_sampler.bench import methods
from entropy_sampler.bench.common import describe_setup
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.settings import Settings
from entropy_sampler.runtime.models import open_model
from llama_capi import Model

T = TypeVar("T")
Turn = Callable[[int], tuple[methods.Tally, float]]
"""Writes so many tokens, and returns the last one's tally and the seconds that they took."""

_open_model = cache(open_model)
_writers: list[methods.Writer] = []  # In the child: the text that it is writing.


def take_turn(writer: methods.Writer, count: int) -> tuple[methods.Tally, float]:
    started = time.perf_counter()
    *_, last = islice(writer, count)
    return last, time.perf_counter() - started


@dataclass(frozen=True)
class Baseline:
    child: ProcessPoolExecutor
    options: LoadOptions

    def describe(self) -> str:
        return self.call(_describe)

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Calls `function` in the child, with the model and its options before `arguments`."""
        return self.child.submit(_call, function, self.options, *arguments).result()

    def start(self, text: methods.Text, n_ctx: int) -> Turn:
        opening = tuple(text.opening.tokens) if text.opening else ()
        self.child.submit(_start, self.options, text.prompt, opening, n_ctx).result()
        return lambda count: self.child.submit(_take_turn, count).result()


@contextmanager
def open_baseline(options: LoadOptions, lib: str) -> Iterator[Baseline]:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as child:
        yield Baseline(child, replace(options, lib=lib))


def _call(function: Callable[..., T], options: LoadOptions, *arguments: object) -> T:
    return function(_open_model(options), options, *arguments)


def _describe(model: Model, options: LoadOptions) -> str:
    return str(describe_setup(model, options)["library"])


@cache
def _opening(tokens: tuple[int, ...]) -> methods.Opening | None:
    return methods.Opening(list(tokens)) if tokens else None


def _start(options: LoadOptions, prompt: list[int], opening: tuple[int, ...], n_ctx: int) -> None:
    while _writers:
        _writers.pop().close()
    start = partial(methods.start, "greedy", _open_model(options), replace(options, n_ctx=n_ctx))
    _writers.append(start(methods.Text(prompt, Settings(), _opening(opening))))


def _take_turn(count: int) -> tuple[methods.Tally, float]:
    return take_turn(_writers[0], count)
