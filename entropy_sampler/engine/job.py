"""The generation loop of one request."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from entropy_sampler.chat.reasoning import FORMATS
from entropy_sampler.config.settings import fresh_seed
from entropy_sampler.engine.context_shift import ContextShift
from entropy_sampler.engine.contrast import Contrast
from entropy_sampler.engine.cursor import Cursor
from entropy_sampler.engine.decoder import Append, BackOut, Decoder, End, Proposal, Redraw
from entropy_sampler.engine.drafting import Drafter
from entropy_sampler.engine.joins import Joins
from entropy_sampler.engine.lookahead import LookAhead
from entropy_sampler.engine.model_runner import ModelRunner
from entropy_sampler.engine.output import Listener, Output
from entropy_sampler.engine.plan import Plan
from entropy_sampler.engine.request import Request
from entropy_sampler.engine.steering import Steering
from entropy_sampler.engine.transcript import Transcript
from entropy_sampler.engine.work import Decoding, batched
from entropy_sampler.events import FinishCause, PromptProgress, Stats
from entropy_sampler.sampling.backtracking import Backtracker
from entropy_sampler.sampling.cliches import ClicheFilter
from entropy_sampler.sampling.loops import LoopGuard
from entropy_sampler.sampling.selector import Selector
from entropy_sampler.text.profile import Profile
from llama_capi import Vocab


class Job:
    """A request in progress, with the components that its plan needs.

    Its tokens outlive `run()`, so the scheduler can preempt it and resume it later. `profile` is
    called only if the settings use it.
    """

    def __init__(
        self,
        request: Request,
        plan: Plan,
        listener: Listener,
        target: ModelRunner,
        draft: ModelRunner | None,
        profile: Callable[[], Profile],
    ) -> None:
        vocab, settings = target.model.vocab, request.settings
        if settings.seed < 0:
            settings = replace(settings, seed=fresh_seed())
        self.request = request = replace(request, settings=settings)
        self.plan = plan
        self.stats = Stats(dropped_tokens=request.layout.dropped)
        self.output = Output(request, vocab, listener, plan.warnings)
        self.is_prefilled = False
        self.busy_seconds = 0.0
        """Since the prefill: the time in its own sampling, and its share of each decode."""

        selector = Selector(settings, vocab, reports_p=request.lists_candidates)
        backtracker = _backtracker(request, plan, vocab, profile)
        self.transcript = transcript = Transcript(
            request.prompt, settings, vocab, selector.start, request.layout, backtracker
        )
        self.cursor = cursor = Cursor(
            target,
            transcript,
            reusable=request.scores_from if request.reuses_prefix else 0,
            min_cache_reuse=plan.min_cache_reuse,
            salt=request.cache_salt,
            runs_ahead=plan.runs_ahead,
            reads_attention=settings.reads_attention,
        )
        contrasts = [Contrast(each, cursor, transcript) for each in plan.contrasts]
        self._steering = Steering(request, vocab, transcript, contrasts)
        self._joins = None
        if plan.suffix_tokens:
            self._joins = Joins(request, transcript, cursor, plan.suffix_tokens)
        self._drafter = None
        self._cursors = [cursor]
        if plan.max_draft_tokens:
            self._drafter = Drafter(request, plan, target, draft, transcript, self.stats)
            self._cursors += [self._drafter.model.cursor] if self._drafter.model else []
        look_ahead = LookAhead(cursor, transcript, settings, plan, self._steering, self._drafter)
        self._decoder = Decoder(request, vocab, transcript, selector, look_ahead, self._steering)
        self._context_shift = ContextShift(request, plan, transcript, self._cursors)
        self._end: End | None = None
        self._clock = 0.0

    @property
    def generation_seconds(self) -> float:
        """The time since the prefill, up to now or to the completion's end."""
        return self.stats.seconds or (time.perf_counter() - self._clock if self.is_prefilled else 0)

    def run(self) -> Decoding[None]:
        """Generates from the current position. It may be closed at any yield, and run again."""
        try:
            if not self.is_prefilled:
                yield from self._prefill()
            while True:
                if self._joins:
                    yield from self._joins.score_here(is_last=self._end is not None)
                if cause := self._commit():
                    break
                self.stats.dropped_tokens += self._context_shift.make_room()
                yield from self._decode_new_tokens()
                proposal = yield from self._decoder.propose(self.cursor.row, self.cursor.attention)
                self._apply(proposal)
            # At most one of a prompt's choices is likely to be continued.
            for cursor in self._cursors:
                cursor.cache_prefix(expendable=self.request.expendable or self.request.choice > 0)
        finally:
            for cursor in self._cursors:
                cursor.close()
            for contrast in self._steering.contrasts:
                contrast.close()
        self._finish(cause)

    def _prefill(self) -> Decoding[None]:
        started, request, cached = time.perf_counter(), self.request, self.cursor.cached_tokens
        score_prompt = None if request.scores_from is None else self.output.score_prompt
        uses_draft_model = self._drafter and self._drafter.is_model_worth_prefilling()
        cursors = self._cursors if uses_draft_model and not self._finish_cause() else [self.cursor]
        for number, cursor in enumerate(cursors):
            yield from cursor.prefill(
                partial(self._report_progress, number, len(cursors)),
                score_prompt if cursor is self.cursor else None,
                expendable=request.expendable,
            )
        self.is_prefilled = True
        self._clock = time.perf_counter()
        self.stats.cached_tokens, self.stats.prefill_seconds = cached, self._clock - started

    def _report_progress(self, models_done: int, models: int, position: int) -> None:
        length = len(self.request.prompt)
        self.output.send(PromptProgress(models_done * length + position, models * length))

    def _decode_new_tokens(self) -> Decoding[None]:
        """Gets the next logits for the main sequence and each contrast. All decode one draft."""
        draft: list[int] = []
        if self._drafter and self.cursor.align() == 1:
            draft = yield from self._drafter.propose(self._drafter.best_source(), 1)
        contrasts = [contrast.sync(draft) for contrast in self._steering.active_contrasts]
        yield from batched([*contrasts, self.cursor.sync(draft)])

    def _apply(self, proposal: Proposal) -> None:
        match proposal:
            case Append(generated, fork):
                self.stats.gated_steps += generated.step.is_gated
                self._steering.record(generated.step.token_id)
                is_kept = False
                try:
                    is_kept = self.transcript.append(generated)
                finally:
                    if fork:
                        (fork.adopt if is_kept else fork.release)()
                if self._drafter:
                    self._drafter.observe(generated.step.token_id, is_kept=is_kept)
            case End():
                self._end = proposal
            case Redraw():
                self.transcript.rewind(1)
            case BackOut():
                self.transcript.back_out()

    def _commit(self) -> FinishCause | None:
        """Sends the tokens that can no longer be rewound. Returns the finish cause, if any."""
        cause, joins = self._finish_cause(), self._joins
        has_join = joins is not None and joins.has_join
        if cause in ("end", "max_tokens") and not has_join and self.transcript.revise_ending():
            cause = self._end = None
        if cause and joins and has_join:
            if joins.tokens_since_best:
                self.transcript.remove(joins.tokens_since_best)
                self._end = None
            cause = "end"
        hold = joins.tokens_since_best if joins else 0
        for generated in self.transcript.commit(final=cause is not None, hold=hold):
            self.output.write(generated)
            if self.output.stop_string is not None:
                return "stop_string"
        return cause

    def _finish_cause(self) -> FinishCause | None:
        transcript = self.transcript
        if transcript.is_stuck:
            return "stuck"
        if self._end or (self._joins and self._joins.has_waited_enough):
            return "end"
        if transcript.constraint and transcript.constraint.is_complete:
            return "grammar"
        if 0 <= self.request.settings.max_tokens <= transcript.new_tokens:
            return "max_tokens"
        return None if self._context_shift.has_room else "context"

    def _finish(self, cause: FinishCause) -> None:
        constraint = self.transcript.constraint
        self.stats.rewinds = self.transcript.rewinds
        self.stats.seconds = time.perf_counter() - self._clock
        # A client takes `stop` to mean that the text fits the grammar.
        breaks_grammar = cause == "stuck" and constraint and not constraint.is_satisfied
        self.output.finish(
            "length" if breaks_grammar or cause in ("max_tokens", "context") else "stop",
            cause,
            self.stats,
            self._end.scored if self._end else None,
        )


def _backtracker(
    request: Request, plan: Plan, vocab: Vocab, profile: Callable[[], Profile]
) -> Backtracker | None:
    settings, prompt, guard, cliches = request.settings, request.prompt, None, None
    if plan.guards_loops:
        reasoning_ends = tuple(tags.closing.encode() for tags in FORMATS)
        guard = LoopGuard(prompt, vocab, reasoning_ends, is_chat=request.layout.is_chat)
    if settings.profile_strength:
        seed = f"{settings.seed}:{request.choice}"
        cliches = ClicheFilter(profile(), settings.profile_strength, prompt, vocab, seed)
    return Backtracker(vocab, guard, cliches) if guard or cliches else None
