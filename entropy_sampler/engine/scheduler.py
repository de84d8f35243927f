"""Packs the running jobs' tokens into one batch, decodes it, and sends each job its rows."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from entropy_sampler.engine.admission import Admission, Running
from entropy_sampler.engine.job import Job
from entropy_sampler.engine.lane import Lane, Lanes
from entropy_sampler.engine.output import Listener
from entropy_sampler.engine.pacing import Pacing
from entropy_sampler.engine.request import Limits, Request
from entropy_sampler.engine.work import Chain, Prefill, Round, Work
from entropy_sampler.errors import GenerationError, SettingsError
from entropy_sampler.events import Attention
from entropy_sampler.profiles import Profile
from entropy_sampler.sampling.attention import measure_attention
from entropy_sampler.sampling.rows import Row
from llama_capi import Batch, CacheFullError, DecodeError

_logger = logging.getLogger(__name__)
_MOST_WAITS = 8

# For each job in the batch, its tokens in batch order.
_Plan = list[tuple[Job, list[Chain]]]


class Engine:
    """It owns the contexts. Call it from one thread at a time.

    Every lane has as many cells and sequence ids as the writer's.
    """

    def __init__(self, lanes: Lanes, limits: Limits, profile: Callable[[], Profile]) -> None:
        self.profile = profile
        self.writer = writer = lanes.writer
        self.scout = lanes.scout
        self._lanes = lanes
        self.context = context = writer.context
        self.limits = limits
        self.lanes = [lane for lane in lanes if lane]
        self._pacing = Pacing()
        self._admission = Admission(self.lanes, limits, self._pacing)
        self.waiting, self.running = self._admission.waiting, self._admission.running
        self._batch = Batch(context.n_batch)
        self._waits = 0

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running)

    def prepare(self, request: Request, listener: Listener) -> Job:
        """Checks the request. Unlike the other methods, any thread may call this."""
        if request.settings.reads_attention and self.context.attention is None:
            raise SettingsError(
                "entropix-attention needs a model that was loaded for it. Start with --attention "
                "(attention=True in Python)."
            )
        width = self._admission.width(request)
        job = Job(request, listener, self._lanes, self.limits, width, self.profile)
        if job.sequences > self._admission.sequences:
            raise SettingsError(
                f"these settings need {job.sequences} sequences, and the context has "
                f"{self._admission.sequences}. Use fewer contrasts, or raise --parallel."
            )
        for cursor in job.cursors if job.needs_costs else ():
            _ = cursor.lane.costs  # They are timed now, if ever, and not in mid-text.
        return job

    def submit(self, job: Job) -> Job:
        self.waiting.append(job)
        return job

    def cancel(self, job: Job) -> None:
        """Stops the job, if it is still going, and frees what it holds. It gets no more events."""
        self._admission.remove(job)

    def fail_all(self, error: GenerationError) -> None:
        for job in [*self.running, *self.waiting]:
            self._fail(job, error)
        for lane in self.lanes:
            lane.prefixes.clear()

    def step(self) -> None:
        """At most one decode a model. A failure reaches the listeners of the requests it hit."""
        try:
            self._admit()
            for lane in self.lanes[1:]:
                self._advance(lane)
            self._waits = self._waits + 1 if self._awaits_small_models() else 0
            if not self._waits:
                self._advance(self.writer)
        except BaseException:
            # Ctrl-C can land between a change to the cache and our record of it.
            self.fail_all(GenerationError("generation was interrupted."))
            for lane in self.lanes:
                lane.start_afresh()
            raise

    def _admit(self) -> None:
        for job in self._admission.admit():
            loop = job.run()
            with self._pacing.sampling(job), self._isolating(job):  # Its prompt may be cached.
                self.running[job] = Running(loop, next(loop))

    def _awaits_small_models(self) -> bool:
        """They are quick, so the writer waits a little to take every text at once."""
        return self._waits < _MOST_WAITS and any(
            job.has_read_prompt and work.remaining <= self.limits.prefill_slice
            for lane in self.lanes[1:]
            for job, work in self._admission.work_on(lane).items()
        )

    def _advance(self, lane: Lane) -> None:
        while plan := self._plan(lane):
            cells = sum(_size(chains) for _, chains in plan)
            if lane.prefixes.make_room(cells) or not self._admission.pause_youngest():
                self.writer.texts = len(self.running)
                lane.texts = sum(c.lane is lane for job in self.running for c in job.cursors)
                self._decode(lane, plan)
                return

    def _plan(self, lane: Lane) -> _Plan:
        """The next batch: every round that fits, and then a slice of prefill."""
        asked, context = self._admission.work_on(lane), lane.context
        held_back = self._pacing.held_back(asked)
        works = [(job, work) for job, work in asked.items() if job not in held_back]
        rows, sequences = context.max_rows, context.windows or context.n_seq_max
        plan: _Plan = []
        for job, work in works:
            if isinstance(work, Round) and work.remaining <= rows and len(work.chains) <= sequences:
                plan.append((job, work.chains))
                rows, sequences = rows - work.remaining, sequences - len(work.chains)
        room = self.limits.prefill_slice // 4 if plan else self.limits.prefill_slice
        room = min(room, context.n_batch - (context.max_rows - rows))
        prefills = [(job, work) for job, work in works if isinstance(work, Prefill)]
        for job, work in sorted(prefills, key=lambda pair: pair[1].remaining):
            count = min(room, rows) if work.on_row else room * (rows > 0)
            if sequences and (
                tokens := work.tokens[work.branch.length : work.branch.length + count]
            ):
                plan.append((job, [(work.branch, tokens)]))
                room, sequences = room - len(tokens), sequences - 1
                rows -= len(tokens) if work.on_row else 1
        return plan

    def _decode(self, lane: Lane, plan: _Plan) -> None:
        started = time.perf_counter()
        self._batch.clear()
        wanted = [self._pack(self.running[job].work, chains) for job, chains in plan]
        try:
            attention = iter(self._run_batch(lane, plan, wanted))
        except DecodeError as error:
            if not (isinstance(error, CacheFullError) and self._make_more_room(lane)):
                size = "larger" if isinstance(error, CacheFullError) else "smaller"
                for job, _ in plan:
                    self._fail(job, GenerationError(f"{error}. Try a {size} --ctx-size."))
            return

        seconds = time.perf_counter() - started
        self._pacing.note_decode(seconds)
        row_seconds = seconds / len(self._batch)
        for (job, chains), indices in zip(plan, wanted, strict=True):
            started = time.perf_counter()
            for branch, tokens in chains:
                for token in tokens:
                    branch.append(token, next(attention, None))
            if job.has_read_prompt:
                job.busy_seconds += row_seconds * _size(chains)
                if lane is self.scout:
                    job.stats.scout_rows += _size(chains)
                elif lane is not self.writer:
                    job.stats.draft_rows += _size(chains)
                else:
                    job.stats.rows += _size(chains)
                    job.stats.decodes += 1
            with self._pacing.sampling(job), self._isolating(job):
                self._resume(self.running[job], [lane.context.logits(i) for i in indices])
            job.busy_seconds += (time.perf_counter() - started) * job.has_read_prompt

    def _run_batch(
        self, lane: Lane, plan: _Plan, wanted: list[list[int]]
    ) -> list[Attention | None]:
        """Decodes, and returns each token's attention if any text reads that."""
        tap, read = lane.context.attention, set[int]()
        if tap:
            for (job, _), indices in zip(plan, wanted, strict=True):
                read.update(indices if job.writer.reads_attention else ())
            tap.wanted = read
        lane.context.decode(self._batch)
        if not (tap and read):
            return []
        return [
            measure_attention(*tap.heads(index)) if index in read else None
            for index in range(len(self._batch))
        ]

    def _pack(self, work: Work, chains: list[Chain]) -> list[int]:
        """Adds the tokens to the batch, and returns the indices of the rows that are wanted."""
        is_last_only = isinstance(work, Prefill) and work.on_row is None
        indices = []
        for branch, tokens in chains:
            first_wanted = branch.length + work.remaining - 1 if is_last_only else 0
            for position, token in enumerate(tokens, start=branch.length):
                is_wanted = position >= first_wanted
                index = self._batch.add(token, position, branch.sequence, logits=is_wanted)
                if is_wanted:
                    indices.append(index)
        return indices

    def _resume(self, running: Running, rows: list[Row]) -> None:
        work = running.work
        if isinstance(work, Prefill):
            for position, row in enumerate(rows, start=work.branch.length - len(rows)):
                if work.on_row is not None and position < len(work.tokens) - 1:
                    work.on_row(position, row)
            if work.remaining:
                if work.on_slice is not None:
                    work.on_slice(work.branch.length)
                return
            rows = rows[-1:]
        running.work = running.loop.send(rows)

    def _make_more_room(self, lane: Lane) -> bool:
        """Frees cells when the cache is full by libllama's count, though not by ours."""
        return (
            lane.cache.trim_windows()
            or lane.prefixes.give_way()
            or self._admission.pause_youngest()
        )

    @contextmanager
    def _isolating(self, job: Job) -> Iterator[None]:
        """Ends the job if its loop returns or fails in the block."""
        try:
            yield
        except StopIteration:
            self._admission.remove(job)
        except GenerationError as error:
            self._fail(job, error)
        except FloatingPointError:
            message = "the model's logits are NaN or infinite. Its file may be damaged."
            self._fail(job, GenerationError(message))
        except Exception as error:  # One request's fault must not end the others.
            _logger.debug("a job failed", exc_info=True)
            failure = GenerationError(f"generation failed ({type(error).__name__}: {error}).")
            failure.__cause__ = error
            self._fail(job, failure)

    def _fail(self, job: Job, error: GenerationError) -> None:
        self.cancel(job)
        job.output.send(error)


def _size(chains: list[Chain]) -> int:
    return sum(len(tokens) for _, tokens in chains)
