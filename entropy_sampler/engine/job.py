"""One request's text so far, and the strategy that extends it."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from entropy_sampler.engine.branches import Branch
from entropy_sampler.engine.checkpoint import Checkpoint
from entropy_sampler.engine.draft import Draft
from entropy_sampler.engine.lane import Lane
from entropy_sampler.engine.lookahead import LookAhead
from entropy_sampler.engine.request import Request, check_prompt, sequences_needed
from entropy_sampler.engine.scout import Scout
from entropy_sampler.engine.work import Prefill, Round, Strategy
from entropy_sampler.errors import GenerationError
from entropy_sampler.events import (
    Candidate,
    Event,
    Finished,
    PromptProgress,
    Result,
    Stats,
    Step,
    Token,
)
from entropy_sampler.sampling.candidates import Candidates
from entropy_sampler.sampling.entropix import GoBack, measure_uncertainty
from entropy_sampler.sampling.logprobs import Scored, score_token
from entropy_sampler.sampling.noise import Noise
from entropy_sampler.sampling.pool import DeadEndError
from entropy_sampler.sampling.rows import Row, future_entropy
from entropy_sampler.sampling.search import Search, alpha_at
from entropy_sampler.sampling.selector import Offer, Selector
from entropy_sampler.settings import MAX_CANDIDATES, fresh_seed
from entropy_sampler.text.stream import TextStream
from llama_capi import Vocab

# It gets every event, or an error as the last call. It must not block, raise or call the engine.
Listener = Callable[[Event | GenerationError], None]


class Job:
    """The text lives here, so `run` can be closed at any yield and begun again."""

    def __init__(
        self,
        request: Request,
        listener: Listener,
        lane: Lane,
        scout_lane: Lane | None,
        max_length: int,
        width: int,
    ) -> None:
        vocab = lane.model.vocab
        check_prompt(request.prompt, vocab, max_length)
        settings = request.settings
        if settings.seed < 0:
            settings = replace(settings, seed=fresh_seed())
        self.request = request
        self.listener = listener
        self.stats = Stats()
        is_recurrent = any(each.model.has_recurrent_state for each in (lane, scout_lane) if each)
        self.sequences = sequences_needed(settings, width, is_recurrent)
        self.has_read_prompt = False
        self.busy_seconds = 0.0
        """Since the prefill: its own sampling, and its share by rows of the decodes."""
        self.prompt_logprobs: list[Scored] = []
        self.logprobs: list[Scored] = []
        """An entry stands before its token's event is sent. An end token has one too."""

        self._settings = settings
        self._lane = lane
        self._vocab = vocab
        self._selector = Selector(settings, vocab, reports_p=request.lists_candidates)
        self._draft = Draft(request.prompt, settings, vocab, self._selector.start)
        self.tokens = self._draft.tokens
        """The prompt and the text, with what may still be taken back."""
        self._go_back = GoBack()
        self._is_last_unjudged = False
        self._is_redraw = False
        self._look_ahead = LookAhead(lane, settings, width, max_length)
        self.scout: Scout | None = None
        if scout_lane and settings.use_scout and settings.forks:
            own = replace(self._look_ahead, lane=scout_lane)
            self.scout = Scout(own, self._look_ahead, self._draft, request.reuses_prefix)
        budget = settings.max_tokens if settings.max_tokens >= 0 else max_length
        self._final_length = min(max_length, len(self.tokens) + budget)
        self._stream = TextStream(settings.stop)
        self._stop_string: str | None = None
        self._has_ended = False
        self._end_scored: Scored | None = None
        self._texts: list[str] = []
        self._draws = 0
        self._clock = 0.0

    @property
    def reusable(self) -> Sequence[int]:
        """The tokens that a cached prefix may stand in for."""
        if self.has_read_prompt:
            return self.tokens
        return self.tokens[: self.request.scores_from] if self.request.reuses_prefix else ()

    def run(self, trunk: Branch, row: Row | None) -> Strategy[None]:
        """Goes on from `trunk`, a prefix of `tokens`. With `row`, it is all of `reusable`."""
        checkpoint = None
        try:
            row = yield from self._read(trunk, row)
            if self._settings.rewinds and self._lane.model.has_recurrent_state:
                checkpoint = Checkpoint(trunk, row, self._draft.settled)
            while not self._is_over():
                if row is None:
                    trunk, row = yield from self._wind_back(trunk, checkpoint)
                if row is None and trunk.length == len(self.tokens) - 1:
                    (row,) = yield Round([(trunk, self.tokens[-1])])
                elif row is None:
                    (row,) = yield Prefill(trunk, self.tokens, self._report_progress)
                trunk, row = yield from self._step(trunk, row)
                self._commit()
            # At most one of a request's choices is likely to be continued.
            expendable = self.request.expendable or self.request.choice > 0
            self._lane.prefixes.keep(trunk, None, expendable=expendable)
            if self.scout:
                self.scout.keep_prefix(expendable=expendable)
        finally:
            trunk.release()
            if checkpoint:
                checkpoint.release()
            if self.scout:
                self.scout.release()
        self._finish()

    def _read(self, trunk: Branch, row: Row | None) -> Strategy[Row]:
        """Decodes the prompt, or after a pause the text too."""
        started, cached, prefixes = time.perf_counter(), trunk.length, self._lane.prefixes
        if row is not None and trunk.length < len(self.tokens):
            self._score_prompt(trunk.length - 1, row)
            row = None
        if row is None:
            scores = self.request.scores_from is not None and not self.has_read_prompt
            on_row = self._score_prompt if scores else None
            stem = prefixes.stem_of(self.tokens)
            if trunk.length < len(stem) and not (scores or self.has_read_prompt):
                yield Prefill(trunk, stem, self._report_progress)
                prefixes.keep(trunk, None, expendable=self.request.expendable)
            (row,) = yield Prefill(trunk, self.tokens, self._report_progress, on_row)
        if not self.has_read_prompt:
            prefixes.keep(trunk, row, expendable=self.request.expendable)
            if self.scout and not self._is_over():
                row = row.copy()  # The writer may decode for others meanwhile.
                yield from self.scout.catch_up(partial(self._report_progress, by_scout=True))
                self.scout.keep_prefix(expendable=self.request.expendable)
            self.has_read_prompt = True
            self._clock = time.perf_counter()
            self.stats.cached_tokens, self.stats.prefill_seconds = cached, self._clock - started
        return row

    def _wind_back(
        self, trunk: Branch, checkpoint: Checkpoint | None
    ) -> Strategy[tuple[Branch, Row | None]]:
        """After a rewind the trunk runs past the text. If it cannot be cut, it is made again."""
        if self.scout:
            self.scout.follow_rewind()
        if trunk.length < len(self.tokens) or trunk.truncate(len(self.tokens) - 1):
            return trunk, None
        trunk.release()
        if checkpoint:
            return (yield from checkpoint.restart(self.tokens, self._draft.settled))
        return self._lane.prefixes.start(self.tokens)

    def _step(self, trunk: Branch, row: Row) -> Strategy[tuple[Branch, Row | None]]:
        """Adds a token, takes some back, or ends the text. Returns the next row if it is known."""
        noise = Noise(self._settings.seed, self.request.choice, self._draws)
        if (offer := self._offer(row, noise)) is None:
            return trunk, None
        candidates = offer.candidates.unless_stopping(self._selector.is_end, noise.stop_uniform)
        if candidates is None:
            ends = (t for t in offer.candidates.tokens.tolist() if t in self._vocab.end_tokens)
            self._has_ended, self._end_scored = True, self._score(row, next(ends))
            return trunk, None
        if self.request.top_logprobs is not None:
            row = row.copy()  # It has to outlive the forks' decodes.
        preceding = None
        if self.request.lists_candidates:
            preceding, _ = future_entropy(row, self._settings.top_n_future)
        alpha = alpha_at(self._settings, len(self.tokens) - len(self.request.prompt))
        search = Search(candidates, noise, self._settings, alpha)
        ending = b"".join(map(self._vocab.piece, self.tokens[-4:]))
        finder = self.scout or self._look_ahead
        fork = yield from finder.find_winner(search, candidates.tokens, trunk, ending)
        try:
            step = self._describe(offer, candidates, search, alpha, preceding)
            token, self._draws, self._is_redraw = step.token_id, self._draws + 1, False
            self.stats.gated_steps += search.is_gated
            is_kept = self._draft.append(step, self._score(row, token), offer.state_after(token))
            self._is_last_unjudged = is_kept and self._settings.go_back
            if fork is not None and is_kept:
                trunk, fork.branch = fork.branch, trunk  # Adoption.
                return trunk, fork.row
            return trunk, None
        finally:
            if fork is not None:
                fork.release()

    def _offer(self, row: Row, noise: Noise) -> Offer | None:
        """None if the text was rewound instead."""
        draft = self._draft
        allowed = draft.constraint.allowed() if draft.constraint else None
        pool = self._selector.prepare(row, allowed, draft.forbidden)
        is_unjudged, self._is_last_unjudged = self._is_last_unjudged, False
        try:
            written = len(self.tokens) - len(self.request.prompt)
            if is_unjudged and self._go_back.rejects(
                measure_uncertainty(pool.row, pool.peak), written
            ):
                draft.rewind(len(self.tokens) - 1)
                self._is_redraw = True
                return None
            heat = self._go_back.extra_temperature if self._is_redraw else 0
            return self._selector.offer(pool, self.tokens, draft.state, noise, heat)
        except DeadEndError:
            draft.back_out()
            return None

    def _score(self, row: Row, token: int) -> Scored | None:
        count = self.request.top_logprobs
        return None if count is None else score_token(row, token, count)

    def _score_prompt(self, position: int, row: Row) -> None:
        # After a pause, some are there already.
        if position + 1 - len(self.prompt_logprobs) == self.request.scores_from:
            following = self.tokens[position + 1]
            self.prompt_logprobs.append(score_token(row, following, self.request.top_logprobs or 0))

    def _is_over(self) -> bool:
        return self._has_stopped() or len(self.tokens) >= self._final_length

    def _has_stopped(self) -> bool:
        draft = self._draft
        is_complete = draft.constraint is not None and draft.constraint.is_complete
        return self._has_ended or is_complete or draft.is_stuck or self._stop_string is not None

    def _commit(self) -> None:
        """Sends the tokens that can no longer be taken back. Stop strings see only these."""
        for written in self._draft.commit(final=self._is_over()):
            piece = self._vocab.piece(written.step.token_id)
            text = self._stream.push(piece)
            self._stop_string = self._stream.stopped_by
            # A control token writes nothing, but clients list its name among their stop strings.
            if (
                not piece
                and (name := self._vocab.text(written.step.token_id)) in self._settings.stop
            ):
                self._stop_string = name or None
            self._texts.append(text)
            if written.scored is not None:
                self.logprobs.append(written.scored)
            self.listener(Token(text, written.step))
            if self._stop_string is not None:
                self._draft.drop_held()
                return
        if self._end_scored is not None:
            self.logprobs.append(self._end_scored)

    def _finish(self) -> None:
        tail = self._stream.push(b"", final=True)
        self.stats.rewinds = self._draft.rewinds
        is_stuck = self._draft.is_stuck and self._stop_string is None
        # A client takes `stop` to mean that the text fits the grammar.
        is_cut = is_stuck and self._draft.constraint and not self._draft.constraint.is_satisfied
        self.stats.seconds = time.perf_counter() - self._clock
        result = Result(
            text="".join(self._texts) + tail,
            token_ids=self.tokens[len(self.request.prompt) :].tolist(),
            prompt_token_ids=list(self.request.prompt),
            finish_reason="stop" if self._has_stopped() and not is_cut else "length",
            stop_string=self._stop_string,
            is_stuck=is_stuck,
            seed=self._settings.seed,
            settings=self._settings,
            stats=self.stats,
        )
        self.listener(Finished(tail, result))

    def _describe(
        self,
        offer: Offer,
        candidates: Candidates,
        search: Search,
        alpha: float,
        preceding: float | None,
    ) -> Step:
        listed = (
            _list_candidates(candidates, search, self._vocab)
            if self.request.lists_candidates
            else ()
        )
        entropy, varentropy = offer.uncertainty or (None, None)
        mode = offer.state.entropix.mode if offer.state.entropix else None
        return Step(
            token_id=candidates.tokens.item(search.winner),
            alpha=alpha,
            candidates=listed,
            entropy=entropy,
            varentropy=varentropy,
            mode=mode,
            plain_token_id=candidates.tokens.item(search.plain_winner),
            is_gated=search.is_gated,
            preceding_entropy=preceding,
        )

    def _report_progress(self, read: int, *, by_scout: bool = False) -> None:
        if not self.has_read_prompt:
            length, readers = len(self.tokens), 2 if self.scout else 1
            self.listener(PromptProgress(read + by_scout * length, readers * length))


def _list_candidates(candidates: Candidates, search: Search, vocab: Vocab) -> tuple[Candidate, ...]:
    assert candidates.log_p is not None
    shown = list(range(min(len(candidates), MAX_CANDIDATES)))
    if search.winner >= len(shown):
        shown.append(search.winner)
    tokens, log_p = map(candidates.tokens.item, shown), map(candidates.log_p.item, shown)
    return tuple(
        Candidate(token, vocab.text(token), math.exp(value), search.entropies.get(index))
        for index, token, value in zip(shown, tokens, log_p, strict=True)
    )
