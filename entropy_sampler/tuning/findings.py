"""Analyses a run. Settings are chosen on one half of the prompts, and evaluated on the other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from entropy_sampler.errors import TuningError
from entropy_sampler.sampling.rows import Floats
from entropy_sampler.tuning import frontier
from entropy_sampler.tuning.frontier import Estimate, estimate
from entropy_sampler.tuning.grid import GRID, REFERENCE, Configuration
from entropy_sampler.tuning.measures import MEASURES, MeasureTables
from entropy_sampler.tuning.plan import Plan
from entropy_sampler.tuning.store import Key, Sample, Score

Standing = Literal["ahead", "behind", "no clear difference", "too little data", "not comparable"]


@dataclass(frozen=True, slots=True)
class Row:
    """One configuration's measures on each half of the prompts."""

    configuration: Configuration
    settings_id: int
    choosing: Mapping[str, float | None]
    reporting: Mapping[str, Estimate]
    on_frontier: bool
    is_best: bool
    """Whether it is the best of its family."""
    is_within_loss: bool

    @property
    def name(self) -> str:
        return f"{self.configuration.family} ({self.configuration.label})"

    @property
    def marker(self) -> str:
        return "*" if self.is_best else "+" if self.on_frontier else ""


@dataclass(frozen=True, slots=True)
class Comparison:
    """The user's family against one rival."""

    rival: str
    gap: Estimate
    coherence_range: list[float] | None
    gaps_at: Mapping[str, Estimate]
    """For each configuration on our frontier, by its label."""

    @property
    def verdict(self) -> Standing:
        if self.gap.value is None:
            return "not comparable"
        if self.gap.low is None or self.gap.high is None:
            return "too little data"
        if self.gap.low > 0:
            return "ahead"
        return "behind" if self.gap.high < 0 else "no clear difference"


@dataclass(frozen=True, slots=True)
class Preference:
    """What blind ballots say of one configuration against another."""

    half: str
    """`choosing`, `reporting` or `both`."""
    ours: str
    theirs: str
    pairs: int
    prompts: int
    preferred: Estimate
    """The share of pairs that ours won. Judges are averaged, and a tie counts as half."""
    sense_gap: Estimate
    """Our sense rating minus theirs."""
    judges: Sequence[str]
    by_kind: "Mapping[str, Preference]" = field(default_factory=dict)
    """The same for each kind of prompt, if there are several."""


@dataclass(frozen=True, slots=True)
class Findings:
    model: str
    plan: Plan
    samples: Mapping[Key, Sample]
    scores: Mapping[Key, Score]
    choosing: Sequence[int]
    reporting: Sequence[int]
    unfinished_prompts: int
    short_pools: int
    """The number of (configuration, prompt) pairs whose samples were too short to measure."""
    max_loss: float
    rows: Sequence[Row]
    pick: Row
    """The best configuration on the choosing half."""
    doubt: str | None
    """Why the reporting half does not confirm `pick`, or None if it does."""
    comparisons: Sequence[Comparison]
    scout: str | None = None
    """The scout model of a run from an earlier release, which changed its samples."""
    preferences: Sequence[Preference] = ()

    @property
    def recommended(self) -> Row | None:
        return None if self.doubt else self.pick

    @property
    def both(self) -> list[int]:
        return sorted([*self.choosing, *self.reporting])

    @property
    def has_intervals(self) -> bool:
        return len(self.reporting) >= frontier.MIN_PROMPTS

    @property
    def has_favourites(self) -> bool:
        """Whether ballots were read on the choosing half."""
        return any(each.half == "choosing" for each in self.preferences)

    @property
    def generated_by(self) -> str:
        return f"{self.model} with {self.scout} as scout" if self.scout else self.model

    @property
    def family(self) -> str:
        return self.plan.family

    @property
    def sections(self) -> dict[str, list[Row]]:
        """The rows of each family."""
        sections: dict[str, list[Row]] = {}
        for row in self.rows:
            sections.setdefault(row.configuration.family, []).append(row)
        return sections

    @property
    def best(self) -> list[Row]:
        """Each family's best: the reference, the user's family, and then the rivals."""
        return [row for row in self.rows if row.is_best]


def find(
    model: str,
    plan: Plan,
    samples: Mapping[Key, Sample],
    scores: Mapping[Key, Score],
    max_loss: float,
) -> Findings:
    """A prompt counts only once every configuration has all its samples and scores."""
    unfinished = {key.prompt for key in plan.keys_to_generate() if key not in samples}
    unfinished |= {key.prompt for key in plan.keys_to_score() if key not in scores}
    finished = [index for index in range(len(plan.prompts)) if index not in unfinished]
    choosing, reporting = (
        [index for index in half if index not in unfinished] for half in plan.halves
    )
    if not (choosing and reporting):
        raise TuningError(
            "too few prompts are generated and scored for a report. Repeat the command that "
            "began the run to resume it."
        )
    tables = MeasureTables(plan, finished, samples, scores)
    checkable = [index for index in finished if plan.prompts[index].answers]

    def resample(name: str, half: Sequence[int]) -> Floats:
        prompts = checkable if name == "accuracy" else half
        return tables.values(name, prompts, frontier.resampling_weights(len(prompts)))

    chosen_on = {name: resample(name, choosing)[0] for name in MEASURES}
    reported = {name: resample(name, reporting) for name in MEASURES}
    coherence, variety = chosen_on["coherence"], chosen_on["variety"]
    if np.isnan(variety).all():
        raise TuningError("the samples are empty, or too short to measure. Check the settings.")
    floor = coherence[0] - max_loss

    def merit(index: int) -> tuple[bool, float]:
        """A sort key: variety for those within `max_loss`, and coherence for the rest."""
        is_within = bool(coherence[index] >= floor)
        value = variety[index] if is_within else coherence[index]
        return is_within, -np.inf if np.isnan(value) else value

    families: dict[str, list[int]] = {}
    for index, configuration in enumerate(plan.configurations):
        if configuration.family != GRID or plan.family == GRID:
            families.setdefault(configuration.family, []).append(index)
    frontiers = {
        name: frontier.find_frontier(members, coherence, variety)
        for name, members in families.items()
    }
    best = [max(members, key=merit) for members in families.values()]
    rows = [
        Row(
            configuration=configuration,
            settings_id=plan.settings_ids[index],
            choosing={
                name: estimate(chosen_on[name][index : index + 1]).value for name in MEASURES
            },
            reporting={name: estimate(reported[name][:, index]) for name in MEASURES},
            on_frontier=index in frontiers.get(configuration.family, ()),
            is_best=index in best,
            is_within_loss=merit(index)[0],
        )
        for index, configuration in enumerate(plan.configurations)
    ]
    ours, *rivals = (name for name in families if name != REFERENCE)
    comparisons = [
        _compare(rival, frontiers[ours], frontiers[rival], plan, reported) for rival in rivals
    ]
    pick = max(range(len(rows)), key=merit)
    return Findings(
        model=model,
        plan=plan,
        samples=samples,
        scores=scores,
        choosing=choosing,
        reporting=reporting,
        unfinished_prompts=len(unfinished),
        short_pools=tables.count_missing("variety", [*choosing, *reporting]),
        max_loss=max_loss,
        rows=rows,
        pick=rows[pick],
        doubt=_doubt(pick, rows[pick].is_within_loss, reported, comparisons, max_loss),
        comparisons=comparisons,
    )


def _doubt(
    pick: int,
    is_within_loss: bool,
    reported: Mapping[str, Floats],
    comparisons: Sequence[Comparison],
    max_loss: float,
) -> str | None:
    gains = {
        name: estimate(reported[name][:, pick] - reported[name][:, 0])
        for name in ("variety", "coherence")
    }
    measure = "variety" if is_within_loss else "coherence"
    if (min_gain := gains[measure].low) is None:
        return "there are too few prompts to check it"
    if comparisons and all(each.gap.low is None for each in comparisons):
        return "no rival could be compared with the grid"
    if pick and min_gain <= 0:
        return f"on the reporting half its {measure} was not clearly above the reference's"
    if is_within_loss and (gains["coherence"].value or 0) < -max_loss:
        return "on the reporting half it lost more coherence than --max-loss allows"
    return None


def _compare(
    rival: str, ours: list[int], theirs: list[int], plan: Plan, reported: Mapping[str, Floats]
) -> Comparison:
    """Both sides see the same resampled prompts, so each prompt's difficulty cancels out."""
    if not (ours and theirs):
        return Comparison(rival, Estimate(), None, {})
    draws = list(zip(reported["coherence"], reported["variety"], strict=True))
    gaps = np.array([frontier.mean_gap(ours, theirs, *draw) for draw in draws])
    at_points = np.array([frontier.gaps_at_points(ours, theirs, *draw) for draw in draws])
    ends = frontier.shared_range(ours, theirs, reported["coherence"][0])
    labels = [plan.configurations[index].label for index in ours]
    return Comparison(
        rival,
        estimate(gaps),
        None if ends is None else ends.tolist(),
        dict(zip(labels, map(estimate, at_points.T), strict=True)),
    )
