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
_POLLED = ("/health", "/v1/health", "/metrics", "/playground/stories")
_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(_PREFIX + name, meaning, labels, buckets=_SECONDS, registry=registry)

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(_PREFIX + name, meaning, registry=registry).set_function(read)

        def runner_gauge(name: str, meaning: str, read: Callable[[ModelRunner], int]) -> None:
            gauge(name, meaning, lambda: sum(map(read, engine.runners)))

        self.requests = counter("requests", "HTTP requests.", "route", "status")
        self.request_seconds = histogram("request_seconds", "Request duration.", "route")
        self.first_token_seconds = histogram("first_token_seconds", "Time to the first token.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self._cached_tokens = counter("cached_tokens", "Prompt tokens found in the prefix cache.")
        self._cache_hits = counter("cache_hits", "Completions that reused a cached prefix.")
        self._generated_tokens = counter("generated_tokens", "Tokens generated.")
        self._rows = counter("rows", "Batch rows decoded after the prefill.")
        self._drafted = counter("drafted_tokens", "Draft tokens that the target model verified.")
        self._accepted = counter("kept_draft_tokens", "Draft tokens accepted.")
        self._row_total = self._token_total = 0
        gauge("rows_per_token", "Batch rows per generated token.", self._rows_per_token)
        gauge("queued", "Completions in the queue.", lambda: len(engine.waiting))
        gauge("running", "Completions being generated.", lambda: len(engine.running))
        runner_gauge("cells", "KV cache cells.", lambda r: r.context.n_ctx)
        runner_gauge("cells_used", "KV cache cells in use.", lambda r: r.cache.used_cells)
        runner_gauge("cells_cached", "Cells used by the prefix cache.", lambda r: r.prefixes.cells)
        runner_gauge("sequences_used", "Sequence ids in use.", lambda r: len(r.cache.leased))
        runner_gauge("sequences_cached", "Cached prefixes.", lambda r: len(r.prefixes))

    def _rows_per_token(self) -> float:
        return self._row_total / (self._token_total or 1)

    def count(self, job: Job) -> None:
        """Adds a job that has finished, failed or been cancelled."""
        if job.is_prefilled:
            generated = len(job.output.token_ids)
            self._prompt_tokens.inc(len(job.request.prompt))
            self._cached_tokens.inc(job.stats.cached_tokens)
            self._cache_hits.inc(job.stats.cached_tokens > 0)
            self._generated_tokens.inc(generated)
            self._rows.inc(job.stats.rows)
            self._drafted.inc(job.stats.drafted_tokens)
            self._accepted.inc(job.stats.kept_draft_tokens)
            self._token_total += generated
            self._row_total += job.stats.rows


class MetricsMiddleware:
    """Counts and logs requests. It records the matched route, never text from the client."""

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
            if scope["type"] == "http" and route not in _POLLED:
                seconds = time.perf_counter() - started
                self._metrics.requests.labels(route, status).inc()
                self._metrics.request_seconds.labels(route).observe(seconds)
                _logger.info("%s %d %.2fs", route, status, seconds)
