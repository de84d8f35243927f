"""The base class that turns a request's event stream into one API's JSON."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, TypeVar

from entropy_sampler.events import Event, Finished, PromptProgress, Token
from entropy_sampler.server.backend import Backend
from entropy_sampler.server.encoding import Json
from entropy_sampler.server.errors import ApiError
from entropy_sampler.server.fields import GenerationFields
from entropy_sampler.server.generation import Generation

F = TypeVar("F", bound=GenerationFields)


class Formatter(ABC, Generic[F]):
    """Formats events as stream chunks. A non-streaming response is merged from the same chunks.

    `index` is always the index of a completion within the request.
    """

    names_events = False
    """Whether a server-sent event has its chunk's `type` as its name."""
    reports_timings = True

    def __init__(self, fields: F, backend: Backend, generation: Generation) -> None:
        self.fields = fields
        self.backend = backend
        self.generation = generation
        self._generated = [0] * len(generation.jobs)
        self._prefilled = [-1] * len(generation.jobs)
        self._started = time.perf_counter()

    @abstractmethod
    def chunks(self, index: int, event: Token | Finished, position: int) -> list[Json]:
        """The event's chunks. `position` is the number of tokens generated before it."""

    @abstractmethod
    def empty_chunk(self, index: int) -> Json:
        """A chunk without text, to carry prefill progress."""

    @abstractmethod
    def merge(self, chunks: list[list[Json]]) -> Json | list[Json]:
        """The non-streaming response, from each completion's chunks."""

    def first_chunks(self) -> list[Json]:
        """The chunks that must come before any other, if they have not been sent."""
        return []

    def error_chunk(self, error: ApiError) -> Json:
        return error.body

    def final_chunks(self) -> list[Json | str]:
        """The chunks that end a stream."""
        return []

    def format(self, index: int, event: Token | Finished) -> list[Json]:
        chunks = self.chunks(index, event, self._generated[index])
        if isinstance(event, Token):
            self._generated[index] += 1
        is_timed = isinstance(event, Finished) or self.fields.timings_per_token
        if chunks and is_timed and self.reports_timings:
            chunks[-1]["timings"] = self.timings(index)
        return chunks

    def progress_chunks(self, index: int, event: Event) -> Iterator[Json]:
        """llama-server's `prompt_progress`: first the cached tokens, then each prefill batch."""
        job = self.generation.jobs[index]
        total, cached = len(job.request.prompt), job.cursor.cached_tokens
        prefilled = min(event.read, total) if isinstance(event, PromptProgress) else total
        yield from self.first_chunks()
        for count in (cached, prefilled):
            if count > self._prefilled[index]:
                self._prefilled[index] = count
                elapsed = (time.perf_counter() - self._started) * 1000
                report = {"total": total, "cache": cached, "processed": count, "time_ms": elapsed}
                yield self.empty_chunk(index) | {"prompt_progress": report}

    def timings(self, index: int) -> Json:
        """llama-server's `timings`."""
        job = self.generation.jobs[index]
        stats, prompt = job.stats, job.request.prompt
        return {
            "cache_n": stats.cached_tokens,
            **_rates("prompt", len(prompt) - stats.cached_tokens, stats.prefill_seconds),
            **_rates("predicted", self._generated[index], job.generation_seconds),
            "draft_n": stats.drafted_tokens,
            "draft_n_accepted": stats.kept_draft_tokens,
        }


def _rates(name: str, tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": seconds * 1000,
        f"{name}_per_token_ms": seconds * 1000 / tokens if tokens else 0,
        f"{name}_per_second": tokens / seconds if seconds else 0,
    }
