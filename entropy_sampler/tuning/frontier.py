"""Bootstrap intervals, and comparing Pareto frontiers by their variety at equal coherence."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from entropy_sampler.sampling.rows import Floats

RESAMPLINGS = 2000
MIN_PROMPTS = 5
_MAX_UNDEFINED = 0.1


@dataclass(frozen=True, slots=True)
class Estimate:
    """A value, with a 95% bootstrap interval over prompts."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


def resampling_weights(prompts: int) -> Floats:
    """A row of ones, then one row per bootstrap resample if there are enough prompts."""
    weights = np.ones((1, prompts))
    if prompts < MIN_PROMPTS:
        return weights
    # Drawing all n gives intervals that are too narrow. n - 3 matches Student's t interval.
    drawn = np.random.default_rng(0).multinomial(prompts - 3, weights[0] / prompts, RESAMPLINGS)
    return np.vstack([weights, drawn])


def estimate(values: Floats) -> Estimate:
    """`values` has one value for each row of `resampling_weights`."""
    if np.isnan(values[0]):
        return Estimate()
    defined = values[1:][~np.isnan(values[1:])]
    if len(defined) < RESAMPLINGS * (1 - _MAX_UNDEFINED):
        return Estimate(float(values[0]))
    return Estimate(float(values[0]), *np.percentile(defined, [2.5, 97.5]).tolist())


def mean_over_prompts(by_prompt: Sequence[Sequence[float]]) -> Estimate:
    """The mean of all the values. Those of one prompt are resampled together."""
    if not any(by_prompt):
        return Estimate()
    weights = resampling_weights(len(by_prompt))
    with np.errstate(invalid="ignore"):
        return estimate((weights @ [*map(sum, by_prompt)]) / (weights @ [*map(len, by_prompt)]))


def find_frontier(members: Sequence[int], coherence: Floats, variety: Floats) -> list[int]:
    """The Pareto-optimal members, most coherent first."""
    measured = [index for index in members if not np.isnan(coherence[index] + variety[index])]
    frontier: list[int] = []
    for index in sorted(measured, key=lambda index: (-coherence[index], -variety[index])):
        if not frontier or variety[index] > variety[frontier[-1]]:
            frontier.append(index)
    return frontier


def variety_at(
    levels: Floats, frontier: Sequence[int], coherence: Floats, variety: Floats
) -> Floats:
    """Interpolates linearly between the frontier's points. NaN beyond its ends."""
    x, y = coherence[list(frontier)], variety[list(frontier)]
    order = np.argsort(x)
    return np.interp(levels, x[order], y[order], left=np.nan, right=np.nan)


def shared_range(ours: Sequence[int], theirs: Sequence[int], coherence: Floats) -> Floats | None:
    spans = coherence[list(ours)], coherence[list(theirs)]
    ends = np.array([np.max([s.min() for s in spans]), np.min([s.max() for s in spans])])
    return ends if ends[0] <= ends[1] else None


def mean_gap(
    ours: Sequence[int], theirs: Sequence[int], coherence: Floats, variety: Floats
) -> float:
    """Our variety minus theirs, averaged over the coherence that both frontiers cover."""
    if (ends := shared_range(ours, theirs, coherence)) is None:
        return np.nan
    # The gap is linear between these levels, so the trapezoid rule is exact.
    levels = np.unique(np.clip(coherence[[*ours, *theirs]], *ends))
    gaps = variety_at(levels, ours, coherence, variety)
    gaps -= variety_at(levels, theirs, coherence, variety)
    return float(np.trapezoid(gaps, levels) / np.ptp(ends) if len(levels) > 1 else gaps[0])


def gaps_at_points(
    ours: Sequence[int], theirs: Sequence[int], coherence: Floats, variety: Floats
) -> Floats:
    """Each of our points' variety, minus their frontier's at the same coherence."""
    return variety[list(ours)] - variety_at(coherence[list(ours)], theirs, coherence, variety)
