"""A second sequence that has the generated tokens after another prompt, or after none.

A candidate gains by how much likelier it is after the real prompt. This is also known as
classifier-free guidance, or contrastive decoding.
"""

import math
from collections.abc import Sequence

import numpy as np

from entropy_sampler.engine.cache_reuse import shared_length
from entropy_sampler.engine.cursor import Ahead, Cursor, TokenView, keep_ahead
from entropy_sampler.engine.kv_cache import KvSequence
from entropy_sampler.engine.plan import ContrastPlan
from entropy_sampler.engine.transcript import Transcript
from entropy_sampler.engine.work import Decode, Decoding
from entropy_sampler.sampling.rows import Floats, Tokens, log_probabilities
from entropy_sampler.text.vocabulary import tokenize_continuation

_MAX_LOG_RATIO = 3.0


class Contrast:
    def __init__(self, plan: ContrastPlan, main: Cursor, transcript: Transcript) -> None:
        vocab = main.runner.model.vocab
        has_bos = vocab.bos is not None and vocab.adds_bos
        blank = [vocab.bos or 0] if has_bos else tokenize_continuation(vocab, "\n")
        self._plan = plan
        self._main = main
        self._transcript = transcript
        self._prompt = list(plan.prompt) or blank
        self._view = TokenView(self._prompt, len(self._prompt))
        self._cursor = Cursor(main.runner, self._view, reusable=0, runs_ahead=main.runs_ahead)
        self._skipped = 0
        # A negative prompt shares the chat template's header with the real one.
        self._shared = shared_length(np.array(self._prompt), np.array(transcript.tokens))
        self._fork: tuple[KvSequence, list[Ahead]] | None = None

    def sync(self, draft: Sequence[int]) -> Decoding[None]:
        """Catches up with the transcript, and decodes the draft tokens after it."""
        tokens = self._transcript.tokens
        wanted = self._prompt + tokens[max(0, len(tokens) - self._visible_tokens()) :].tolist()
        if self._fork:
            fork, (first, *ahead) = self._fork
            if wanted == [*self._view.tokens, first.token]:
                self._cursor.adopt(fork, first.row, ahead)
                self._fork = None
        self._release_fork()
        self._view.tokens = wanted
        if self._shared:
            self._cursor.open_from(self._main, self._shared)
            self._shared = 0
        yield from self._cursor.sync(draft)

    def decode_ahead(self, tokens: Sequence[int]) -> Decoding[None]:
        """Decodes the top candidate and its draft in a fork, to be adopted if it wins."""
        self._release_fork()
        yield from self._cursor.prepare_to_fork()
        self._fork = fork, ahead = self._cursor.fork(), list[Ahead]()
        ahead += keep_ahead(tokens, (yield Decode([(fork, tokens)])))

    def gains(self, candidates: Tokens, log_p: Floats) -> Floats:
        """What to add to each candidate's logit. `log_p` is from the real context."""
        log_q = log_probabilities(self._cursor.row, candidates)
        return self._plan.weight * np.clip(log_p - log_q, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)

    def close(self) -> None:
        self._release_fork()
        self._cursor.close()

    def _visible_tokens(self) -> int:
        """How many of the transcript's last tokens it sees. When full, it drops the older half."""
        excess = self._transcript.generated - self._skipped - self._plan.max_generated
        if excess > 0:
            start, half = len(self._prompt), self._plan.max_generated // 2
            dropped = math.ceil(excess / half) * half  # Several halves, after long reasoning.
            self._release_fork()
            self._cursor.drop(start, start + dropped)
            self._skipped += dropped
        return max(0, self._transcript.generated - self._skipped)

    def _release_fork(self) -> None:
        if self._fork:
            self._fork[0].release()
        self._fork = None
