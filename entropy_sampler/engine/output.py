"""Turns committed tokens into text, log-probabilities and events."""

from collections.abc import Callable

from entropy_sampler.engine.request import Request
from entropy_sampler.engine.transcript import Written
from entropy_sampler.errors import GenerationError
from entropy_sampler.events import Event, FinishCause, Finished, FinishReason, Result, Stats, Token
from entropy_sampler.sampling.logprobs import Scored, score_token
from entropy_sampler.sampling.rows import Row
from entropy_sampler.text.stream import TextStream
from llama_capi import Vocab

Listener = Callable[[Event | GenerationError], None]
"""It gets every event, and last an error if any. It must not block, raise or call the engine."""


class Output:
    def __init__(self, request: Request, vocab: Vocab, listener: Listener) -> None:
        self.send = listener
        self.token_ids: list[int] = []
        self.prompt_logprobs: list[Scored] = []
        self.logprobs: list[Scored] = []
        """A token's entry is here before its event is sent. An end token has one too."""
        self.stop_string: str | None = None
        self._request = request
        self._vocab = vocab
        self._stream = TextStream(request.settings.stop)
        self._texts: list[str] = []

    def score_prompt(self, position: int, row: Row) -> None:
        """Scores the prompt's token after `position`, unless that was done before a pause."""
        request = self._request
        if position + 1 - len(self.prompt_logprobs) == request.scores_from:
            following = request.prompt[position + 1]
            self.prompt_logprobs.append(score_token(row, following, request.top_logprobs or 0))

    def write(self, written: Written) -> None:
        """Sends one token. It sets `stop_string` if the token completes one."""
        token = written.step.token_id
        # A control token writes nothing, but clients put its name in their stop strings.
        control = "" if written.piece or self._vocab.piece(token) else self._vocab.text(token)
        text = self._stream.push(written.piece, control=control)
        self.stop_string = self._stream.stopped_by
        self.token_ids.append(token)
        self._texts.append(text)
        if written.scored is not None:
            self.logprobs.append(written.scored)
        self.send(Token(text, written.step))

    def finish(
        self, reason: FinishReason, cause: FinishCause, stats: Stats, end: Scored | None, glue: str
    ) -> None:
        """Sends the last event.

        `end` scores the model's end token, if it wrote one. `glue` joins the text to a suffix.
        """
        if end is not None and self.stop_string is None:
            self.logprobs.append(end)
        tail, settings = self._stream.push(b"", final=True) + glue, self._request.settings
        result = Result(
            text="".join(self._texts) + tail,
            token_ids=self.token_ids,
            prompt_token_ids=list(self._request.prompt),
            finish_reason=reason,
            stop_string=self.stop_string,
            is_stuck=cause == "stuck",
            seed=settings.seed,
            settings=settings,
            stats=stats,
            finish_cause=cause,
        )
        self.send(Finished(tail, result))
