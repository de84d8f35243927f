"""Runs a stream of requests on one engine, keeping its batches full."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import TypeVar

from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.job import Job
from entropy_sampler.engine.request import Request
from entropy_sampler.engine.scheduler import Engine
from entropy_sampler.errors import GenerationError
from entropy_sampler.events import Event, Finished, Result
from entropy_sampler.runtime.sizes import Capacity
from entropy_sampler.terminal import notice

K = TypeVar("K")


def score_request(prompt: list[int], completion: list[int]) -> Request:
    """Generates nothing, and leaves the completion's logprobs in `Output.prompt_logprobs`."""
    settings = Settings(alpha=-1, max_tokens=0, seed=0)
    return Request(prompt + completion, settings, scores_from=len(prompt))


def batch_capacity(parallel: int) -> Capacity:
    return Capacity(parallel, cached_prefixes=4, is_shared=True)


def run_batch(
    engine: Engine, requests: Iterable[tuple[K, Request]]
) -> Iterator[tuple[K, Result, Job]]:
    """Yields each result with its key as it finishes. Adjacent equal prompts share a prefill."""
    jobs: dict[K, Job] = {}
    endings: deque[tuple[K, Finished | GenerationError]] = deque()
    pending, warn_once = iter(requests), cache(notice)

    def listen(key: K, event: Event | GenerationError) -> None:
        if isinstance(event, Finished | GenerationError):
            endings.append((key, event))

    try:
        while True:
            while len(jobs) < 2 * engine.capabilities.parallel and (item := next(pending, None)):
                key, request = item
                jobs[key] = engine.submit(engine.prepare(request, partial(listen, key)))
                for warning in jobs[key].plan.warnings:
                    warn_once(f"warning: {warning}")
            if not jobs:
                return
            engine.step()
            while endings:
                key, ending = endings.popleft()
                if isinstance(ending, GenerationError):
                    raise ending
                yield key, ending.result, jobs.pop(key)
    finally:
        for job in jobs.values():
            engine.cancel(job)
