"""Prometheus metrics."""

import logging
import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from entropy_sampler.engine.job import Job
from entropy_sampler.engine.model_runner import ModelRunner
from entropy_sampler.engine.scheduler import Engine
from entropy_sampler.server.errors import CLIENT_LEFT

_logger = logging.getLogger(__name__)
_PREFIX = "entropy_sampler_"
_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(_PREFIX + name, meaning, labels, buckets=_SECONDS, registry=registry)

        self.requests = counter("requests", "HTTP requests.", "route", "status")
        self.request_seconds = histogram("request_seconds", "Time to a reply's end.", "route")
        self.first_token_seconds = histogram("first_token_seconds", "Time to the first token.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self._cached_tokens = counter("cached_tokens", "Prompt tokens taken from the cache.")
        self._cache_hits = counter("cache_hits", "Texts that reused a cached prefix.")
        self._generated_tokens = counter("generated_tokens", "Tokens written.")
        self._rows = counter("rows", "Rows decoded after the prefill.")
        self._drafted = counter("drafted_tokens", "Guesses that the writer checked.")
        self._kept = counter("kept_draft_tokens", "Of those, the ones that it then drew.")
        self._row_total = self._token_total = 0

        def total(read: Callable[[ModelRunner], int]) -> Callable[[], float]:
            return lambda: sum(map(read, engine.runners))

        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "rows_per_token": (
                "Since the start.",
                lambda: self._row_total / (self._token_total or 1),
            ),
            "queued": ("Texts that wait.", lambda: len(engine.waiting)),
            "running": ("Texts being written.", lambda: len(engine.running)),
            "cells": ("The KV caches' size.", total(lambda runner: runner.context.n_ctx)),
            "cells_used": (
                "Cells that hold a token.",
                total(lambda runner: runner.cache.used_cells),
            ),
            "cells_cached": (
                "Of those, held by idle prefixes.",
                total(lambda runner: runner.prefixes.cells),
            ),
            "sequences_used": (
                "Sequence ids on lease.",
                total(lambda runner: len(runner.cache.leased)),
            ),
            "sequences_cached": (
                "Of those, held by idle prefixes.",
                total(lambda runner: len(runner.prefixes)),
            ),
        }
        for name, (meaning, read) in gauges.items():
            Gauge(_PREFIX + name, meaning, registry=registry).set_function(read)

    def count(self, job: Job) -> None:
        """Adds a text that has ended, in whatever way."""
        if job.is_prefilled:
            generated = len(job.output.token_ids)
            self._prompt_tokens.inc(len(job.request.prompt))
            self._cached_tokens.inc(job.stats.cached_tokens)
            self._cache_hits.inc(job.stats.cached_tokens > 0)
            self._generated_tokens.inc(generated)
            self._rows.inc(job.stats.rows)
            self._drafted.inc(job.stats.drafted_tokens)
            self._kept.inc(job.stats.kept_draft_tokens)
            self._token_total += generated
            self._row_total += job.stats.rows


class Observe:
    """Middleware that counts and logs requests, with nothing in it that a client wrote."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, started = CLIENT_LEFT, time.perf_counter()

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        except Exception:
            status = 500
            raise
        finally:
            route = getattr(scope.get("route"), "path", "other")
            if scope["type"] == "http" and route not in ("/health", "/v1/health", "/metrics"):
                seconds = time.perf_counter() - started
                self._metrics.requests.labels(route, status).inc()
                self._metrics.request_seconds.labels(route).observe(seconds)
                _logger.info("%s %d %.2fs", route, status, seconds)
