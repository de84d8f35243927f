"""The generation loop of one request: sync, propose, append, commit."""

import time
from dataclasses import replace
from functools import partial

from entropy_sampler.engine.cursor import Cursor
from entropy_sampler.engine.decoder import Append, BackOut, Decoder, End, Proposal, Redraw
from entropy_sampler.engine.lane import Lane
from entropy_sampler.engine.lookahead import LookAhead
from entropy_sampler.engine.output import Listener, Output
from entropy_sampler.engine.request import Request, check_prompt, sequences_needed
from entropy_sampler.engine.scout import ScoutedLookAhead
from entropy_sampler.engine.transcript import Transcript
from entropy_sampler.engine.work import Decoding
from entropy_sampler.events import PromptProgress, Stats
from entropy_sampler.sampling.selector import Selector
from entropy_sampler.settings import fresh_seed


class Job:
    """One generation request.

    Its tokens outlive `run()`, so the scheduler can free its KV cache and resume it later.
    `lanes` has the writer's lane, and then the scout's if there is one.
    """

    def __init__(
        self, request: Request, listener: Listener, lanes: list[Lane], max_length: int, width: int
    ) -> None:
        vocab, settings = lanes[0].model.vocab, request.settings
        check_prompt(request.prompt, vocab, max_length)
        if settings.seed < 0:
            settings = replace(settings, seed=fresh_seed())
        self.request = request = replace(request, settings=settings)
        self.stats = Stats()
        self.output = Output(request, vocab, listener)
        self.has_read_prompt = False
        self.busy_seconds = 0.0
        """The time since the prefill in its own sampling, and its share by rows of the decodes."""

        selector = Selector(settings, vocab, reports_p=request.lists_candidates)
        self.transcript = Transcript(request.prompt, settings, vocab, selector.start)
        self.cursors = _cursors(request, lanes, self.transcript)
        self.writer = self.cursors[0]
        self.sequences = sequences_needed(
            settings, width, any(cursor.takes_snapshots for cursor in self.cursors)
        )
        exact, *scouts = (LookAhead(cursor, settings, width, max_length) for cursor in self.cursors)
        look_ahead = ScoutedLookAhead(scouts[0], exact) if scouts else exact
        self.decoder = Decoder(request, vocab, self.transcript, selector, look_ahead)
        self._max_length = max_length
        self._end: End | None = None
        self._clock = 0.0

    def run(self) -> Decoding[None]:
        """Writes the text from where it stands. It may be closed at any yield, and run again."""
        try:
            if not self.has_read_prompt:
                yield from self._read_prompt()
            while not self._is_over():
                yield from self.writer.sync()
                self._apply((yield from self.decoder.propose(self.writer.row)))
                self._commit()
            # At most one of a request's choices is likely to be continued.
            for cursor in self.cursors:
                cursor.keep(expendable=self.request.expendable or self.request.choice > 0)
        finally:
            for cursor in self.cursors:
                cursor.close()
        self._finish()

    def _read_prompt(self) -> Decoding[None]:
        started, request, cached = time.perf_counter(), self.request, self.writer.cached_tokens
        scores = None if request.scores_from is None else self.output.score_prompt
        for number, cursor in enumerate(self.cursors[: 1 if self._is_over() else None]):
            yield from cursor.read_prompt(
                partial(self._report_progress, number),
                scores if cursor is self.writer else None,
                expendable=request.expendable,
            )
        self.has_read_prompt = True
        self._clock = time.perf_counter()
        self.stats.cached_tokens, self.stats.prefill_seconds = cached, self._clock - started

    def _report_progress(self, readers_done: int, read: int) -> None:
        length = len(self.request.prompt)
        self.output.send(PromptProgress(readers_done * length + read, len(self.cursors) * length))

    def _apply(self, proposal: Proposal) -> None:
        match proposal:
            case Append(written, forks):
                self.stats.gated_steps += written.step.is_gated
                is_kept = False
                try:
                    is_kept = self.transcript.append(written)
                finally:
                    for fork in forks:
                        (fork.adopt if is_kept else fork.release)()
            case End():
                self._end = proposal
            case Redraw():
                self.transcript.rewind(1)
            case BackOut():
                self.transcript.back_out()

    def _commit(self) -> None:
        """Sends the tokens that can no longer be taken back. Stop strings see only these."""
        for written in self.transcript.commit(final=self._is_over()):
            self.output.write(written)
            if self.output.stop_string is not None:
                return

    def _is_over(self) -> bool:
        transcript = self.transcript
        is_full = len(transcript.tokens) >= self._max_length
        return (
            self._has_stopped()
            or is_full
            or 0 <= self.request.settings.max_tokens <= transcript.written
        )

    def _has_stopped(self) -> bool:
        transcript = self.transcript
        is_complete = transcript.constraint is not None and transcript.constraint.is_complete
        has_ended = self._end is not None or self.output.stop_string is not None
        return has_ended or is_complete or transcript.is_stuck

    def _finish(self) -> None:
        transcript = self.transcript
        self.stats.rewinds = transcript.rewinds
        self.stats.seconds = time.perf_counter() - self._clock
        is_stuck = transcript.is_stuck and self.output.stop_string is None
        # A client takes `stop` to mean that the text fits the grammar.
        is_cut = is_stuck and transcript.constraint and not transcript.constraint.is_satisfied
        self.output.finish(
            "stop" if self._has_stopped() and not is_cut else "length",
            self.stats,
            self._end.scored if self._end else None,
            is_stuck=is_stuck,
        )


def _cursors(request: Request, lanes: list[Lane], transcript: Transcript) -> list[Cursor]:
    """The writer's cursor, and then the scout's if this request uses a scout."""
    reusable = request.scores_from if request.reuses_prefix else 0
    cursors = [Cursor(lanes[0], transcript, reusable=reusable, is_writer=True)]
    if len(lanes) > 1 and request.settings.use_scout and request.settings.forks:
        reusable = None if request.reuses_prefix else 0
        cursors.append(Cursor(lanes[1], transcript, reusable=reusable, is_writer=False))
    return cursors
