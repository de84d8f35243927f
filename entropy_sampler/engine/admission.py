"""Decides which jobs run, shares the batch fairly among clients, and preempts jobs."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass

from entropy_sampler.engine.job import Job
from entropy_sampler.engine.model_runner import ModelRunner
from entropy_sampler.engine.plan import Capabilities
from entropy_sampler.engine.throttle import Throttle
from entropy_sampler.engine.work import Decoding, Work


@dataclass(slots=True)
class Running:
    """A job's generator, and the work that it is waiting for."""

    loop: Decoding[None]
    work: Work


class Admission:
    """The waiting and the running jobs. The first of `runners` is the target model's.

    The prefix cache may grow to `max_prefixes` while running jobs leave sequence ids unused.
    """

    def __init__(
        self, runners: list[ModelRunner], can: Capabilities, throttle: Throttle, max_prefixes: int
    ) -> None:
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, Running] = {}  # Oldest first.
        self._runners = runners
        self._target = runners[0]
        self._capabilities = can
        self._throttle = throttle
        self._min_prefixes, self._max_prefixes = self._target.prefixes.capacity, max_prefixes
        self._is_cache_full = False

    def admit(self) -> Iterator[Job]:
        """Yields each job that now has room. The caller starts it and adds it to `running`."""
        prefixes = self._target.prefixes
        sharing: set[Job] = set()
        while job := self._next_in_line(sharing | self._throttled()):
            used_ids = sum(each.plan.seq_ids for each in (*self.running, job))
            free_ids = self._capabilities.seq_ids - used_ids
            is_full = len(self.running) >= self._capabilities.max_running(job.request)
            if is_full or free_ids < 0 or self._is_cache_full:
                if self._preempt_for(job):
                    continue
                return
            if self._can_share_prefill(job):
                sharing.add(job)
                continue
            self._resize_prefix_caches(free_ids)
            job.cursor.open()
            promised = sum(work.remaining for work in self.work_on(self._target).values())
            uncached = len(job.transcript.tokens) - job.cursor.sequence.length
            cells = promised + uncached + job.plan.seq_ids
            if self.running and not prefixes.can_free(cells):
                job.cursor.close()
                self._is_cache_full = True
                continue
            prefixes.make_room(cells)
            self.waiting.remove(job)
            yield job

    def remove(self, job: Job) -> None:
        """Takes the job out of the queue, or closes its generator, which frees its KV cache."""
        if running := self.running.pop(job, None):
            running.loop.close()
            self._is_cache_full = False
        elif job in self.waiting:
            self.waiting.remove(job)
            self._is_cache_full = False  # It may have been the one that did not fit.

    def preempt_newest(self) -> bool:
        """Preempts the newest job until another has ended. A lone job is never preempted."""
        if len(self.running) < 2:
            return False
        self._preempt(next(reversed(self.running)))
        self._is_cache_full = True
        return True

    def work_on(self, runner: ModelRunner) -> dict[Job, Work]:
        return {
            job: each.work for job, each in self.running.items() if each.work.cache is runner.cache
        }

    def _throttled(self) -> set[Job]:
        return self._throttle.throttled([*self.running, *self.waiting])

    def _running_by_owner(self) -> Counter[object]:
        return Counter(job.request.owner for job in self.running)

    def _next_in_line(self, skipped: set[Job]) -> Job | None:
        """The oldest waiting job of the owner that has the fewest running."""
        counts, jobs = self._running_by_owner(), (j for j in self.waiting if j not in skipped)
        if not any(counts):  # No running job has an owner, so the queue need not be searched.
            return next(jobs, None)
        return min(jobs, key=lambda job: counts[job.request.owner], default=None)

    def _preempt_for(self, job: Job) -> bool:
        """Preempts a job of an owner that has at least two more running than this job's has."""
        counts = self._running_by_owner()
        owner = max(counts, key=counts.__getitem__, default=None)
        if counts[owner] < counts[job.request.owner] + 2:
            return False
        self._preempt(next(each for each in reversed(self.running) if each.request.owner is owner))
        return True

    def _preempt(self, job: Job) -> None:
        """Frees the job's cells. Its tokens are recomputed when it is admitted again."""
        self.remove(job)
        self.waiting.appendleft(job)

    def _resize_prefix_caches(self, free_ids: int) -> None:
        if self._max_prefixes > self._min_prefixes:
            for runner in self._runners:
                runner.prefixes.resize(min(self._max_prefixes, self._min_prefixes + free_ids))

    def _can_share_prefill(self, job: Job) -> bool:
        """Whether to wait for a running job that is prefilling the same prompt."""
        wanted, salt, prefixes = job.cursor.reusable, job.cursor.salt, self._target.prefixes
        others = (other.cursor for other in self.running if not other.is_prefilled)
        if not (prefixes.capacity and any(o.salt == salt and o.reusable == wanted for o in others)):
            return False
        # Prompts that are scored share only their start, so they wait for it just once.
        is_all_reusable = len(wanted) == len(job.transcript.tokens)
        return is_all_reusable or prefixes.matched_length(wanted, salt) < len(wanted) - 1
