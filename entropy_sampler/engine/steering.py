"""Adjusts logits outside the sampler chain, for backtracking, contrasts and divergence."""

from dataclasses import replace
from itertools import accumulate, islice

from entropy_sampler.engine.contrast import Contrast
from entropy_sampler.engine.request import Request
from entropy_sampler.engine.transcript import Transcript
from entropy_sampler.sampling.candidates import Candidates
from entropy_sampler.sampling.divergence import Divergence, Siblings
from entropy_sampler.sampling.rows import Row, log_probabilities
from entropy_sampler.text.vocabulary import tokenize_continuation
from llama_capi import Vocab

_BACKTRACK_PENALTY = 40.0  # In logits: so large that it acts as a mask while others remain.
_DIVERGENCE_PENALTY = 5.0


class Steering:
    def __init__(
        self, request: Request, vocab: Vocab, transcript: Transcript, contrasts: list[Contrast]
    ) -> None:
        self.contrasts = contrasts
        self._transcript = transcript
        self._min_tokens = request.layout.min_tokens
        self._end_tokens = vocab.end_tokens
        self._weight = request.settings.divergence
        self._divergence = _divergence(request, vocab) if self._weight else None

    @property
    def active_contrasts(self) -> list[Contrast]:
        return [] if self._transcript.is_plain else self.contrasts

    def penalties(self) -> dict[int, float]:
        """What to subtract from logits before the sampler chain, so that other tokens pass it."""
        if self._transcript.is_plain:
            return {}
        taken = self._divergence.taken(self._transcript.new_tokens) if self._divergence else ()
        penalties = dict.fromkeys(taken, _DIVERGENCE_PENALTY * self._weight)
        if self._transcript.new_tokens < self._min_tokens:
            penalties |= dict.fromkeys(self._end_tokens, _BACKTRACK_PENALTY)
        return penalties | dict.fromkeys(self._transcript.discouraged, _BACKTRACK_PENALTY)

    def steer(self, candidates: Candidates, row: Row) -> Candidates:
        """Reweights only the tokens that passed the chain, so it cannot promote nonsense."""
        is_steered = (self.contrasts or self._divergence) and not self._transcript.is_plain
        if len(candidates) < 2 or not is_steered:
            return candidates
        tokens, logits = candidates.tokens, candidates.logits
        if self.contrasts:
            log_p = log_probabilities(row, tokens)
            logits = logits + sum(contrast.gains(tokens, log_p) for contrast in self.contrasts)
        if self._divergence:
            before, position = self._transcript.tokens[-1], self._transcript.new_tokens
            logits = logits - self._weight * self._divergence.overlap(before, tokens, position)
        return replace(candidates, logits=logits)

    def record(self, token: int) -> None:
        """Tells the other choices of a token that is about to be appended, or likely to be."""
        if self._divergence and not self._transcript.is_plain:
            self._divergence.record(self._transcript.tokens[-1], token, self._transcript.new_tokens)


def _divergence(request: Request, vocab: Vocab) -> Divergence:
    siblings = request.siblings or Siblings()
    earlier = Divergence(siblings, -1, (), vocab)
    # A request's choices share `siblings`, so the first records the earlier texts for all.
    for text in () if request.siblings and request.choice else request.settings.earlier_texts:
        healed = request.layout.healing.text
        tokens = tokenize_continuation(vocab, healed.decode() + text)
        ends = accumulate(len(vocab.piece(token)) for token in tokens)
        in_prompt = sum(end <= len(healed) for end in ends)
        pairs = zip([request.prompt[-1], *tokens], tokens, strict=False)
        for position, pair in enumerate(islice(pairs, in_prompt, None)):
            earlier.record(*pair, position)
    return Divergence(siblings, request.choice, request.prompt, vocab)
