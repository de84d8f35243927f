"""A second sequence that sees less than the text does, or something else.

A candidate gains by how much better the real context explains it than that sequence does.
"""

from collections.abc import Sequence

import numpy as np

from entropy_sampler.engine.branches import Branch
from entropy_sampler.engine.cursor import Cursor, View
from entropy_sampler.engine.lane import Lane
from entropy_sampler.engine.request import Request
from entropy_sampler.engine.runs import shared_length
from entropy_sampler.engine.transcript import Transcript
from entropy_sampler.engine.work import Decoding, Round
from entropy_sampler.sampling.rows import Floats, Row, Tokens, log_probabilities
from entropy_sampler.sampling.vocabulary import tokenize_continuation

_LARGEST_GAP = 3.0
_STORY_TOKENS = 256


class Contrast:
    """Its sequence holds `opening`, and then at most the text's last `span` tokens."""

    def __init__(
        self, lane: Lane, transcript: Transcript, weight: float, opening: Sequence[int], span: int
    ) -> None:
        self.cells = len(opening) + span + 1
        self._transcript = transcript
        self._weight = weight
        self._opening = list(opening)
        self._span = max(2, span)
        self._view = View(self._opening, len(opening))
        self._cursor = Cursor(lane, self._view, reusable=0, shortest_run=0, salt="", is_writer=True)
        self._skipped = 0
        # A negative prompt starts as the real one does, with the chat template's own words.
        self._shared = shared_length(np.array(opening), np.array(transcript.tokens))
        self._guess: tuple[int, Branch, Row] | None = None

    def sync(self, writer: Cursor) -> Decoding[None]:
        tokens = self._transcript.tokens
        wanted = self._opening + tokens[max(0, len(tokens) - self._count_seen()) :].tolist()
        if self._guess and wanted == [*self._view.tokens, self._guess[0]]:
            self._cursor.adopt(*self._guess[1:])
            self._guess = None
        self._drop_guess()
        self._view.tokens = wanted
        if self._shared:
            self._cursor.open_from(writer, self._shared)
            self._shared = 0
        yield from self._cursor.sync()

    def guess(self, token: int) -> Decoding[None]:
        """Decodes the likeliest winner beside the look-ahead, which saves a decode if it wins."""
        fork = self._cursor.fork()
        try:
            (row,) = yield Round([(fork, [token])])
            self._guess = (token, fork, row.copy())
        except BaseException:
            fork.release()
            raise

    def gains(self, candidates: Tokens, log_p: Floats) -> Floats:
        """`log_p` has the candidates' log-probabilities in the real context."""
        log_q = log_probabilities(self._cursor.row, candidates)
        return self._weight * np.clip(log_p - log_q, -_LARGEST_GAP, _LARGEST_GAP)

    def close(self) -> None:
        self._drop_guess()
        self._cursor.close()

    def _count_seen(self) -> int:
        """How many of the transcript's last tokens it sees. When full, it drops the older half."""
        if self._transcript.written - self._skipped > self._span:
            start, half = len(self._opening), self._span // 2
            self._drop_guess()
            self._cursor.drop(start, start + half)
            self._skipped += half
        return max(0, self._transcript.written - self._skipped)

    def _drop_guess(self) -> None:
        if self._guess:
            self._guess[1].release()
        self._guess = None


def contrasts_for(
    request: Request, lane: Lane, transcript: Transcript, limit: int
) -> list[Contrast]:
    """`limit` is the most tokens in a text. No contrast sees more than a quarter of that."""
    settings, vocab = request.settings, lane.model.vocab
    if not settings.contrasts:
        return []
    has_bos = vocab.bos is not None and vocab.adds_bos
    blank = [vocab.bos or 0] if has_bos else tokenize_continuation(vocab, "\n")
    span, negative = min(_STORY_TOKENS, limit // 4), request.framing.negative
    wanted = [
        (settings.contrast_premise, blank),
        (settings.contrast_negative * bool(negative), negative),
    ]
    return [
        Contrast(lane, transcript, weight, opening, span) for weight, opening in wanted if weight
    ]
