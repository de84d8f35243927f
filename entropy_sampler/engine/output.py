"""Turns committed tokens into text, log-probabilities and events."""

from collections.abc import Callable

from entropy_sampler.engine.joins import open_quote
from entropy_sampler.engine.request import Request
from entropy_sampler.engine.transcript import GeneratedToken
from entropy_sampler.errors import GenerationError
from entropy_sampler.events import Event, FinishCause, Finished, FinishReason, Result, Stats, Token
from entropy_sampler.sampling.logprobs import TokenLogprob, score_token
from entropy_sampler.sampling.rows import Row
from entropy_sampler.text.stream import TextStream
from entropy_sampler.text.vocabulary import text_of
from llama_capi import Vocab

Listener = Callable[[Event | GenerationError], None]
"""Receives every event, then any error. It must not block, raise or call the engine."""


class Output:
    def __init__(
        self, request: Request, vocab: Vocab, listener: Listener, warnings: tuple[str, ...]
    ) -> None:
        self.send = listener
        self._warnings = warnings
        self.healed = request.layout.healing.text
        """The end of the prompt that token healing removed, and the first token starts with."""
        self.token_ids: list[int] = []
        self.prompt_logprobs: list[TokenLogprob] = []
        self.logprobs: list[TokenLogprob] = []
        """A token's entry is here before its event is sent. An end token has one too."""
        self.stop_string: str | None = None
        self._request = request
        self._vocab = vocab
        self._stream = TextStream(request.settings.stop, request.layout.endings)
        self._texts: list[str] = []
        self._prompt = list(request.prompt)

    def score_prompt(self, position: int, row: Row) -> None:
        """Scores the prompt token after `position`, unless that was done before a preemption."""
        request = self._request
        if position + 1 - len(self.prompt_logprobs) == request.scores_from:
            following = request.prompt[position + 1]
            self.prompt_logprobs.append(score_token(row, following, request.top_logprobs or 0))

    def write(self, generated: GeneratedToken) -> None:
        """Sends one token. It sets `stop_string` if the token completes one."""
        token = generated.step.token_id
        if generated.is_prompt:
            self._prompt.append(token)
            self.healed = self.healed.removeprefix(self._vocab.piece(token))
            return
        # A control token adds no text, but clients put its name in their stop strings.
        control = "" if generated.piece or self._vocab.piece(token) else self._vocab.text(token)
        if generated.is_answer:
            text = self._stream.push(generated.piece, control=control)
        else:
            text = self._stream.push_unsearched(generated.piece)
        self.stop_string = self._stream.stopped_by
        self.token_ids.append(token)
        self._texts.append(text)
        if generated.scored is not None:
            self.logprobs.append(generated.scored)
        self.send(Token(text, generated.step))

    def finish(
        self, reason: FinishReason, cause: FinishCause, stats: Stats, end: TokenLogprob | None
    ) -> None:
        """Sends the last event. `end` scores the model's end token, if there was one."""
        if end is not None and self.stop_string is None:
            self.logprobs.append(end)
        tail, settings = self._stream.push(b"", final=True), self._request.settings
        layout = self._request.layout
        if self.stop_string is not None and self.stop_string not in settings.stop:
            self.stop_string, cause = None, "end"
        may_close = layout.suffix and not (layout.is_in_quote or settings.has_grammar)
        if may_close and self.token_ids and not self.stop_string:
            tail += open_quote(self._vocab, self._prompt + self.token_ids)
        if self._needs_space("".join(self._texts) + tail, cause):
            tail += " "
        result = Result(
            text="".join(self._texts) + tail,
            token_ids=self.token_ids,
            prompt_token_ids=self._prompt,
            finish_reason=reason,
            stop_string=self.stop_string,
            is_stuck=cause == "stuck",
            seed=settings.seed,
            settings=settings,
            stats=stats,
            finish_cause=cause,
            warnings=self._warnings,
        )
        self.send(Finished(tail, result))

    def _needs_space(self, text: str, cause: FinishCause) -> bool:
        """Whether the text would run into the suffix's first word."""
        layout, settings = self._request.layout, self._request.settings
        if not layout.is_before_word or settings.has_grammar:
            return False
        if layout.is_infill:  # The model saw the suffix, and its prompt ends in a control token.
            return cause != "end" and bool(text[-1:].strip())
        whole = text_of(self._vocab, self._prompt[-1:]) + self.healed.decode() + text
        return bool(whole[-1:].strip())
