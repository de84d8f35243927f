"""The tokens that one step draws from."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from entropy_sampler.sampling.rows import Floats, Tokens


@dataclass(frozen=True, slots=True)
class Candidates:
    """Likeliest first. Plain sampling draws in proportion to `exp(logits / temperature)`."""

    tokens: Tokens
    logits: Floats
    temperature: float
    log_p: Floats | None
    """Over the whole vocabulary, so the probabilities do not sum to 1. None if not needed."""

    def __len__(self) -> int:
        return len(self.tokens)

    def chances(self) -> Floats:
        """The probabilities of sampling without look-ahead."""
        if self.temperature == 0:
            return np.where(np.arange(len(self)) == self.logits.argmax(), 1.0, 0.0)
        with np.errstate(over="ignore"):
            weights: Floats = np.exp((self.logits - self.logits.max()) / self.temperature)
        return weights / float(weights.sum())

    def confident(self, threshold: float) -> int | None:
        """The index of the top candidate, if its probability reaches the threshold.

        That must hold both in the model's own row and after the temperature and any steering.
        """
        top = int(self.logits.argmax())
        if threshold >= 1 or self.log_p is None or math.exp(self.log_p[top]) < threshold:
            return None
        return top if self.chances()[top] >= threshold else None

    def unless_stopping(self, is_end: NDArray[np.bool_], uniform: float) -> Self | None:
        """Draws whether the text ends here. If so None, and otherwise the non-end candidates."""
        ends = is_end[self.tokens]
        if not ends.any():
            return self
        if ends.all() or uniform < self.chances()[ends].sum():
            return None
        log_p = None if self.log_p is None else self.log_p[~ends]
        return replace(self, tokens=self.tokens[~ends], logits=self.logits[~ends], log_p=log_p)
