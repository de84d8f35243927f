"""The stages that drop tokens or set the temperature. Most follow llama.cpp's."""

import math
from collections.abc import Callable

import numpy as np

from entropy_sampler.sampling.pool import Pool
from entropy_sampler.sampling.rows import Floats, top_tokens

_FLAT = 1e-12


def top_n_sigma(pool: Pool, n: float) -> None:
    peak = pool.peak
    logits = pool.row if pool.is_unfiltered else pool.row[pool.tokens]
    # A token that DRY has penalised by 1e30 is as good as masked, and would swamp the deviation.
    if logits.min() < peak - 1e9:
        logits = logits[logits >= peak - 1e9]
    pool.keep_from(peak - n * float(logits.std()))


def top_p(pool: Pool, p: float, min_keep: int) -> None:
    def count(log_p: Floats) -> int:
        return int(np.searchsorted(np.cumsum(np.exp(log_p)), p)) + 1

    if pool.is_unfiltered:  # The top 512 nearly always suffice, which saves sorting the rest.
        normaliser = pool.log_normaliser()
        head = pool.row[top_tokens(pool.row, 512)].astype(np.float64) / pool.scale - normaliser
        if (needed := count(head)) <= len(head):
            pool.keep_top(max(needed, min_keep))
            return
    pool.keep_top(max(count(pool.log_probabilities()), min_keep))


def min_p(pool: Pool, p: float, min_keep: int) -> None:
    """Keeps the tokens that are at least `p` times as likely as the top one."""
    pool.keep_from(pool.peak + pool.scale * math.log(p), min_keep)


def typical(pool: Pool, p: float, min_keep: int) -> None:
    """Keeps the tokens whose surprise is nearest to the entropy, up to a mass of `p`."""
    log_p = pool.log_probabilities()
    order = np.abs(log_p + _entropy(log_p)).argsort(kind="stable")
    count = int(np.searchsorted(np.cumsum(np.exp(log_p[order])), p, side="right")) + 1
    pool.keep(pool.tokens[np.sort(order[: max(count, min_keep)])])


def tail_free(pool: Pool, z: float, min_keep: int) -> None:
    """Cuts by the second derivative of the sorted probabilities. The last two tokens always go."""
    curvature = np.abs(np.diff(np.exp(pool.log_probabilities()), n=2))
    total = curvature.sum()
    running = np.cumsum(curvature) / total if total > _FLAT else np.zeros_like(curvature)
    pool.keep_top(max(1, min_keep, int(np.count_nonzero(running <= z))))


def top_h(pool: Pool, share: float, min_keep: int) -> None:
    """Keeps the top tokens while their renormalised entropy is within `share` of the total."""
    log_p = pool.log_probabilities()
    p = np.exp(log_p)
    mass = np.cumsum(p)
    entropies = np.log(mass) - np.cumsum(p * log_p) / mass
    (beyond,) = (entropies > share * entropies[-1]).nonzero()
    if len(beyond):
        pool.keep_top(max(1, min_keep, int(beyond[0])))


def xtc(pool: Pool, threshold: float, min_keep: int, is_spared: Callable[[int], bool]) -> None:
    """Of the tokens that reach `threshold`, keeps only the least likely."""
    count = int(np.count_nonzero(np.exp(pool.log_probabilities()) >= threshold))
    if count < 2 or len(pool.tokens) - (count - 1) < min_keep:
        return
    if not any(map(is_spared, pool.tokens[:count].tolist())):
        pool.keep(pool.tokens[count - 1 :])


def temperature(pool: Pool, middle: float, spread: float, exponent: float) -> None:
    """With a `spread`, the flatter the distribution, the higher the temperature."""
    if spread > 0 and len(pool.tokens) > 1:
        flatness = _entropy(pool.log_probabilities()) / math.log(len(pool.tokens))
        low = max(0.0, middle - spread)
        middle = low + (middle + spread - low) * min(1.0, flatness) ** exponent
    pool.temperature = middle


def _entropy(log_p: Floats) -> float:
    return max(0.0, -float((np.exp(log_p) * log_p).sum()))
