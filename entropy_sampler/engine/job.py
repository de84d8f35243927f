"""One request's text so far, and the strategy that extends it."""

import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from entropy_sampler.engine.branches import Branch
from entropy_sampler.engine.lookahead import LookAhead
from entropy_sampler.engine.prefixes import PrefixCache
from entropy_sampler.engine.work import Prefill, Round, Strategy
from entropy_sampler.errors import GenerationError, PromptError
from entropy_sampler.events import (
    Candidate,
    Event,
    Finished,
    FinishReason,
    PromptProgress,
    Result,
    Stats,
    Step,
    Token,
)
from entropy_sampler.sampling.candidates import CandidateFilter, Candidates
from entropy_sampler.sampling.noise import Noise
from entropy_sampler.sampling.rows import Row
from entropy_sampler.sampling.search import Search, alpha_at
from entropy_sampler.settings import MAX_CANDIDATES, Settings
from entropy_sampler.text.prompts import prompt_too_long
from entropy_sampler.text.stream import TextStream
from llama_capi import Vocab

# It gets every event, or an error as the last call. It must not block, raise or call the engine.
Listener = Callable[[Event | GenerationError], None]


@dataclass(frozen=True, slots=True)
class Request:
    prompt: list[int]
    settings: Settings
    choice: int = 0
    """Tells apart several texts for one prompt and seed."""
    expendable: bool = False
    """Its prefix is the first to leave the cache."""


def sequences_needed(settings: Settings, width: int) -> int:
    """The trunk, the leader, a round's forks, and the forks that follow their words."""
    if not (settings.looks_ahead or settings.exhaustive):
        return 1
    return 2 + width * (2 if settings.word_depth else 1)


class Job:
    """What is committed lives here, so `run` can be closed at any yield and begun again."""

    def __init__(
        self, request: Request, listener: Listener, vocab: Vocab, max_length: int, width: int
    ) -> None:
        _check_prompt(request.prompt, vocab, max_length)
        settings = request.settings
        if settings.seed < 0:
            settings = replace(settings, seed=secrets.randbits(31))
        self.request = request
        self.listener = listener
        self.tokens = list(request.prompt)
        self.stats = Stats()
        self.sequences = sequences_needed(settings, width)
        self.has_read_prompt = False

        self._settings = settings
        self._vocab = vocab
        self._filter = CandidateFilter(settings, len(vocab), vocab.end_tokens)
        self._look_ahead = LookAhead(
            vocab.piece, settings.top_n_future, settings.word_depth, width, max_length
        )
        budget = settings.max_tokens if settings.max_tokens >= 0 else max_length
        self._final_length = min(max_length, len(self.tokens) + budget)
        self._stream = TextStream(settings.stop)
        self._stop_string: str | None = None
        self._texts: list[str] = []
        self._draws = 0
        self._clock = 0.0

    def run(self, trunk: Branch, row: Row | None, prefixes: PrefixCache) -> Strategy[None]:
        """Goes on from `trunk`, a prefix of `tokens`. With `row`, it is all of them."""
        try:
            if not self.has_read_prompt:
                self._clock = time.perf_counter()
                self.stats.cached_tokens = trunk.length
            if row is None:
                (row,) = yield Prefill(trunk, self.tokens, self._report_progress)
            if not self.has_read_prompt:
                prefixes.keep(trunk, row, expendable=self.request.expendable)
                self.has_read_prompt = True
                self.stats.prefill_seconds = time.perf_counter() - self._clock
                self._clock = time.perf_counter()

            while (reason := self._finish_reason()) is None:
                if row is None:
                    (row,) = yield Round([(trunk, self.tokens[-1])])
                noise = Noise(self._settings.seed, self.request.choice, self._draws)
                candidates = self._filter.unless_stopping(
                    self._filter.select(row), noise.stop_uniform
                )
                if candidates is None:
                    reason = "stop"
                    break
                alpha = alpha_at(self._settings, len(self.tokens) - len(self.request.prompt))
                search = Search(candidates, noise, self._settings, alpha)
                ending = b"".join(map(self._vocab.piece, self.tokens[-4:]))
                fork = yield from self._look_ahead.find_winner(
                    search, candidates.tokens, trunk, ending
                )
                row = None
                if fork is not None:
                    trunk.release()
                    trunk, row = fork.branch, fork.row
                self._commit(self._describe(candidates, search, alpha))
            prefixes.keep(trunk, None, expendable=self.request.expendable)
        finally:
            trunk.release()
        self._finish(reason)

    def _finish_reason(self) -> FinishReason | None:
        if self._stop_string is not None:
            return "stop"
        return "length" if len(self.tokens) >= self._final_length else None

    def _commit(self, step: Step) -> None:
        self._draws += 1
        self.tokens.append(step.token_id)
        piece = self._vocab.piece(step.token_id)
        text = self._stream.push(piece)
        self._stop_string = self._stream.stopped_by
        # A control token writes nothing, but clients list its name among their stop strings.
        if not piece and (name := self._vocab.text(step.token_id)) in self._settings.stop:
            self._stop_string = name or None
        self._texts.append(text)
        self.listener(Token(text, step))

    def _finish(self, reason: FinishReason) -> None:
        tail = self._stream.push(b"", final=True)
        self.stats.seconds = time.perf_counter() - self._clock
        result = Result(
            text="".join(self._texts) + tail,
            token_ids=self.tokens[len(self.request.prompt) :],
            prompt_token_ids=list(self.request.prompt),
            finish_reason=reason,
            stop_string=self._stop_string,
            seed=self._settings.seed,
            settings=self._settings,
            stats=self.stats,
        )
        self.listener(Finished(tail, result))

    def _describe(self, candidates: Candidates, search: Search, alpha: float) -> Step:
        shown = list(range(min(len(candidates), MAX_CANDIDATES)))
        if search.winner >= len(shown):
            shown.append(search.winner)
        tokens, log_p = map(candidates.tokens.item, shown), map(candidates.log_p.item, shown)
        listed = tuple(
            Candidate(token, self._vocab.text(token), math.exp(value), search.entropies.get(index))
            for index, token, value in zip(shown, tokens, log_p, strict=True)
        )
        return Step(int(candidates.tokens[search.winner]), alpha, listed)

    def _report_progress(self, read: int) -> None:
        if not self.has_read_prompt:
            self.listener(PromptProgress(read, len(self.tokens)))


def _check_prompt(prompt: list[int], vocab: Vocab, max_length: int) -> None:
    if not prompt:
        raise PromptError("the prompt is empty. Give some text to continue.")
    if len(prompt) > max_length:
        raise prompt_too_long(len(prompt), max_length)
    try:
        vocab.check_token(min(prompt))
        vocab.check_token(max(prompt))
    except ValueError as error:
        raise PromptError(f"in the prompt, {error}.") from error
