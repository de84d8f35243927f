"""Infill without fill-in-the-middle tokens: ends the completion where the suffix is likeliest."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from entropy_sampler.engine.cursor import Cursor
from entropy_sampler.engine.request import Request
from entropy_sampler.engine.transcript import Transcript
from entropy_sampler.engine.work import Decode, Decoding
from entropy_sampler.sampling.logprobs import score_token
from entropy_sampler.text.sentences import ends_sentence, starts_in_sentence, unclosed_quote
from entropy_sampler.text.vocabulary import text_of, tokenize_continuation
from llama_capi import Vocab

_PATIENCE_TOKENS = 128
_PATIENCE_TOKENS_IN_A_SENTENCE = 48
_PARAGRAPH_TOKENS = 1024


class _Join(NamedTuple):
    logprob: float
    generated: int


class Joins:
    """Scores joins: the positions, usually sentence ends, at which the suffix could follow.

    A join's score is the mean log-probability of the suffix's first tokens, decoded in a fork. The
    job holds back the tokens after the best join so far, and removes them when it finishes.
    """

    def __init__(
        self, request: Request, transcript: Transcript, cursor: Cursor, suffix_tokens: int
    ) -> None:
        suffix = request.layout.suffix
        stops = (*request.settings.stop, *request.layout.endings)
        self._stops = [stop.encode(errors="replace") for stop in stops if stop]
        self._found_stop = False
        self._transcript = transcript
        self._cursor = cursor
        self._vocab = vocab = cursor.runner.model.vocab
        self._suffix_tokens = {
            space: tokenize_continuation(vocab, space + suffix)[:suffix_tokens]
            for space in ("", " ")
        }
        self._is_in_sentence = starts_in_sentence(suffix)
        self._follows_space = not suffix[0].isspace()
        self._is_in_quote = request.layout.is_in_quote
        self._needs_space = request.layout.is_before_word and not request.settings.has_grammar
        self._best: _Join | None = None
        self._scored_draw = 0

    @property
    def has_join(self) -> bool:
        return self._best is not None

    @property
    def tokens_since_best(self) -> int:
        return self._transcript.generated - self._best.generated if self._best else 0

    @property
    def has_waited_enough(self) -> bool:
        """Whether a better join has become unlikely, or lies beyond a stop string."""
        patience = _PATIENCE_TOKENS_IN_A_SENTENCE if self._is_in_sentence else _PATIENCE_TOKENS
        return self.tokens_since_best >= patience or (self.has_join and self._found_stop)

    def score_here(self, *, is_last: bool) -> Decoding[None]:
        """Scores the current position, if the suffix could follow or the model ends here."""
        transcript = self._transcript
        if self.tokens_since_best < 0:  # A ban rewound past the best join.
            self._best = None
        if not transcript.ends_in_last_draw or self._scored_draw == transcript.draws:
            return
        if not (transcript.new_tokens and transcript.is_in_answer):
            return
        if self._stops:  # The job searches only the committed tokens for them.
            reach = min(transcript.new_tokens, max(map(len, self._stops)))
            recent = b"".join(map(self._vocab.piece, transcript.tokens[-reach:]))
            self._found_stop = any(stop in recent for stop in self._stops)
            if self._found_stop:
                return
        ending = text_of(self._vocab, transcript.tokens[-8:])
        fits_grammar = transcript.constraint is None or transcript.constraint.is_satisfied
        if not (fits_grammar and (is_last or self._can_join(ending))):
            return
        if not self._is_in_quote and open_quote(self._vocab, transcript.tokens):
            return
        space = " " if self._needs_space and not ending[-1:].isspace() else ""
        logprob = yield from self._logprob_of(self._suffix_tokens[space])
        self._scored_draw = transcript.draws
        if logprob > (self._best.logprob if self._best else -math.inf):
            self._best = _Join(logprob, transcript.generated)

    def _can_join(self, ending: str) -> bool:
        if ending.endswith("\n"):
            return self._follows_space
        if self._is_in_sentence:
            return not ending.endswith((" ", "\ufffd"))
        return ends_sentence(ending)

    def _logprob_of(self, tokens: list[int]) -> Decoding[float]:
        """The mean log-probability of `tokens`, if they came next."""
        yield from self._cursor.sync()
        rows, fork = [self._cursor.row], self._cursor.fork()
        try:
            if tokens[:-1]:
                rows += yield Decode([(fork, tokens[:-1])])
        finally:
            fork.release()
        scored = (score_token(row, token, 0) for row, token in zip(rows, tokens, strict=True))
        return sum(each.logprob for each in scored) / len(tokens)


def open_quote(vocab: Vocab, tokens: Sequence[int]) -> str:
    """The mark that would close a quotation which these tokens end in."""
    # A control token ends a paragraph, since some templates put no line break between turns.
    recent = b"".join(vocab.piece(token) or b"\n" for token in tokens[-_PARAGRAPH_TOKENS:])
    _, line_break, paragraph = recent.decode(errors="replace").rpartition("\n")
    return unclosed_quote(paragraph) if line_break or len(tokens) <= _PARAGRAPH_TOKENS else ""
