"""From a row of logits to the candidates, and whether the text ends here."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from entropy_sampler.errors import SettingsError
from entropy_sampler.sampling.rows import Floats, Row, Tokens, log_sum_exp, top_tokens
from entropy_sampler.settings import BAN, MAX_CANDIDATES, Settings


@dataclass(frozen=True, slots=True)
class Candidates:
    """Likeliest first. `log_p` is over the whole row, so it does not sum to 1."""

    tokens: Tokens
    log_p: Floats

    def __len__(self) -> int:
        return len(self.tokens)


class CandidateFilter:
    """One request's biases, masks, filters and stopping rule."""

    def __init__(self, settings: Settings, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._settings = settings
        self._is_end = np.zeros(vocab_size, dtype=bool)
        self._is_end[list(end_tokens)] = True

        for token in settings.logit_bias:
            if not 0 <= token < vocab_size:
                raise SettingsError(
                    f"logit_bias names token {token}, but ids run from 0 to {vocab_size - 1}."
                )
        biases = {t: -math.inf if bias <= BAN else bias for t, bias in settings.logit_bias.items()}
        if settings.ignore_eos:
            biases |= dict.fromkeys(end_tokens, -math.inf)
        self._biased = np.array(list(biases), dtype=np.intp)
        self._biases = np.array(list(biases.values()), dtype=np.float32)
        if np.isinf(self._biases).sum() == vocab_size:
            raise SettingsError("logit_bias bans every token. Leave at least one.")

        limit = min(MAX_CANDIDATES, vocab_size) if settings.looks_ahead else vocab_size
        self._top_k = min(settings.top_k, limit) if settings.top_k > 0 else limit

    def select(self, row: Row) -> Candidates:
        """Biases, then top-k, top-p and min-p, in llama.cpp's order."""
        settings = self._settings
        if len(self._biased):
            row = row.copy()
            row[self._biased] += self._biases
        peak = float(row.max())
        if not math.isfinite(peak):
            raise FloatingPointError
        normaliser = log_sum_exp(row, peak)
        floor = peak + math.log(settings.min_p) if settings.min_p > 0 else -math.inf

        # top-p is a share of what top-k kept, so min-p may go first only if that sum is known.
        is_cut = self._top_k < len(row) and settings.top_p < 1
        tokens = top_tokens(row, self._top_k, -math.inf if is_cut else floor)
        log_p = row[tokens].astype(np.float64) - normaliser
        if settings.top_p < 1:
            mass = np.cumsum(np.exp(log_p))
            count = int(np.searchsorted(mass, settings.top_p * (mass[-1] if is_cut else 1))) + 1
            count = min(count, int(np.count_nonzero(row[tokens] >= floor)))
            tokens, log_p = tokens[:count], log_p[:count]
        return Candidates(tokens, log_p)

    def unless_stopping(self, candidates: Candidates, uniform: float) -> Candidates | None:
        """None with the chance that plain sampling would end the text; else the other tokens."""
        ends = self._is_end[candidates.tokens]
        if not ends.any():
            return candidates
        temperature = self._settings.temperature
        if temperature == 0 or ends.all():
            stops = bool(ends[0])
        else:
            with np.errstate(over="ignore"):
                weights = np.exp((candidates.log_p - candidates.log_p[0]) / temperature)
            stops = uniform < weights[ends].sum() / weights.sum()
        return None if stops else Candidates(candidates.tokens[~ends], candidates.log_p[~ends])
