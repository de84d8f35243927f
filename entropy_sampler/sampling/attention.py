"""Entropix as first published: the logits and attention weights choose each token's settings."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from entropy_sampler.config.settings import Settings
from entropy_sampler.events import Attention, Mode
from entropy_sampler.sampling.entropix import Uncertainty

_MIN_TEMPERATURE = 0.01  # High agreement could take the formula's temperature below zero.


def measure_attention(scores: NDArray[np.float32], weights: NDArray[np.float32]) -> Attention:
    """Both arrays have a row for each head, and a column for each position."""
    entropies = -(weights * np.log2(np.maximum(weights, 1e-30))).sum(axis=1)
    return Attention(
        entropy=float(entropies.mean()),
        varentropy=float(entropies.var()),
        agreement=float(np.abs(weights - weights.mean(axis=0)).mean()),
        interaction=float(np.abs(scores).mean()),
    )


def choose_draw(
    uncertainty: Uncertainty, attention: Attention, base: Settings
) -> tuple[Mode, Settings]:
    """`base` has the temperature, top-p and top-k that the formulas start from."""
    (entropy, varentropy), temperature, k, p = uncertainty, base.temperature, base.top_k, base.top_p
    if entropy < 0.1 and varentropy < 0.1:
        return "argmax", replace(base, top_k=1)
    if entropy > 3 and varentropy < 0.1:
        scale = 1.3 + 0.2 * attention.entropy
        return "think", replace(base, temperature=min(1.5, temperature * scale))
    if entropy < 5 < varentropy:
        scale, k = 1.2 + 0.03 * attention.interaction, int(k * (1.5 - 0.5 * attention.agreement))
        return "sample", replace(base, temperature=min(1.5, temperature * scale), top_k=max(5, k))
    if entropy > 5 and varentropy > 5:
        scale, p = 2 + 0.5 * attention.varentropy, p - 0.2 * attention.entropy
        return "resample", replace(base, temperature=max(2, temperature * scale), top_p=max(0.5, p))
    logit_spread, head_spread = entropy + varentropy, attention.entropy + attention.varentropy
    scale = 1 + 0.3 * logit_spread + 0.2 * head_spread - 2 * attention.agreement
    k = round(k * (1 + 0.3 * attention.interaction - 2 * attention.agreement))
    return "adaptive", replace(
        base,
        temperature=max(_MIN_TEMPERATURE, temperature * scale),
        top_p=min(1, max(0.1, p * (1 + 0.1 * attention.varentropy))),
        top_k=min(100, max(1, k)),
        min_p=min(0.5, max(0.01, 0.01 * (2 - 0.5 * logit_spread))),
    )
