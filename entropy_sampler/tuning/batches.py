"""Runs a stream of requests on one engine, keeping its batches full."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from entropy_sampler.engine.job import Job
from entropy_sampler.engine.request import Request
from entropy_sampler.engine.scheduler import Engine
from entropy_sampler.errors import GenerationError
from entropy_sampler.events import Event, Finished
from entropy_sampler.options import LoadOptions
from entropy_sampler.startup.assembly import open_engine
from entropy_sampler.tuning.store import Key, Sample, Score
from llama_capi import Model

Task = tuple[Key, Request]
_CACHED_PREFIXES = 4


@dataclass(frozen=True, slots=True)
class Outcome:
    sample: Sample
    score: Score
    """Of the prompt's tokens from `scores_from`."""


def open_batch_engine(model: Model, options: LoadOptions, parallel: int) -> Engine:
    return open_engine(
        model, options, parallel=parallel, cached_prefixes=_CACHED_PREFIXES, is_shared=True
    )


def run_tasks(engine: Engine, tasks: Iterable[Task]) -> Iterator[Outcome]:
    """Outcomes as they finish. Tasks with one prompt should be neighbours, to share its prefill."""
    jobs: dict[Key, Job] = {}
    endings: deque[tuple[Key, Finished | GenerationError]] = deque()

    def listen(key: Key, event: Event | GenerationError) -> None:
        if isinstance(event, Finished | GenerationError):
            endings.append((key, event))

    pending = iter(tasks)
    try:
        while True:
            while len(jobs) < 2 * engine.limits.parallel and (task := next(pending, None)):
                key, request = task
                jobs[key] = engine.submit(engine.prepare(request, partial(listen, key)))
            if not jobs:
                return
            engine.step()
            while endings:
                key, ending = endings.popleft()
                if isinstance(ending, GenerationError):
                    raise ending
                yield _outcome(key, jobs.pop(key), ending)
    finally:
        for job in jobs.values():
            engine.cancel(job)


def _outcome(key: Key, job: Job, ending: Finished) -> Outcome:
    result = ending.result
    sample = Sample(
        key=key,
        seed=result.seed,
        text=result.text,
        tokens=len(result.token_ids),
        finish_reason=result.finish_reason,
        rows=result.stats.rows,
        gated_steps=result.stats.gated_steps,
        seconds=job.busy_seconds,
    )
    logprobs = [scored.logprob for scored in job.output.prompt_logprobs]
    return Outcome(sample, Score(sum(logprobs), len(logprobs)))
