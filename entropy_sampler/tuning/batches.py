"""Generates or scores a sweep's samples on one engine."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from entropy_sampler.engine.request import Request
from entropy_sampler.engine.scheduler import Engine
from entropy_sampler.runtime.batches import run_batch
from entropy_sampler.text.vocabulary import Vocabulary, text_of, tokenize_continuation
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


def tokenize_join(vocab: Vocabulary, prompt: list[int], text: str) -> tuple[list[int], list[int]]:
    """The prompt and its completion, split as one text would be, and as token healing wrote it.

    A token that spans the join goes to the prompt, since part of it was given.
    """
    ending = text_of(vocab, prompt[-1:])
    if not ending or "\ufffd" in ending:  # A control token, or part of a character.
        return prompt, tokenize_continuation(vocab, text)
    tokens, count, left = tokenize_continuation(vocab, ending + text), 0, len(ending.encode())
    while left > 0 and count < len(tokens):
        left -= len(vocab.piece(tokens[count]))
        count += 1
    return prompt[:-1] + tokens[:count], tokens[count:]
