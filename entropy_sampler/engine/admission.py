"""Decides which jobs run, shares the places fairly among their owners, and pauses jobs."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass

from entropy_sampler.engine.cursor import needs_snapshots
from entropy_sampler.engine.job import Job
from entropy_sampler.engine.lane import Lane
from entropy_sampler.engine.pacing import Pacing
from entropy_sampler.engine.request import Limits, Request, sequences_needed
from entropy_sampler.engine.work import Decoding, Work
from entropy_sampler.sampling.widths import WIDEST


@dataclass(slots=True)
class Running:
    """A job's loop, and the work that it last asked for."""

    loop: Decoding[None]
    work: Work


class Admission:
    """The waiting and the running jobs. The first of `lanes` is the writer's."""

    def __init__(self, lanes: list[Lane], limits: Limits, pacing: Pacing) -> None:
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, Running] = {}  # Oldest first.
        self._lanes = lanes
        self._writer = writer = lanes[0]
        self._limits = limits
        self._pacing = pacing
        self._prefix_ids = writer.prefixes.capacity
        self.sequences = writer.context.n_seq_max - self._prefix_ids
        """The sequence ids that running jobs share."""
        self._windows = min(filter(None, (lane.context.windows for lane in lanes)), default=0)
        self._is_crowded = False

    def width(self, request: Request) -> int:
        """The most candidates in a round that a text's share of ids and the spare cells allow."""
        settings = request.settings
        # The leader may run ahead beside the trunk.
        ahead = settings.word_depth + self._limits.most_guesses * (not settings.contrasts)
        spare_cells = self._writer.context.n_ctx - self._limits.max_length - ahead
        width = min(settings.fork_width or WIDEST, spare_cells // (1 + settings.word_depth))
        if self._windows:
            width = min(
                width, max(1, self._windows // self._parallel(request) - settings.contrasts)
            )
        takes_snapshots = any(needs_snapshots(lane.model) for lane in self._lanes)
        share = self.sequences // self._parallel(request)
        while width > 1 and sequences_needed(settings, width, takes_snapshots) > share:
            width -= 1
        return width

    def admit(self) -> Iterator[Job]:
        """Yields each job that now has room. The caller starts it and adds it to `running`."""
        prefixes = self._writer.prefixes
        sharing: set[Job] = set()
        while job := self._next_in_line(sharing | self._held_back()):
            ids_left = self.sequences - sum(other.sequences for other in self.running)
            is_full = len(self.running) >= self._parallel(job.request) or job.sequences > ids_left
            if is_full or self._is_crowded:
                if self._pause_for(job):
                    continue
                return
            if self._can_share_prefill(job):
                sharing.add(job)
                continue
            self._lend_ids(ids_left - job.sequences)
            job.writer.open()
            promised = sum(work.remaining for work in self.work_on(self._writer).values())
            cells = promised + len(job.transcript.tokens) - job.writer.trunk.length + job.sequences
            if self.running and not prefixes.can_free(cells):
                job.writer.close()
                self._is_crowded = True
                continue
            prefixes.make_room(cells)
            self.waiting.remove(job)
            yield job

    def remove(self, job: Job) -> None:
        """Takes the job out of the line, or closes its loop, which frees what it holds."""
        if running := self.running.pop(job, None):
            running.loop.close()
            self._is_crowded = False
        elif job in self.waiting:
            self.waiting.remove(job)
            self._is_crowded = False  # It may have been the one that did not fit.

    def pause_youngest(self) -> bool:
        """Pauses the youngest job until another has ended. A lone job is never paused."""
        if len(self.running) < 2:
            return False
        self._pause(next(reversed(self.running)))
        self._is_crowded = True
        return True

    def work_on(self, lane: Lane) -> dict[Job, Work]:
        return {
            job: each.work for job, each in self.running.items() if each.work.cache is lane.cache
        }

    def _parallel(self, request: Request) -> int:
        """A cache with few windows keeps one of them for forks and cached prompts."""
        wanted = max(self._limits.parallel, request.parallel)
        return min(wanted, self._windows - 1) if self._windows else wanted

    def _held_back(self) -> set[Job]:
        return self._pacing.held_back([*self.running, *self.waiting])

    def _places_held(self) -> Counter[object]:
        return Counter(job.request.owner for job in self.running)

    def _next_in_line(self, passed_over: set[Job]) -> Job | None:
        """The oldest waiting job of the owner that has the fewest running."""
        places, jobs = self._places_held(), (j for j in self.waiting if j not in passed_over)
        if not any(places):  # No running job has an owner, so the line need not be searched.
            return next(jobs, None)
        return min(jobs, key=lambda job: places[job.request.owner], default=None)

    def _pause_for(self, job: Job) -> bool:
        """Takes a place from an owner that has at least two more than this job's has."""
        places = self._places_held()
        owner = max(places, key=places.__getitem__, default=None)
        if places[owner] < places[job.request.owner] + 2:
            return False
        self._pause(next(other for other in reversed(self.running) if other.request.owner is owner))
        return True

    def _pause(self, job: Job) -> None:
        """Frees the job's cells. It reads its text again when it has a place."""
        self.remove(job)
        self.waiting.appendleft(job)

    def _lend_ids(self, unused: int) -> None:
        """Where ids are few, cached prefixes also get those that no running text needs."""
        if self._limits.most_prefixes > self._prefix_ids:
            for lane in self._lanes:
                lane.prefixes.resize(min(self._limits.most_prefixes, self._prefix_ids + unused))

    def _can_share_prefill(self, job: Job) -> bool:
        """Whether to wait for a running job that is reading what this one may reuse."""
        wanted, salt, prefixes = job.writer.reusable, job.writer.salt, self._writer.prefixes
        readers = (other.writer for other in self.running if not other.has_read_prompt)
        if not (
            prefixes.capacity
            and any(other.salt == salt and other.reusable == wanted for other in readers)
        ):
            return False
        # Texts that are scored share only their opening, so they wait for it just once.
        is_whole = len(wanted) == len(job.transcript.tokens)
        return is_whole or prefixes.held_of(wanted, salt) < len(wanted) - 1
