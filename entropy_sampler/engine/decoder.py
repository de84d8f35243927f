"""Finds what should come next in a transcript. It proposes that, and the job applies it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from entropy_sampler.config.settings import MAX_CANDIDATES
from entropy_sampler.engine.lookahead import Fork, LookAhead
from entropy_sampler.engine.request import Request
from entropy_sampler.engine.steering import Steering
from entropy_sampler.engine.transcript import GeneratedToken, Transcript
from entropy_sampler.engine.work import Decoding
from entropy_sampler.events import Attention, Candidate, Step
from entropy_sampler.sampling.entropix import GoBack, measure_uncertainty
from entropy_sampler.sampling.futures import entropy_score, own_score
from entropy_sampler.sampling.logprobs import Scored, score_token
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
    """The model ends the text here."""

    scored: Scored | None


class Redraw:
    """The last token left the model lost, so take it back and draw again."""


class BackOut:
    """No token may come next, so take the last one back and forbid it there."""


Proposal = Append | End | Redraw | BackOut


class Decoder:
    """It runs the chain of stages on a row, and draws from what is left through `look_ahead`."""

    def __init__(
        self,
        request: Request,
        vocab: Vocab,
        transcript: Transcript,
        selector: Selector,
        look_ahead: LookAhead,
        steering: Steering,
    ) -> None:
        self._look_ahead = look_ahead
        self._request = request
        self._vocab = vocab
        self._transcript = transcript
        self._selector = selector
        self._steering = steering
        function, settings = request.future_score, request.settings
        self._score = entropy_score(settings) if function is None else own_score(function, settings)
        self._go_back = GoBack()
        self._judged_draw = 0
        self._rejected_draw = -1

    def propose(self, row: Row, attention: Attention | None) -> Decoding[Proposal]:
        """`row` has the writer's logits for the next token, and `attention` is what made them."""
        transcript = self._transcript
        selector = self._plain_selector if transcript.is_plain else self._selector
        if transcript.owed:
            selector = self._healing_selector(selector)
        settings = selector.settings
        noise = Noise(settings.seed, self._request.choice, transcript.draws)
        pool = selector.prepare(
            row, transcript.allowed(), transcript.forbidden, self._steering.penalties()
        )
        try:
            if settings.go_back and self._rejects_last_token(pool):
                return Redraw()
            heat = self._go_back.extra_temperature if self._rejected_draw == transcript.draws else 0
            offer = selector.offer(
                pool, transcript.tokens, transcript.state, noise, heat, attention
            )
        except DeadEndError:
            return BackOut()

        candidates = offer.candidates.unless_stopping(selector.is_end, noise.stop_uniform)
        if candidates is None:
            ends = (t for t in offer.candidates.tokens.tolist() if t in self._vocab.end_tokens)
            return End(self._logprobs(row, next(ends)))
        preceding = self._score.measure(row) if self._request.lists_candidates else None
        alpha = alpha_at(settings, transcript.generated)
        search = Search(self._steering.steer(candidates, row), noise, settings, alpha, self._score)
        # The other texts draw while this one waits for its look-ahead, so they are told now.
        self._steering.record(candidates.tokens.item(search.winner))
        fork = yield from self._look_ahead.find_winner(search)
        try:
            step = self._describe(offer, search, alpha, preceding, attention)
            token = step.token_id
            piece = transcript.piece_of(token)
            scored, state = self._logprobs(row, token), offer.state_after(token)
            return Append(GeneratedToken(step, piece, scored, state), fork)
        except BaseException:
            if fork:
                fork.release()
            raise

    @cached_property
    def _plain_selector(self) -> Selector:
        settings = self._request.settings.without_look_ahead()
        return Selector(settings, self._vocab, reports_p=self._request.lists_candidates)

    def _healing_selector(self, selector: Selector) -> Selector:
        """A bias is meant for new text, so it spares the tokens that only restore the prompt."""
        biases, owed = selector.settings.logit_bias, self._transcript.owed
        spared = {t for t in biases if (piece := self._vocab.piece(t)) and owed.startswith(piece)}
        if not spared or owed == b" ":
            return selector
        others = {token: bias for token, bias in biases.items() if token not in spared}
        return Selector(replace(selector.settings, logit_bias=others), self._vocab)

    def _rejects_last_token(self, pool: Pool) -> bool:
        """Judges each token once, by the row that follows it."""
        transcript = self._transcript
        if not transcript.ends_in_last_draw or self._judged_draw == transcript.draws:
            return False
        self._judged_draw = transcript.draws
        if self._go_back.rejects(measure_uncertainty(pool.row, pool.peak), transcript.generated):
            self._rejected_draw = transcript.draws
        return self._rejected_draw == transcript.draws

    def _logprobs(self, row: Row, token: int) -> Scored | None:
        count, owed = self._request.top_logprobs, self._transcript.owed
        if count is None:
            return None
        if owed:  # These are probabilities given the whole prompt, as it was sent.
            row = np.where(self._transcript.healing_mask(), row, np.float32(-np.inf))
        return score_token(row, token, count, owed)

    def _describe(
        self,
        offer: Selection,
        search: Search,
        alpha: float,
        preceding: float | None,
        attention: Attention | None,
    ) -> Step:
        entropy, varentropy = offer.uncertainty or (None, None)
        return Step(
            token_id=search.candidates.tokens.item(search.winner),
            alpha=alpha,
            candidates=self._list_candidates(search) if self._request.lists_candidates else (),
            entropy=entropy,
            varentropy=varentropy,
            mode=offer.state.entropix.mode if offer.state.entropix else None,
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
        text, owed = self._vocab.text, self._transcript.owed.decode(errors="replace")
        return tuple(
            Candidate(
                id=tokens.item(index),
                text=text(tokens.item(index)).removeprefix(owed),
                p=math.exp(log_p.item(index)),
                future_entropy=search.measured.get(index),
                post_sampling_p=chances.item(index),
            )
            for index in shown
        )
