"""Packs the running jobs' tokens into one batch, decodes it, and sends each job its logits."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from entropy_sampler.engine.admission import Admission, Running
from entropy_sampler.engine.job import Job
from entropy_sampler.engine.model_runner import ModelRunner
from entropy_sampler.engine.output import Listener
from entropy_sampler.engine.plan import Capabilities, plan
from entropy_sampler.engine.request import Request
from entropy_sampler.engine.throttle import Throttle
from entropy_sampler.engine.work import Chain, Decode, Prefill, Work
from entropy_sampler.errors import GenerationError
from entropy_sampler.events import Attention
from entropy_sampler.prompt.tokenizer import check_prompt_tokens
from entropy_sampler.sampling.attention import measure_attention
from entropy_sampler.sampling.rows import Row
from entropy_sampler.text.profile import Profile
from llama_capi import Batch, CacheFullError, DecodeError

_logger = logging.getLogger(__name__)
_MAX_DRAFT_STEPS = 8  # In a row, before the target model decodes anyway.

# For each job in the batch, its tokens in batch order.
_Schedule = list[tuple[Job, list[Chain]]]


class Engine:
    """Runs requests on a target model and an optional draft model. It is not thread-safe.

    Both models' contexts have the same number of cells and sequence ids.
    """

    def __init__(
        self,
        target: ModelRunner,
        draft: ModelRunner | None,
        capabilities: Capabilities,
        profile: Callable[[], Profile],
        max_prefixes: int,
    ) -> None:
        self.target, self.draft = target, draft
        self.runners = [target, draft] if draft else [target]
        self.context = target.context
        self.capabilities = capabilities
        self.profile = profile
        self._throttle = Throttle()
        self._admission = Admission(self.runners, capabilities, self._throttle, max_prefixes)
        self.waiting, self.running = self._admission.waiting, self._admission.running
        self._batch = Batch(self.context.n_batch)
        self._draft_steps = 0

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running)

    def prepare(self, request: Request, listener: Listener) -> Job:
        """Checks and plans the request. Unlike the other methods, any thread may call this."""
        check_prompt_tokens(request.prompt, self.context.model.vocab)
        planned = plan(request, self.capabilities)
        job = Job(request, planned, listener, self.target, self.draft, self.profile)
        for runner in self.runners if planned.needs_costs else ():
            _ = runner.costs  # Time the decodes now, and not in the middle of a completion.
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

    def step(self) -> None:
        """Runs at most one decode for each model. Errors go to the affected requests' listeners."""
        try:
            self._admit()
            if self.draft:
                self._advance(self.draft)
            self._draft_steps = self._draft_steps + 1 if self._awaits_draft_model() else 0
            if not self._draft_steps:
                self._advance(self.target)
        except BaseException:
            # Ctrl-C can land between a change to the cache and our record of it.
            self.fail_all(GenerationError("generation was interrupted."))
            for runner in self.runners:
                runner.reset()
            raise

    def _admit(self) -> None:
        for job in self._admission.admit():
            loop = job.run()
            with (
                self._throttle.sampling(job),
                self._catching(job),
            ):  # With a cached prompt, it samples.
                self.running[job] = Running(loop, next(loop))

    def _awaits_draft_model(self) -> bool:
        """Whether the target should wait for drafts, so that one batch can take every job."""
        works = self._admission.work_on(self.draft) if self.draft else {}
        return self._draft_steps < _MAX_DRAFT_STEPS and any(
            job.is_prefilled and work.remaining <= self.capabilities.prefill_chunk
            for job, work in works.items()
        )

    def _advance(self, runner: ModelRunner) -> None:
        while scheduled := self._schedule(runner):
            cells = sum(_size(chains) for _, chains in scheduled)
            if runner.prefixes.make_room(cells) or not self._admission.preempt_newest():
                self.target.running = len(self.running)
                self._decode(runner, scheduled)
                return

    def _schedule(self, runner: ModelRunner) -> _Schedule:
        """The next batch: every decode that fits, and then chunked prefill, shortest first."""
        asked, context = self._admission.work_on(runner), runner.context
        throttled = self._throttle.throttled(asked)
        works = [(job, work) for job, work in asked.items() if job not in throttled]
        decodes = [(job, work) for job, work in works if isinstance(work, Decode)]
        prefills = [(job, work) for job, work in works if isinstance(work, Prefill)]

        scheduled: _Schedule = []
        rows, sequences = context.max_rows, context.windows or context.n_seq_max
        for job, decode in decodes:
            if decode.remaining <= rows and len(decode.chains) <= sequences:
                scheduled.append((job, decode.chains))
                rows, sequences = rows - decode.remaining, sequences - len(decode.chains)

        chunk = self.capabilities.prefill_chunk
        room = min(chunk // 4 if scheduled else chunk, context.n_batch - (context.max_rows - rows))
        for job, prefill in sorted(prefills, key=lambda pair: pair[1].remaining):
            start, count = prefill.sequence.length, min(room, rows) if prefill.on_row else room
            if rows and sequences and (tokens := prefill.tokens[start : start + count]):
                scheduled.append((job, [(prefill.sequence, tokens)]))
                room, sequences = room - len(tokens), sequences - 1
                rows -= len(tokens) if prefill.on_row else 1
        return scheduled

    def _decode(self, runner: ModelRunner, scheduled: _Schedule) -> None:
        started = time.perf_counter()
        self._batch.clear()
        wanted = [self._pack(self.running[job].work, chains) for job, chains in scheduled]
        try:
            measured = self._run_batch(runner, scheduled, wanted)
        except DecodeError as error:
            if not (isinstance(error, CacheFullError) and self._make_more_room(runner)):
                size = "larger" if isinstance(error, CacheFullError) else "smaller"
                for job, _ in scheduled:
                    self._fail(job, GenerationError(f"{error}. Try a {size} --ctx-size."))
            return

        seconds = time.perf_counter() - started
        self._throttle.note_decode(seconds)
        row_seconds = seconds / len(self._batch)
        attention = map(measured.get, range(len(self._batch)))
        for (job, chains), indices in zip(scheduled, wanted, strict=True):
            started = time.perf_counter()
            for sequence, tokens in chains:
                for token in tokens:
                    sequence.append(token, next(attention))
            if job.is_prefilled:
                job.busy_seconds += row_seconds * _size(chains)
                if runner is self.draft:
                    job.stats.draft_rows += _size(chains)
                else:
                    job.stats.rows += _size(chains)
                    job.stats.decodes += 1
            with self._throttle.sampling(job), self._catching(job):
                self._resume(self.running[job], [runner.context.logits(i) for i in indices])
            job.busy_seconds += time.perf_counter() - started if job.is_prefilled else 0

    def _run_batch(
        self, runner: ModelRunner, scheduled: _Schedule, wanted: list[list[int]]
    ) -> dict[int, Attention]:
        """Decodes, and returns by batch index the attention statistics that requests use."""
        if not (tap := runner.context.attention):
            runner.context.decode(self._batch)
            return {}
        pairs = zip(scheduled, wanted, strict=True)
        tap.wanted = {i for (job, _), rows in pairs if job.cursor.reads_attention for i in rows}
        runner.context.decode(self._batch)
        return {index: measure_attention(*tap.heads(index)) for index in tap.wanted}

    def _pack(self, work: Work, chains: list[Chain]) -> list[int]:
        """Adds the tokens to the batch, and returns the indices of the rows that are wanted."""
        is_last_only = isinstance(work, Prefill) and work.on_row is None
        indices = []
        for sequence, tokens in chains:
            first_wanted = sequence.length + work.remaining - 1 if is_last_only else 0
            for position, token in enumerate(tokens, start=sequence.length):
                is_wanted = position >= first_wanted
                index = self._batch.add(token, position, sequence.seq_id, logits=is_wanted)
                if is_wanted:
                    indices.append(index)
        return indices

    def _resume(self, running: Running, rows: list[Row]) -> None:
        work = running.work
        if isinstance(work, Prefill):
            for position, row in enumerate(rows, start=work.sequence.length - len(rows)):
                if work.on_row is not None and position < len(work.tokens) - 1:
                    work.on_row(position, row)
            if work.remaining:
                if work.on_chunk is not None:
                    work.on_chunk(work.sequence.length)
                return
            rows = rows[-1:]
        running.work = running.loop.send(rows)

    def _make_more_room(self, runner: ModelRunner) -> bool:
        """Frees cells when libllama reports a full cache, though our count showed room."""
        return (
            runner.cache.trim_windows()
            or runner.prefixes.evict()
            or self._admission.preempt_newest()
        )

    @contextmanager
    def _catching(self, job: Job) -> Iterator[None]:
        """Ends the job if its generator returns or raises in the block."""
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
