"""The texts of one HTTP request, on their way through the engine."""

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
from entropy_sampler.server.options import MAX_LISTED_TOKENS
from entropy_sampler.server.worker import Worker


class Generation:
    """The completions of one HTTP request, in the order of their indices."""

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
        self.listed = 0
        """The candidates and log-probabilities that are held for it."""
        self._scores_per_token = requests[0].top_logprobs or 0
        self._hold(self._scores_per_token * sum(len(r.prompt) for r in requests if r.scores_from))
        self._worker = worker
        self._metrics = metrics
        # A slow reader must hold up nobody, so its bound is an error, and not a wait.
        self._inbox: asyncio.Queue[tuple[int, Event | Exception]] = asyncio.Queue()
        self._going = set(range(len(requests)))
        self._started = time.perf_counter()
        self._has_token = self._is_over_limit = False
        self.jobs: list[Job] = [
            worker.engine.prepare(request, worker.on_loop(partial(self._receive, index)))
            for index, request in enumerate(requests)
        ]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Queues the texts. On leaving, those that are still going are cancelled."""
        self._worker.submit(self.jobs)
        try:
            yield
        finally:
            self._worker.cancel(self.jobs, then=self._release)

    async def events(
        self, *, are_kept: bool = False, idle_seconds: float | None = None
    ) -> AsyncIterator[tuple[int, Event | None]]:
        """Each with its completion's index, and None whenever `idle_seconds` pass without one.

        The candidates of events that `are_kept` go on counting towards the limit.
        """
        remaining = len(self.jobs)
        while remaining:
            try:
                async with asyncio.timeout(idle_seconds):
                    index, event = await self._inbox.get()
            except TimeoutError:
                yield 0, None
                continue
            if isinstance(event, Exception):
                raise event
            if isinstance(event, Token) and not are_kept:
                self.listed -= len(event.step.candidates)
            remaining -= isinstance(event, Finished)
            yield index, event

    def ending(self, result: Result) -> dict[str, Any]:
        """The fields that every API adds to a finished completion."""
        warnings = [*self._warnings, *result.warnings]
        fields = {"finish_cause": result.finish_cause, "seed": result.seed}
        return {**fields, "warnings": warnings} if warnings else fields

    def _receive(self, index: int, event: Event | GenerationError) -> None:
        if isinstance(event, Token) and not self._has_token:
            self._has_token = True
            self._metrics.first_token_seconds.observe(time.perf_counter() - self._started)
        elif isinstance(event, Finished | GenerationError):
            self._ended(index)
        if self._is_over_limit:
            return
        try:
            if isinstance(event, Token):
                self._hold(len(event.step.candidates) + self._scores_per_token)
            self._inbox.put_nowait((index, event))
        except ApiError as error:
            self._is_over_limit = True
            self._inbox.put_nowait((index, error))
            self._worker.cancel(self.jobs, then=lambda: None)

    def _hold(self, count: int) -> None:
        self.listed += count
        if self.listed > MAX_LISTED_TOKENS:
            raise ApiError(
                400,
                f"the reply lists over {MAX_LISTED_TOKENS:,} candidates and log-probabilities, "
                "which is the limit. Ask for fewer, or split the request.",
            )

    def _ended(self, index: int) -> None:
        self._going.remove(index)
        self._worker.unfinished -= 1
        self._metrics.count(self.jobs[index])

    def _release(self) -> None:
        for index in list(self._going):
            self._ended(index)
        self.jobs = []  # Their listeners refer to us, and would leave this to the collector.
