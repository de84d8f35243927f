"""Generates or scores a sweep's samples on one engine."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from entropy_sampler.engine.request import Request
from entropy_sampler.engine.scheduler import Engine
from entropy_sampler.runtime.batches import run_batch
from entropy_sampler.tuning.store import Key, Sample, Score

Task = tuple[Key, Request]


@dataclass(frozen=True, slots=True)
class Outcome:
    sample: Sample
    score: Score
    """For a scoring request, the log-likelihood of the tokens from `scores_from` on."""


def run_tasks(engine: Engine, tasks: Iterable[Task]) -> Iterator[Outcome]:
    for key, result, job in run_batch(engine, tasks):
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
        yield Outcome(sample, Score(sum(logprobs), len(logprobs)))
