"""Computes every measure for each configuration and prompt.

Each measure is a ratio of two sums over prompts. With one table of numerators and one of
denominators, any subset or resample of the prompts is then a weighted sum.
"""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from entropy_sampler.files.prompts import Prompt
from entropy_sampler.sampling.loops import RUN_WORDS
from entropy_sampler.sampling.rows import Floats
from entropy_sampler.text.profile import Profile
from entropy_sampler.tuning import texts
from entropy_sampler.tuning.plan import Plan
from entropy_sampler.tuning.store import Key, Sample, Score

_Ratio = tuple[float, float]
_NGRAM_SIZES = (1, 2, 3)


@dataclass(frozen=True, slots=True)
class Measure:
    heading: str
    form: str
    meaning: str

    def show(self, value: float | None) -> str:
        return "-" if value is None else self.form.format(value)


MEASURES: Mapping[str, Measure] = {
    "variety": Measure("variety", "{:.3f}", "The mean of distinct-1, 2 and 3."),
    **{
        f"distinct_{size}": Measure(
            f"distinct-{size}",
            "{:.3f}",
            f"The share of distinct {unit} in one prompt's samples, at equal length.",
        )
        for size, unit in zip(_NGRAM_SIZES, ("words", "word pairs", "word triples"), strict=True)
    },
    "similarity": Measure(
        "similarity", "{:.3f}", "The cosine between the word sets of two samples for one prompt."
    ),
    "coherence": Measure(
        "coherence", "{:.2f}", "The scorer's log-likelihood in nats per token. Higher is safer."
    ),
    "loops": Measure("loops", "{:.0%}", "Samples in which four words in a row occur three times."),
    "long_loops": Measure(
        "long loops", "{:.0%}", "Samples in which twelve words in a row occur three times."
    ),
    "sameness": Measure(
        "sameness",
        "{:.1%}",
        "The share of word triples that two samples for one prompt have in common.",
    ),
    "slop": Measure("slop", "{:.1f}", "Slop list entries per 1,000 words."),
    "non_words": Measure(
        "non-words", "{:.2%}", "Lower-case words in neither the dictionary nor the prompt."
    ),
    "accuracy": Measure(
        "accuracy", "{:.0%}", "Correct replies, over all prompts that have an answer."
    ),
    "length": Measure("length", "{:.0f}", "Tokens in a sample."),
    "rows_per_token": Measure("rows", "{:.2f}", "Batch rows decoded per generated token."),
    "gated": Measure("gated", "{:.0%}", "Steps where the confidence threshold skipped look-ahead."),
    "overhead": Measure(
        "overhead", "{:.2f}x", "Time per token in the sweep, relative to the reference."
    ),
}


class MeasureTables:
    """Each measure's numerators and denominators, by configuration and prompt."""

    def __init__(
        self,
        plan: Plan,
        prompts: Sequence[int],
        samples: Mapping[Key, Sample],
        scores: Mapping[Key, Score],
    ) -> None:
        shape = (2, len(plan.settings_ids), len(plan.prompts))
        self._tables = {name: np.zeros(shape) for name in MEASURES}
        for prompt in prompts:
            cells = [
                [samples[Key(number, prompt, repeat)] for repeat in range(plan.seeds)]
                for number in plan.settings_ids
            ]
            scored = [[scores.get(s.key) for s in cell[: plan.scored_seeds]] for cell in cells]
            for row, ratios in enumerate(_measure(plan.prompts[prompt], cells, scored)):
                slop = plan.slop_list_for(plan.configurations[row].settings)
                if slop and not plan.prompts[prompt].answers:
                    ratios["slop"] = _slop(plan.prompts[prompt], cells[row], slop)
                for name, ratio in ratios.items():
                    self._tables[name][:, row, prompt] = ratio

    def values(self, name: str, prompts: Sequence[int], weights: Floats) -> Floats:
        """For each row of weights on `prompts`, each configuration's value. NaN if it has none."""
        numerators, denominators = self._tables[name][:, :, prompts]
        with np.errstate(divide="ignore", invalid="ignore"):
            values: Floats = (weights @ numerators.T) / (weights @ denominators.T)
            values[~np.isfinite(values)] = np.nan
            return values / values[:, :1] if name == "overhead" else values

    def count_missing(self, name: str, prompts: Sequence[int]) -> int:
        return int((self._tables[name][1][:, prompts] == 0).sum())


def _measure(
    prompt: Prompt, cells: list[list[Sample]], scores: list[list[Score | None]]
) -> list[dict[str, _Ratio]]:
    """One prompt's ratios for each configuration. A cell holds one configuration's samples."""
    if prompt.answers:
        return [
            {"accuracy": (sum(texts.holds_answer(s.text, prompt.answers) for s in cell), len(cell))}
            for cell in cells
        ]
    prompt_words = texts.split_words(prompt.text)
    allowed = {word.lower() for word in prompt_words}
    is_english = texts.reads_as_english(prompt_words)
    measured, folded_cells = [], []
    for cell, scored in zip(cells, scores, strict=True):
        words = [texts.split_words(sample.text) for sample in cell]
        folded = [[word.casefold() for word in each] for each in words]
        tokens, known = sum(sample.tokens for sample in cell), list(filter(None, scored))
        ratios: dict[str, _Ratio] = {
            "coherence": (sum(s.logprob for s in known), sum(s.tokens for s in known)),
            "loops": (sum(map(texts.has_loop, folded)), len(cell)),
            "long_loops": (sum(texts.has_loop(each, RUN_WORDS) for each in folded), len(cell)),
            "length": (tokens, len(cell)),
            "rows_per_token": (sum(sample.rows for sample in cell), tokens),
            "gated": (sum(sample.gated_steps for sample in cell), tokens),
            "overhead": (sum(sample.seconds for sample in cell), tokens),
        }
        if (similarity := texts.mean_similarity(folded)) is not None:
            ratios["similarity"] = (similarity, 1)
        if (shared := texts.overlap([s.text for s in cell], prompt.text).trigrams) is not None:
            ratios["sameness"] = (shared, 1)
        if is_english:
            non_words = sum(texts.count_non_words(each, allowed) for each in words)
            ratios["non_words"] = (non_words, sum(map(len, words)))
        measured.append(ratios)
        folded_cells.append(folded)

    shares = zip(*(_distinct_shares(folded_cells, size) for size in _NGRAM_SIZES), strict=True)
    for ratios, by_size in zip(measured, shares, strict=True):
        if len(found := [share for share in by_size if share is not None]) == len(_NGRAM_SIZES):
            ratios |= {f"distinct_{n}": (s, 1) for n, s in zip(_NGRAM_SIZES, found, strict=True)}
            ratios["variety"] = (statistics.fmean(found), 1)
    return measured


def _slop(prompt: Prompt, cell: list[Sample], listed: Profile) -> _Ratio:
    found = sum(texts.count_listed(sample.text, prompt.text, listed) for sample in cell)
    return 1000 * found, sum(len(texts.split_words(sample.text)) for sample in cell)


def _distinct_shares(cells: list[list[list[str]]], size: int) -> list[float | None]:
    """Distinct-n at the shortest cell's length. Cells under half the median are left out."""
    counts = [list(texts.count_ngrams(cell, size).values()) for cell in cells]
    totals = [sum(each) for each in counts]
    min_total = max(1, statistics.median(totals) / 2)
    draws = min((total for total in totals if total >= min_total), default=0)
    return [
        texts.expected_distinct(each, draws) / draws if total >= min_total else None
        for each, total in zip(counts, totals, strict=True)
    ]
