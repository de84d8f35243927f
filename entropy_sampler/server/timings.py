"""A text's speed and its prompt's progress, as llama-server reports them."""

import time
from typing import Any

from entropy_sampler.engine.job import Job
from entropy_sampler.events import Event, PromptProgress


def timings(job: Job, written: int) -> dict[str, Any]:
    stats, seconds = job.stats, job.generation_seconds
    read = len(job.request.prompt) - stats.cached_tokens
    return {
        "cache_n": stats.cached_tokens,
        **_rates("prompt", read, stats.prefill_seconds),
        **_rates("predicted", written, seconds),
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


class Progress:
    """Reports on one prompt: first what was cached, then each slice, and last the whole."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._started = time.perf_counter()
        self._reported = -1

    def reports(self, event: Event) -> list[dict[str, float]]:
        total, cached = len(self._job.request.prompt), self._job.cursor.cached_tokens
        read = min(event.read, total) if isinstance(event, PromptProgress) else total
        counts = [count for count in dict.fromkeys((cached, read)) if count > self._reported]
        self._reported = max([self._reported, *counts])
        milliseconds = (time.perf_counter() - self._started) * 1000
        return [
            {"total": total, "cache": cached, "processed": count, "time_ms": milliseconds}
            for count in counts
        ]
