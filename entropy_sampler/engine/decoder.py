"""Draws the next token. The result is a proposal, which the job applies to the transcript."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from entropy_sampler.config.stages import MAX_CANDIDATES
from entropy_sampler.engine.lookahead import Fork, LookAhead
from entropy_sampler.engine.request import Request
from entropy_sampler.engine.steering import Steering
from entropy_sampler.engine.transcript import GeneratedToken, Transcript
from entropy_sampler.engine.work import Decoding
from entropy_sampler.events import Attention, Candidate, Step
from entropy_sampler.sampling.entropix import GoBack, measure_uncertainty
from entropy_sampler.sampling.futures import future_score
from entropy_sampler.sampling.logprobs import TokenLogprob, score_token
from entropy_sampler.sampling.noise import Noise
from entropy_sampler.sampling.pool import DeadEndError, Pool
from entropy_sampler.sampling.rows import Row
from entropy_sampler.sampling.search import Search, alpha_at
from entropy_sampler.sampling.selector import Selection, Selector
from llama_capi import Vocab


@dataclass(frozen=True, slots=True)
class Append:
    """Add this token. If look-ahead has decoded it in a fork, the job adopts or releases that."""

    generated: GeneratedToken
    fork: Fork | None


@dataclass(frozen=True, slots=True)
class End:
    """The model ends the completion here."""

    scored: TokenLogprob | None


class Redraw:
    """Entropix's `go_back` rejected the last token: rewind it and draw again."""


class BackOut:
    """No token may come next: rewind the last one and forbid it there."""


Proposal = Append | End | Redraw | BackOut


@dataclass(eq=False)
class Decoder:
    """Runs the sampler chain on a row of logits, and picks among the candidates by look-ahead."""

    request: Request
    vocab: Vocab
    transcript: Transcript
    selector: Selector
    look_ahead: LookAhead
    steering: Steering

    def __post_init__(self) -> None:
        self._score = future_score(self.request.settings, self.vocab, self.request.future_score)
        self._go_back = GoBack()
        self._judged_draw = 0
        self._rejected_draw = -1

    def propose(self, row: Row, attention: Attention | None) -> Decoding[Proposal]:
        """`row` has the target model's logits for the next token."""
        transcript = self.transcript
        selector = self._plain_selector if transcript.is_plain else self.selector
        if transcript.unhealed:
            selector = self._healing_selector(selector)
        settings = selector.settings
        noise = Noise(settings.seed, self.request.choice, transcript.draws)
        pool = selector.prepare(
            row, transcript.allowed(), transcript.forbidden, self.steering.penalties()
        )
        try:
            if settings.go_back and self._rejects_last_token(pool):
                return Redraw()
            is_redraw = self._rejected_draw == transcript.draws
            extra_temperature = self._go_back.extra_temperature if is_redraw else 0
            selection = selector.select(
                pool, transcript.tokens, transcript.state, noise, extra_temperature, attention
            )
        except DeadEndError:
            return BackOut()

        candidates = selection.candidates.unless_stopping(selector.is_end, noise.stop_uniform)
        if candidates is None:
            ends = (t for t in selection.candidates.tokens.tolist() if t in self.vocab.end_tokens)
            return End(self._logprobs(row, next(ends)))
        preceding = None
        if self.request.lists_candidates:
            preceding = self._score.measure(row, transcript.tokens[-1:], transcript.tokens[:-1])
        alpha = alpha_at(settings, transcript.generated)
        search = Search(self.steering.steer(candidates, row), noise, settings, alpha, self._score)
        # The other choices draw while this one waits for look-ahead, so record its likely token.
        self.steering.record(candidates.tokens.item(search.winner))
        fork = yield from self.look_ahead.find_winner(search)
        try:
            step = self._describe(selection, search, alpha, preceding, attention)
            token = step.token_id
            piece = transcript.piece_of(token)
            scored, state = self._logprobs(row, token), selection.state_after(token)
            return Append(GeneratedToken(step, piece, scored, state), fork)
        except BaseException:
            if fork:
                fork.release()
            raise

    @cached_property
    def _plain_selector(self) -> Selector:
        settings = self.request.settings.without_look_ahead()
        return Selector(settings, self.vocab, reports_p=self.request.lists_candidates)

    def _healing_selector(self, selector: Selector) -> Selector:
        """`logit_bias` is for new text, so it spares the tokens that only restore the prompt."""
        biases, unhealed = selector.settings.logit_bias, self.transcript.unhealed
        pieces = {token: self.vocab.piece(token) for token in biases}
        spared = {token for token, piece in pieces.items() if piece and unhealed.startswith(piece)}
        if not spared or unhealed == b" ":
            return selector
        others = {token: bias for token, bias in biases.items() if token not in spared}
        return Selector(replace(selector.settings, logit_bias=others), self.vocab)

    def _rejects_last_token(self, pool: Pool) -> bool:
        """Judges each token once, by the row that follows it."""
        transcript = self.transcript
        if not transcript.ends_in_last_draw or self._judged_draw == transcript.draws:
            return False
        self._judged_draw = transcript.draws
        if self._go_back.rejects(measure_uncertainty(pool.row, pool.peak), transcript.generated):
            self._rejected_draw = transcript.draws
        return self._rejected_draw == transcript.draws

    def _logprobs(self, row: Row, token: int) -> TokenLogprob | None:
        count, unhealed = self.request.top_logprobs, self.transcript.unhealed
        if count is None:
            return None
        if unhealed:  # These are probabilities given the whole prompt, as it was sent.
            row = np.where(self.transcript.healing_mask(), row, np.float32(-np.inf))
        return score_token(row, token, count, unhealed)

    def _describe(
        self,
        selection: Selection,
        search: Search,
        alpha: float,
        preceding: float | None,
        attention: Attention | None,
    ) -> Step:
        entropy, varentropy = selection.uncertainty or (None, None)
        return Step(
            token_id=search.candidates.tokens.item(search.winner),
            alpha=alpha,
            candidates=self._list_candidates(search) if self.request.lists_candidates else (),
            entropy=entropy,
            varentropy=varentropy,
            mode=selection.state.entropix.mode if selection.state.entropix else None,
            plain_token_id=search.candidates.tokens.item(search.plain_winner),
            is_gated=search.is_gated,
            preceding_entropy=preceding,
            attention=attention,
        )

    def _list_candidates(self, search: Search) -> tuple[Candidate, ...]:
        candidates = search.candidates
        assert candidates.log_p is not None
        shown = list(range(min(len(candidates), MAX_CANDIDATES)))
        if search.winner >= len(shown):
            shown.append(search.winner)
        tokens, log_p, chances = candidates.tokens, candidates.log_p, candidates.chances()
        text, unhealed = self.vocab.text, self.transcript.unhealed.decode(errors="replace")
        return tuple(
            Candidate(
                id=tokens.item(index),
                text=text(tokens.item(index)).removeprefix(unhealed),
                p=math.exp(log_p.item(index)),
                future_entropy=search.measured.get(index),
                post_sampling_p=chances.item(index),
            )
            for index in shown
        )
