"""The repetition penalties and DRY, as in llama.cpp."""

import math
from collections.abc import Sequence

import numpy as np

from entropy_sampler.config.settings import Settings
from entropy_sampler.config.stages import COMPLETION
from entropy_sampler.sampling.pool import Pool
from entropy_sampler.sampling.rows import Tokens
from entropy_sampler.text.vocabulary import Vocabulary

_BREAKER_BYTES = 40
_BREAKER_TOKENS = 20
_LONGEST_REPEAT = 512
_LOG_LARGEST_PENALTY = 69.0  # 1e30


def penalise_repeats(pool: Pool, history: Sequence[int], settings: Settings) -> None:
    last_n = pool.generated if settings.repeat_last_n == COMPLETION else settings.repeat_last_n
    tokens, counts = np.unique(_window(history if last_n else (), last_n), return_counts=True)
    logits = pool.row[tokens].astype(np.float64)
    logits *= np.where(logits > 0, 1 / settings.repeat_penalty, settings.repeat_penalty)
    logits -= pool.scale * (counts * settings.frequency_penalty + settings.presence_penalty)
    pool.set_logits(tokens, logits)


class Dry:
    """Penalises a token by the length of the earlier passage that it would continue to repeat."""

    def __init__(self, settings: Settings, vocab: Vocabulary) -> None:
        self._settings = settings
        self._vocab = vocab
        self._breakers = [b.encode()[:_BREAKER_BYTES] for b in settings.dry_sequence_breakers if b]
        self._tails: dict[int, list[list[int]]] = {}

    def apply(self, pool: Pool, history: Sequence[int]) -> None:
        settings = self._settings
        window = _window(history, settings.dry_penalty_last_n)
        if len(window) <= settings.dry_allowed_length:
            return
        ends, lengths = _repeats(window, settings.dry_allowed_length)
        if not len(ends):
            return
        lengths = np.minimum(lengths, self._since_breaker(window, int(lengths.max())))
        order = (-lengths).argsort(kind="stable")
        tokens, firsts = np.unique(window[ends[order] + 1], return_index=True)
        excess = lengths[order][firsts] - settings.dry_allowed_length
        is_breaker = np.array([[] in self._tails_of(token) for token in tokens.tolist()])
        hit = (excess >= 0) & ~is_breaker
        growth = np.minimum(excess[hit] * math.log(settings.dry_base), _LOG_LARGEST_PENALTY)
        penalty = pool.scale * settings.dry_multiplier * np.exp(growth)
        pool.set_logits(tokens[hit], pool.row[tokens[hit]] - penalty)

    def _since_breaker(self, window: Tokens, enough: int) -> int:
        """Tokens since the last breaker ended, which is as far back as a repeat may reach."""
        recent = window[-(enough + _BREAKER_TOKENS + 1) :].tolist()
        for at in reversed(range(len(recent))):
            tails = self._tails_of(recent[at])
            if found := [len(t) for t in tails if recent[at + 1 : at + 1 + len(t)] == t]:
                return len(recent) - 1 - at - max(found)
        return enough

    def _tails_of(self, token: int) -> list[list[int]]:
        """For each breaker that starts in this token, the tokens that finish it."""
        if token not in self._tails:
            piece, rests = self._vocab.piece(token, special=True), list[bytes]()
            for breaker in (each for each in self._breakers if each[0] in piece):
                overlaps = [n for n in range(1, len(breaker)) if piece.endswith(breaker[:n])]
                rests += [b""] if breaker in piece else [breaker[n:] for n in overlaps]
            self._tails[token] = [self._tokens_of(rest)[:_BREAKER_TOKENS] for rest in rests]
        return self._tails[token]

    def _tokens_of(self, rest: bytes) -> list[int]:
        return self._vocab.tokenize(rest.decode(errors="replace")) if rest else []


def _window(history: Sequence[int], last_n: int) -> Tokens:
    return np.array(history[-last_n:] if last_n > 0 else history, dtype=np.intp)


def _repeats(window: Tokens, shortest: int) -> tuple[Tokens, Tokens]:
    """The positions at which the window's last tokens also occur earlier, and the match lengths."""
    last = len(window) - 1
    ends = np.arange(last) if shortest == 0 else (window[:last] == window[last]).nonzero()[0]
    lengths = np.zeros(len(ends), dtype=np.intp)
    padded = np.concatenate([np.full(_LONGEST_REPEAT, -1), window])
    matching, start = np.arange(len(ends)), 0
    # Most matches end within a few tokens, so they are compared in growing blocks.
    for stop in (4, 16, 64, 128, 256, _LONGEST_REPEAT):
        back = _LONGEST_REPEAT - np.arange(start, stop)
        same = padded[ends[matching, None] + back] == padded[last + back]
        is_whole = same.all(axis=1)
        lengths[matching] += np.where(is_whole, stop - start, same.argmin(axis=1))
        matching, start = matching[is_whole], stop
        if not len(matching):
            break
    return ends[lengths >= shortest], lengths[lengths >= shortest]
