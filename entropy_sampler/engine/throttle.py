"""Keeps requests that are slow to sample, as with a costly grammar, from delaying the rest.

All requests share one thread, so each would otherwise wait for the slow ones at every token.
"""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from entropy_sampler.engine.job import Job

_USUAL_SECONDS = 0.005  # Sampling one token takes less than this.
_SLOW_SECONDS = 0.05
_MAX_OWED_SECONDS = 2.0


class Throttle:
    """After slow jobs have used the thread, other owners' jobs get it for an equal time."""

    def __init__(self) -> None:
        self._excess = WeakKeyDictionary[Job, float]()
        """How much longer than usual each job has lately taken."""
        self._owed = 0.0

    def throttled(self, jobs: Collection[Job]) -> set[Job]:
        """Those of `jobs` that have to let the others go first. It is never all of them."""
        if not self._owed:
            return set()
        owners = {job.request.owner for job in jobs if self._may_be_slow(job)}
        held = {job for job in jobs if job.request.owner in owners}
        return held if len(held) < len(jobs) else set()

    @contextmanager
    def sampling(self, job: Job) -> Iterator[None]:
        """Times the block in thread time, so that a busy machine makes no job look slow."""
        started = time.thread_time()
        yield
        seconds = time.thread_time() - started
        excess = self._excess.get(job, 0) + seconds - _USUAL_SECONDS
        if job.is_prefilled:
            self._excess[job] = min(max(0, excess), 2 * _SLOW_SECONDS)
        if excess > _SLOW_SECONDS:
            self._owed = min(self._owed + seconds, _MAX_OWED_SECONDS)

    def note_decode(self, seconds: float) -> None:
        self._owed = max(0, self._owed - seconds)

    def _may_be_slow(self, job: Job) -> bool:
        """An untried grammar counts as slow, or a client could keep sending new ones."""
        if job not in self._excess:
            return job.transcript.constraint is not None
        return self._excess[job] > _SLOW_SECONDS
