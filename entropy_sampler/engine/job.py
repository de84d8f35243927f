"""The generation loop of one request: sync, propose, append, commit."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from entropy_sampler.engine.cursor import Cursor
from entropy_sampler.engine.decoder import Append, BackOut, Decoder, End, Proposal, Redraw
from entropy_sampler.engine.drafting import Drafter
from entropy_sampler.engine.guessers import DraftModel
from entropy_sampler.engine.joins import SCORED_TOKENS, Joins
from entropy_sampler.engine.lane import Lanes
from entropy_sampler.engine.lookahead import LookAhead
from entropy_sampler.engine.output import Listener, Output
from entropy_sampler.engine.request import (
    Limits,
    Request,
    check_prompt,
    sequences_needed,
    unused_settings,
)
from entropy_sampler.engine.scout import ScoutedLookAhead
from entropy_sampler.engine.steering import Steering
from entropy_sampler.engine.transcript import Transcript
from entropy_sampler.engine.window import Window
from entropy_sampler.engine.work import Decoding, alongside
from entropy_sampler.errors import PromptTooLongError
from entropy_sampler.events import FinishCause, PromptProgress, Stats
from entropy_sampler.profiles import Profile
from entropy_sampler.sampling.cliches import ClicheFilter
from entropy_sampler.sampling.editor import Editor
from entropy_sampler.sampling.loops import LoopGuard
from entropy_sampler.sampling.selector import Selector
from entropy_sampler.settings import fresh_seed
from llama_capi import Vocab


class Job:
    """One generation request.

    Its tokens outlive `run()`, so the scheduler can free its KV cache and resume it later.
    `profile` is called only if the settings use it.
    """

    def __init__(
        self,
        request: Request,
        listener: Listener,
        lanes: Lanes,
        limits: Limits,
        width: int,
        profile: Callable[[], Profile],
    ) -> None:
        vocab, settings, max_length = lanes.writer.model.vocab, request.settings, limits.max_length
        check_prompt(request.prompt, vocab, max_length)
        if settings.seed < 0:
            settings = replace(settings, seed=fresh_seed())
        self.request = request = replace(request, settings=settings)
        self.stats = Stats(dropped_tokens=request.framing.dropped)
        self.output = Output(request, vocab, listener)
        self.has_read_prompt = False
        self.busy_seconds = 0.0
        """The time since the prefill in its own sampling, and its share by rows of the decodes."""

        selector = Selector(settings, vocab, reports_p=request.lists_candidates)
        editor = _editor(request, vocab, profile)
        self.transcript = Transcript(
            request.prompt, settings, vocab, selector.start, request.framing, editor
        )
        self.writer, scout = _cursors(request, lanes, self.transcript)
        self._steering = Steering(request, lanes.writer, self.transcript, max_length)
        suffix = request.framing.suffix
        self._joins = Joins(request, self.transcript, self.writer, max_length) if suffix else None
        size = self._window_size(max_length, width)
        self._drafter = self._open_drafter(lanes, limits.most_guesses, size)
        self.output.warnings = unused_settings(request, limits)
        model = self._drafter and self._drafter.model
        self.cursors = [each for each in (self.writer, scout, model and model.cursor) if each]
        # A join's fork is over before look-ahead begins, so the two can use the same id.
        self.sequences = bool(suffix and not settings.forks) + sequences_needed(
            settings, width, any(cursor.takes_snapshots for cursor in self.cursors)
        )
        look_ahead: LookAhead | ScoutedLookAhead
        look_ahead = LookAhead(self.writer, settings, width, max_length, self._drafter)
        if scout:
            look_ahead = ScoutedLookAhead(LookAhead(scout, settings, width, max_length), look_ahead)
        self.decoder = Decoder(
            request, vocab, self.transcript, selector, look_ahead, self._steering
        )
        # A draft model must not decide how far the window moves, since that changes the text.
        can_shift = all(each.lane.context.can_shift for each in (self.writer, scout) if each)
        self._window = Window(request, self.transcript, self.cursors, size, can_shift=can_shift)
        if self._steering.contrasts and not self._window.can_go_on:
            cure = (
                "The contrasts take the rest. Use fewer, raise --ctx-size or give --context-shift."
            )
            raise PromptTooLongError(f"{len(request.prompt)} + 1", size, cure)
        self._end: End | None = None
        self._clock = 0.0

    @property
    def needs_costs(self) -> bool:
        """Whether it plans its rounds by what they cost."""
        settings = self.request.settings
        return self._drafter is not None or (settings.forks and not settings.fork_width)

    @property
    def writing_seconds(self) -> float:
        """The time since the prefill, up to now or to the text's end."""
        return self.stats.seconds or (time.perf_counter() - self._clock) * self.has_read_prompt

    def run(self) -> Decoding[None]:
        """Writes the text from where it stands. It may be closed at any yield, and run again."""
        try:
            if not self.has_read_prompt:
                yield from self._read_prompt()
            while True:
                if self._joins:
                    yield from self._joins.score_here(is_last=self._end is not None)
                if cause := self._commit():
                    break
                self.stats.dropped_tokens += self._window.make_room()
                syncs = [contrast.sync(self.writer) for contrast in self._steering.active_contrasts]
                guess = self._drafter.guess_after_text if self._drafter else None
                yield from alongside(self.writer.sync(guess), syncs, finishes_others=True)
                attention = self.writer.attention
                self._apply((yield from self.decoder.propose(self.writer.row, attention)))
            # At most one of a request's choices is likely to be continued.
            for cursor in self.cursors:
                cursor.keep(expendable=self.request.expendable or self.request.choice > 0)
        finally:
            for cursor in self.cursors:
                cursor.close()
            for contrast in self._steering.contrasts:
                contrast.close()
        self._finish(cause)

    def _window_size(self, max_length: int, width: int) -> int:
        """The most tokens that the text may hold, once a suffix and contrasts have their cells."""
        size = self._joins.max_length if self._joins else max_length
        if contrast_cells := sum(contrast.cells for contrast in self._steering.contrasts):
            settings, depth = self.request.settings, self.request.settings.word_depth
            fork_cells = max(SCORED_TOKENS, width * (1 + depth) + 2 * depth * settings.forks)
            size = min(size, self.writer.lane.context.n_ctx - fork_cells - contrast_cells)
        return size

    def _open_drafter(self, lanes: Lanes, most: int, size: int) -> Drafter | None:
        """A contrast needs a decode for every token, which leaves a draft nothing to save."""
        request, transcript, settings = self.request, self.transcript, self.request.settings
        if not (most and self.writer.runs_ahead and settings.max_tokens):
            return None
        if settings.contrasts or settings.reads_attention:
            return None
        vocab = lanes.writer.model.vocab
        model = DraftModel(lanes.draft, request, transcript, vocab) if lanes.draft else None
        limits = {"most": most, "longest": size, "max_tokens": settings.max_tokens}
        return Drafter(lanes.writer, model, transcript, self.stats, **limits)

    def _read_prompt(self) -> Decoding[None]:
        started, request, cached = time.perf_counter(), self.request, self.writer.cached_tokens
        scores = None if request.scores_from is None else self.output.score_prompt
        readers = self.cursors[: 1 if self._cause_to_end() else None]
        if (drafter := self._drafter) and drafter.model and not drafter.is_model_worth_it():
            readers = [cursor for cursor in readers if cursor is not drafter.model.cursor]
        for number, cursor in enumerate(readers):
            yield from cursor.read_prompt(
                partial(self._report_progress, number, len(readers)),
                scores if cursor is self.writer else None,
                expendable=request.expendable,
            )
        self.has_read_prompt = True
        self._clock = time.perf_counter()
        self.stats.cached_tokens, self.stats.prefill_seconds = cached, self._clock - started

    def _report_progress(self, readers_done: int, readers: int, read: int) -> None:
        length = len(self.request.prompt)
        self.output.send(PromptProgress(readers_done * length + read, readers * length))

    def _apply(self, proposal: Proposal) -> None:
        match proposal:
            case Append(written, forks):
                self.stats.gated_steps += written.step.is_gated
                self._steering.record(written.step.token_id)
                is_kept = False
                try:
                    is_kept = self.transcript.append(written)
                finally:
                    for fork in forks:
                        (fork.adopt if is_kept else fork.release)()
                if self._drafter:
                    self._drafter.observe(written.step.token_id, is_kept=is_kept)
            case End():
                self._end = proposal
            case Redraw():
                self.transcript.rewind(1)
            case BackOut():
                self.transcript.back_out()

    def _commit(self) -> FinishCause | None:
        """Sends the tokens that can no longer be taken back. If the text is over, it says why."""
        cause, joins = self._cause_to_end(), self._joins
        has_join = joins is not None and joins.has_join
        if cause in ("end", "max_tokens") and not has_join and self.transcript.revise_ending():
            cause = self._end = None
        if cause and joins and has_join:
            if joins.tokens_since_best:
                self.transcript.remove(joins.tokens_since_best)
                self._end = None
            cause = "end"
        hold = joins.tokens_since_best if joins else 0
        for written in self.transcript.commit(final=cause is not None, hold=hold):
            self.output.write(written)
            if self.output.stop_string is not None:
                return "stop_string"
        return cause

    def _cause_to_end(self) -> FinishCause | None:
        transcript = self.transcript
        if transcript.is_stuck:
            return "stuck"
        if self._end or (self._joins and self._joins.has_waited_enough):
            return "end"
        if transcript.constraint and transcript.constraint.is_complete:
            return "grammar"
        if 0 <= self.request.settings.max_tokens <= transcript.new_tokens:
            return "max_tokens"
        return None if self._window.can_go_on else "context"

    def _finish(self, cause: FinishCause) -> None:
        constraint = self.transcript.constraint
        self.stats.rewinds = self.transcript.rewinds
        self.stats.seconds = time.perf_counter() - self._clock
        # A client takes `stop` to mean that the text fits the grammar.
        is_unfit = cause == "stuck" and constraint and not constraint.is_satisfied
        self.output.finish(
            "length" if is_unfit or cause in ("max_tokens", "context") else "stop",
            cause,
            self.stats,
            self._end.scored if self._end else None,
        )


def _editor(request: Request, vocab: Vocab, profile: Callable[[], Profile]) -> Editor | None:
    settings, prompt, guard, cliches = request.settings, request.prompt, None, None
    if settings.guards_loops and request.scores_from is None:
        guard = LoopGuard(prompt, vocab, is_chat=request.framing.is_chat)
    if settings.profile_strength:
        seed = f"{settings.seed}:{request.choice}"
        cliches = ClicheFilter(profile(), settings.profile_strength, prompt, vocab, seed)
    return Editor(vocab, guard, cliches) if guard or cliches else None


def _cursors(
    request: Request, lanes: Lanes, transcript: Transcript
) -> tuple[Cursor, Cursor | None]:
    """The writer's cursor, and the scout's if this request uses a scout."""
    settings, reuses = request.settings, request.reuses_prefix
    shortest_run = settings.n_cache_reuse if request.scores_from is None else 0
    reusable = request.scores_from if reuses else 0
    # Joins need every cell that is left. Siblings steer by each other, and so must keep in step.
    runs_ahead = not (request.framing.suffix or (settings.divergence and request.siblings))
    cursor = partial(
        Cursor,
        transcript=transcript,
        shortest_run=shortest_run,
        salt=request.cache_salt,
        runs_ahead=runs_ahead,
    )
    writer = cursor(
        lanes.writer, reusable=reusable, is_writer=True, reads_attention=settings.reads_attention
    )
    if not (lanes.scout and settings.use_scout and settings.forks):
        return writer, None
    reusable = None if reuses else 0
    return writer, cursor(lanes.scout, reusable=reusable, is_writer=False, keeps_row=False)
