"""Guesses at the next tokens, which the writer decodes along with the token before them.

A guess only supplies a row early. Every token is still drawn from the writer's own row, so a draft
changes the time that a text takes and never the text.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from entropy_sampler.engine.guessers import LONGEST_MATCH, DraftModel, look_up
from entropy_sampler.engine.lane import Lane
from entropy_sampler.engine.transcript import Transcript
from entropy_sampler.engine.work import Decoding
from entropy_sampler.events import Stats
from entropy_sampler.sampling.depths import Depth, DepthPlanner, HitRate

_LEADER_WINS = 0.9
_SAMPLING_SECONDS = 0.0005  # What our own code takes for one guess by a draft model.
_HORIZON = 256  # The tokens over which a draft model may earn back its reading.


@dataclass(frozen=True, slots=True)
class Draft:
    """One source's offer to guess what follows the transcript and `pending`."""

    token_seconds: float
    planner: DepthPlanner
    rate: HitRate
    pending: Sequence[int]
    tokens: list[int] = field(default_factory=list)
    """Empty if the draft model has yet to make them."""

    def depth(self, width: int) -> Depth:
        return self.planner.best(width, self.token_seconds * (_LEADER_WINS if self.pending else 1))


class Drafter:
    """The text may grow to `longest` tokens in the cache, and to `max_tokens` new ones."""

    def __init__(
        self,
        writer: Lane,
        model: DraftModel | None,
        transcript: Transcript,
        stats: Stats,
        *,
        most: int,
        longest: int,
        max_tokens: int,
    ) -> None:
        self.model = model
        self._writer = writer
        self._transcript = transcript
        self._stats = stats
        self._most, self._longest, self._max_tokens = most, longest, max_tokens
        self._forced, self._by_model = HitRate(0.9), HitRate(0.6)
        self._short_match, self._long_match = HitRate(0.2), HitRate(0.6)
        self._expected: list[tuple[int, HitRate | None]] = []

    def offer(self, pending: Sequence[int] = ()) -> Draft | None:
        """The source whose guesses should save the most time, if any would save some."""
        transcript = self._transcript
        room = min(self._tokens_left, self._longest - len(transcript.tokens)) - len(pending) - 1
        if (most := min(self._most, room)) < 1:
            return None
        text = transcript.tokens[:]
        text.extend(pending)
        copied, length = look_up(text, most)
        matched = self._long_match if length == LONGEST_MATCH else self._short_match
        forced = transcript.constraint.forced_after(pending)[:most] if transcript.constraint else []
        drafts = [
            self._draft(rate, pending, len(tokens), tokens)
            for rate, tokens in ((self._forced, forced), (matched, copied))
            if tokens
        ]
        drafts.append(self._draft_by_model(pending, most))
        return min(filter(None, drafts), key=lambda draft: draft.token_seconds, default=None)

    def is_model_worth_it(self) -> bool:
        """Whether the draft model is likely to earn back the time of reading the text."""
        return self._draft_by_model((), self._most) is not None

    def guess(self, draft: Draft, width: int) -> Decoding[list[int]]:
        """As many guesses as pay in a round of `width` candidates."""
        count = draft.depth(width).guesses
        tokens = draft.tokens[:count]
        if count and not tokens and self.model:
            tokens = yield from self.model.guess(draft.pending, count)
        self._stats.drafted_tokens += len(tokens)
        self._expected = [(token, None) for token in draft.pending]
        self._expected += [(token, draft.rate) for token in tokens]
        return tokens

    def guess_after_text(self) -> Decoding[list[int]]:
        draft = self.offer()
        return (yield from self.guess(draft, 1)) if draft else []

    def observe(self, token: int, *, is_kept: bool) -> None:
        """Scores the guess at the token that was just drawn, if there was one."""
        for each in (self._forced, self._by_model, self._short_match, self._long_match):
            each.fade()
        if not self._expected:
            return
        guess, rate = self._expected.pop(0)
        is_right = is_kept and token == guess
        if rate is not None:
            rate.count(is_right)
            self._stats.kept_draft_tokens += is_right
        if not is_right:
            self._expected.clear()

    @property
    def _tokens_left(self) -> int:
        written = self._transcript.new_tokens
        return max(1, self._max_tokens - written) if self._max_tokens >= 0 else _HORIZON

    def _draft_by_model(self, pending: Sequence[int], most: int) -> Draft | None:
        if self.model is None:
            return None
        lane, texts = self.model.cursor.lane, self._writer.texts
        costs = lane.costs_after(len(self._transcript.tokens))
        guess_seconds = costs.of(texts) + _SAMPLING_SECONDS * texts
        # The last few tokens are read in the decode of the first guess.
        unread = max(0, self.model.unread - self._most)
        row_seconds = lane.costs_after(len(self._transcript.tokens) // 2).row_seconds
        reading = row_seconds * unread * texts / min(self._tokens_left, _HORIZON)
        return self._draft(self._by_model, pending, most, [], guess_seconds, reading)

    def _draft(
        self,
        rate: HitRate,
        pending: Sequence[int],
        most: int,
        tokens: list[int],
        guess_seconds: float = 0.0,
        reading: float = 0.0,
    ) -> Draft | None:
        costs = self._writer.costs_after(len(self._transcript.tokens))
        planner = DepthPlanner(costs, self._writer.texts, rate.value, guess_seconds, most)
        seconds = planner.token_seconds(reading)
        return None if seconds is None else Draft(seconds, planner, rate, pending, tokens)
