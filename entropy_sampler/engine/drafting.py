"""Speculative decoding: the target model decodes draft tokens along with the token before them.

A draft token only supplies its logits early. Every token is still drawn from the target model's
own logits, so a draft changes the time that a completion takes, and never its text.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from entropy_sampler.engine.draft_sources import MAX_NGRAM, DraftModel, look_up
from entropy_sampler.engine.model_runner import ModelRunner
from entropy_sampler.engine.plan import Plan
from entropy_sampler.engine.request import Request
from entropy_sampler.engine.transcript import Transcript
from entropy_sampler.engine.work import Decoding
from entropy_sampler.events import Stats
from entropy_sampler.sampling.draft_length import AcceptanceRate, DraftCosts, DraftLength

_FIRST_CANDIDATE_WINS = 0.9
_SAMPLING_SECONDS = 0.0005  # The time in Python for each token that a draft model samples.
_HORIZON = 256  # The tokens over which the cost of a draft model's prefill is spread.


@dataclass(frozen=True, slots=True)
class DraftSource:
    """One way to draft what follows the transcript and `pending`."""

    token_seconds: float
    """The expected time for each generated token, with this source."""
    costs: DraftCosts
    rate: AcceptanceRate
    pending: Sequence[int]
    tokens: list[int]
    """Empty if the draft model has yet to generate them."""

    def best_length(self, fork_width: int) -> DraftLength:
        chance = _FIRST_CANDIDATE_WINS if self.pending else 1
        return self.costs.best_length(fork_width, self.token_seconds * chance)


class Drafter:
    """Drafts from a grammar's forced text, n-gram lookup or a draft model, whichever is fastest."""

    def __init__(
        self,
        request: Request,
        plan: Plan,
        target: ModelRunner,
        draft: ModelRunner | None,
        transcript: Transcript,
        stats: Stats,
    ) -> None:
        vocab = target.model.vocab
        self.model = DraftModel(draft, request, plan, transcript, vocab) if draft else None
        self._plan = plan
        self._target = target
        self._transcript = transcript
        self._stats = stats
        self._max_tokens = request.settings.max_tokens
        self._forced, self._by_model = AcceptanceRate(0.9), AcceptanceRate(0.6)
        self._short_match, self._long_match = AcceptanceRate(0.2), AcceptanceRate(0.6)
        self._expected: list[tuple[int, AcceptanceRate | None]] = []

    def best_source(self, pending: Sequence[int] = ()) -> DraftSource | None:
        """The source that should save the most time, if any would save some."""
        transcript = self._transcript
        room = min(self._tokens_left, self._plan.max_draft_length - len(transcript.tokens))
        if (count := min(self._plan.max_draft_tokens, room - len(pending) - 1)) < 1:
            return None
        context = transcript.tokens[:]
        context.extend(pending)
        copied, length = look_up(context, count)
        matched = self._long_match if length == MAX_NGRAM else self._short_match
        constraint = transcript.constraint
        forced = constraint.forced_after(pending)[:count] if constraint else []
        sources = [
            self._source(rate, pending, len(tokens), tokens)
            for rate, tokens in ((self._forced, forced), (matched, copied))
            if tokens
        ]
        sources.append(self._model_source(pending, count))
        return min(filter(None, sources), key=lambda source: source.token_seconds, default=None)

    def is_model_worth_prefilling(self) -> bool:
        return self._model_source((), self._plan.max_draft_tokens) is not None

    def propose(self, source: DraftSource | None, fork_width: int) -> Decoding[list[int]]:
        """As many draft tokens as save time, in a decode that has `fork_width` candidates."""
        if source is None:
            return []
        count = source.best_length(fork_width).tokens
        tokens = source.tokens[:count]
        if count and not tokens and self.model:
            tokens = yield from self.model.propose(source.pending, count)
        self._stats.drafted_tokens += len(tokens)
        self._expected = [(token, None) for token in source.pending]
        self._expected += [(token, source.rate) for token in tokens]
        return tokens

    def observe(self, token: int, *, is_kept: bool) -> None:
        """Records whether the token that was just drawn is the one that was drafted."""
        for each in (self._forced, self._by_model, self._short_match, self._long_match):
            each.decay()
        if not self._expected:
            return
        drafted, rate = self._expected.pop(0)
        is_accepted = is_kept and token == drafted
        if rate is not None:
            rate.count(is_accepted)
            self._stats.kept_draft_tokens += is_accepted
        if not is_accepted:
            self._expected.clear()

    @property
    def _tokens_left(self) -> int:
        generated = self._transcript.new_tokens
        return max(1, self._max_tokens - generated) if self._max_tokens >= 0 else _HORIZON

    def _model_source(self, pending: Sequence[int], count: int) -> DraftSource | None:
        if self.model is None:
            return None
        runner, running = self.model.cursor.runner, self._target.running
        length = len(self._transcript.tokens)
        draft_seconds = runner.costs_after(length).of(running) + _SAMPLING_SECONDS * running
        # The last few tokens go in the decode that gives the first draft token.
        backlog = max(0, self.model.backlog - self._plan.max_draft_tokens)
        prefill_seconds = runner.costs_after(length // 2).row_seconds * backlog * running
        prefill_share = prefill_seconds / min(self._tokens_left, _HORIZON)
        return self._source(self._by_model, pending, count, [], draft_seconds, prefill_share)

    def _source(
        self,
        rate: AcceptanceRate,
        pending: Sequence[int],
        count: int,
        tokens: list[int],
        draft_seconds: float = 0.0,
        prefill_share: float = 0.0,
    ) -> DraftSource | None:
        decode_costs = self._target.costs_after(len(self._transcript.tokens))
        sequences = self._target.running * (1 + len(self._plan.contrasts))
        costs = DraftCosts(decode_costs, sequences, rate.value, draft_seconds, count)
        seconds = costs.token_seconds(prefill_share)
        return None if seconds is None else DraftSource(seconds, costs, rate, pending, tokens)
