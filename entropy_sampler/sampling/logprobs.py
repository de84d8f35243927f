"""Log-probabilities as the model gave them, before biases, filters and temperature."""

import math
from dataclasses import dataclass

from entropy_sampler.sampling.rows import Row, log_sum_exp, top_tokens

_IMPOSSIBLE = -9999.0  # JSON has no infinity; this is OpenAI's stand-in.


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    token: int
    logprob: float
    top: list[tuple[int, float]]
    """The likeliest tokens at its position, with their log-probabilities."""
    healed: bytes = b""
    """The end of the prompt that token healing removed, and all of these tokens start with."""


def score_token(row: Row, token: int, top_count: int, healed: bytes = b"") -> TokenLogprob:
    peak = float(row.max())
    if not math.isfinite(peak):
        raise FloatingPointError
    normaliser = log_sum_exp(row, peak)
    top = top_tokens(row, top_count).tolist() if top_count else []
    logprob = max(_IMPOSSIBLE, row.item(token) - normaliser)
    return TokenLogprob(
        token, logprob, [(other, row.item(other) - normaliser) for other in top], healed
    )
