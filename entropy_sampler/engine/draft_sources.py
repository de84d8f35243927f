"""The sources of draft tokens: n-gram lookup in the context, and a draft model."""

from collections.abc import Sequence

import numpy as np

from entropy_sampler.engine.cursor import Cursor, TokenView
from entropy_sampler.engine.model_runner import ModelRunner
from entropy_sampler.engine.plan import Plan
from entropy_sampler.engine.request import Request
from entropy_sampler.engine.transcript import Transcript
from entropy_sampler.engine.work import Decoding
from entropy_sampler.sampling.futures import future_score
from entropy_sampler.sampling.noise import Noise
from entropy_sampler.sampling.pool import DeadEndError
from entropy_sampler.sampling.rows import Row
from entropy_sampler.sampling.search import Search, alpha_at
from entropy_sampler.sampling.selector import Selector
from llama_capi import Vocab

MIN_NGRAM = 3
MAX_NGRAM = 6


def look_up(tokens: Sequence[int], count: int) -> tuple[list[int], int]:
    """N-gram lookup: what followed the longest, latest match of the end, and the match's length."""
    text = np.asarray(tokens)
    ends, length = np.arange(0), 0
    while length < min(MAX_NGRAM, len(text) - 1):
        if length:
            longer = ends[(ends >= length) & (text[ends - length] == text[-1 - length])]
        else:
            longer = np.flatnonzero(text[:-1] == text[-1])
        if not len(longer):
            break
        ends, length = longer, length + 1
    if length < MIN_NGRAM:
        return [], 0
    return text[ends[-1] + 1 : ends[-1] + 1 + count].tolist(), length


class DraftModel:
    """Samples from a small model, with the same noise that the target model's draws will have.

    It does no look-ahead, so each draft token is the candidate that the target measures first.
    """

    def __init__(
        self,
        runner: ModelRunner,
        request: Request,
        plan: Plan,
        transcript: Transcript,
        vocab: Vocab,
    ) -> None:
        self._request = request
        self._transcript = transcript
        self._view = TokenView(transcript.tokens, transcript.committed)
        self.cursor = Cursor(
            runner,
            self._view,
            reusable=None if request.reuses_prefix else 0,
            min_cache_reuse=plan.min_cache_reuse,
            salt=request.cache_salt,
            is_draft=True,
        )
        self._selector = Selector(request.settings, vocab, reports_p=False)
        self._score = future_score(request.settings, vocab)
        self._size = len(vocab)

    @property
    def backlog(self) -> int:
        """How many of the transcript's tokens the draft model still has to prefill."""
        held = self.cursor.length or self.cursor.runner.prefixes.matched_length(
            self.cursor.reusable, self.cursor.salt
        )
        return max(0, len(self._transcript.tokens) - held)

    def propose(self, pending: Sequence[int], count: int) -> Decoding[list[int]]:
        """Up to `count` tokens to follow the transcript and `pending`."""
        transcript, chain = self._transcript, list(pending)
        self._view.tokens = tokens = transcript.tokens[:]
        self._view.committed = transcript.committed
        tokens.extend(chain)
        try:
            for _ in range(count):
                yield from self.cursor.sync()
                if (token := self._draw(self.cursor.row, chain)) is None:
                    break
                chain.append(token)
                tokens.append(token)
        finally:
            self._view.tokens = transcript.tokens  # A context shift must see the real tokens.
        return chain[len(pending) :]

    def _draw(self, row: Row, chain: list[int]) -> int | None:
        transcript, settings, selector = self._transcript, self._request.settings, self._selector
        if len(row) != self._size:  # The sizes of one family pad the same vocabulary differently.
            row = np.append(row, np.full(self._size, -np.inf, np.float32))[: self._size]
        allowed = transcript.constraint.allowed_after(chain) if transcript.constraint else None
        noise = Noise(settings.seed, self._request.choice, transcript.draws + len(chain))
        try:
            pool = selector.prepare(row, allowed)
            selection = selector.select(pool, self._view.tokens, transcript.state, noise)
        except (DeadEndError, FloatingPointError):  # A bad draft must not fail the request.
            return None
        candidates = selection.candidates.unless_stopping(selector.is_end, noise.stop_uniform)
        if candidates is None:
            return None
        settings = settings.without_look_ahead() if transcript.is_plain else settings
        alpha = alpha_at(settings, transcript.generated + len(chain))
        search = Search(candidates, noise, settings, alpha, self._score)
        return candidates.tokens.item(search.winner)
