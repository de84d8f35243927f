"""Runs one HTTP request's jobs in the engine, and merges their events into one stream."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from entropy_sampler.engine.job import Job
from entropy_sampler.engine.request import Request
from entropy_sampler.errors import GenerationError
from entropy_sampler.events import Event, Finished, Result, Token
from entropy_sampler.server.errors import ApiError
from entropy_sampler.server.metrics import Metrics
from entropy_sampler.server.options import MAX_BUFFERED_ENTRIES
from entropy_sampler.server.worker import Worker


class Generation:
    """One HTTP request's completions. `jobs[i]` generates the completion with index `i`."""

    def __init__(
        self,
        worker: Worker,
        metrics: Metrics,
        requests: list[Request],
        model: str,
        warnings: list[str],
    ) -> None:
        self.id = secrets.token_hex(12)
        self.created = int(time.time())
        self.model = model
        self.settings = requests[0].settings
        self._warnings = warnings
        self.buffered_entries = 0
        """The number of candidates and logprobs in memory for this request."""
        self._top_logprobs = requests[0].top_logprobs or 0
        scored_tokens = sum(len(request.prompt) for request in requests if request.scores_from)
        self._count_entries(self._top_logprobs * scored_tokens)
        self._worker = worker
        self._metrics = metrics
        # Unbounded, so that a slow client cannot block the engine. `_count_entries` limits it.
        self._events: asyncio.Queue[tuple[int, Event | Exception]] = asyncio.Queue()
        self._unfinished = set(range(len(requests)))
        self._started = time.perf_counter()
        self._has_token = self._is_over_limit = False
        self.jobs: list[Job] = [
            worker.engine.prepare(request, worker.relay_to_loop(partial(self._receive, index)))
            for index, request in enumerate(requests)
        ]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Submits the jobs, and cancels the unfinished ones on exit."""
        self._worker.submit(self.jobs)
        try:
            yield
        finally:
            self._worker.cancel(self.jobs, then=self._release)

    async def events(
        self, *, is_buffered: bool = False, idle_seconds: float | None = None
    ) -> AsyncIterator[tuple[int, Event | None]]:
        """Yields (completion index, event). The event is None after `idle_seconds` of silence.

        If the caller buffers the events, their candidates keep counting towards the limit.
        """
        remaining = len(self.jobs)
        while remaining:
            try:
                async with asyncio.timeout(idle_seconds):
                    index, event = await self._events.get()
            except TimeoutError:
                yield 0, None
                continue
            if isinstance(event, Exception):
                raise event
            if isinstance(event, Token) and not is_buffered:
                self.buffered_entries -= len(event.step.candidates)
            if isinstance(event, Finished):
                remaining -= 1
            yield index, event

    def finish_fields(self, result: Result) -> dict[str, Any]:
        """The fields that every API adds to a finished completion."""
        warnings = [*self._warnings, *result.warnings]
        fields = {"finish_cause": result.finish_cause, "seed": result.seed}
        return {**fields, "warnings": warnings} if warnings else fields

    def _receive(self, index: int, event: Event | GenerationError) -> None:
        if isinstance(event, Token) and not self._has_token:
            self._has_token = True
            self._metrics.first_token_seconds.observe(time.perf_counter() - self._started)
        elif isinstance(event, Finished | GenerationError):
            self._mark_ended(index)
        if self._is_over_limit:
            return
        try:
            if isinstance(event, Token):
                self._count_entries(len(event.step.candidates) + self._top_logprobs)
            self._events.put_nowait((index, event))
        except ApiError as error:
            self._is_over_limit = True
            self._events.put_nowait((index, error))
            self._worker.cancel(self.jobs, then=lambda: None)

    def _count_entries(self, count: int) -> None:
        self.buffered_entries += count
        if self.buffered_entries > MAX_BUFFERED_ENTRIES:
            raise ApiError(
                400,
                f"the reply lists over {MAX_BUFFERED_ENTRIES:,} candidates and log-probabilities, "
                "which is the limit. Ask for fewer, or split the request.",
            )

    def _mark_ended(self, index: int) -> None:
        self._unfinished.remove(index)
        self._worker.unfinished -= 1
        self._metrics.count(self.jobs[index])

    def _release(self) -> None:
        for index in list(self._unfinished):
            self._mark_ended(index)
        self.jobs = []  # Breaks the reference cycle through the jobs' listeners.
