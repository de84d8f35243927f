"""The findings in words, for the terminal and the page alike."""

from entropy_sampler.terminal import counted
from entropy_sampler.tuning.findings import Comparison, Findings, Preference
from entropy_sampler.tuning.frontier import FEWEST_PROMPTS, Estimate
from entropy_sampler.tuning.grid import GRID, LOOK_AHEAD
from entropy_sampler.tuning.judging import PASS_MARK, Judgement


def with_interval(found: Estimate, form: str = "{:+.3f}") -> str:
    if found.value is None:
        return "-"
    if found.low is None or found.high is None:
        return form.format(found.value)
    return f"{form} ({form} to {form})".format(found.value, found.low, found.high)


def describe_run(findings: Findings) -> str:
    plan = findings.plan
    size = sum(each.family in (LOOK_AHEAD, GRID) for each in plan.configurations)
    text = (
        f"Written by {findings.written_by}, and scored by {plan.scorer}. Settings were chosen on "
        f"{counted(len(findings.choosing), 'prompt')}, and are reported on "
        f"{len(findings.reporting)} more, with {counted(plan.seeds, 'seed')} each. Each family has "
        f"{counted(size, 'configuration')}."
    )
    if findings.unfinished_prompts:
        text += f" Unfinished, and left out: {counted(findings.unfinished_prompts, 'prompt')}."
    if findings.short_pools:
        text += (
            f" In {counted(findings.short_pools, 'case')} a configuration's texts for a prompt "
            "were too short to count towards its variety."
        )
    return text


def describe_intervals(findings: Findings) -> str:
    """A sentence to follow another."""
    if findings.has_intervals:
        return " Intervals are 95%, by bootstrap over prompts."
    return f" There are no intervals, which take {FEWEST_PROMPTS} prompts in the reporting half."


def describe_preference(found: Preference) -> str:
    prompts = "both halves" if found.half == "both" else f"the {found.half} half"
    text = (
        f"Blind ballots on {prompts}: {found.ours} was preferred to {found.theirs} in "
        f"{with_interval(found.preferred, '{:.0%}')} of {counted(found.pairs, 'pair')}, for "
        f"{counted(found.prompts, 'prompt')}."
    )
    if found.sense_gap.value is not None:
        text += f" Its sense was rated {with_interval(found.sense_gap, '{:+.2f}')}."
    return f"{text} Judged by {', '.join(found.judges)}."


def describe_comparison(family: str, comparison: Comparison) -> str:
    opening = f"{family} against {comparison.rival}: {comparison.verdict}."
    if comparison.gap.value is None:
        return f"{opening} Their frontiers share no level of coherence; widen the grid."
    text = f"{opening} The gap in variety at equal coherence is {with_interval(comparison.gap)}."
    if comparison.gap.low is None:
        text += " An interval takes more prompts, or frontiers that overlap further."
    return text


def describe_recommendation(findings: Findings) -> str:
    best = findings.pick
    if findings.doubt:
        return (
            f"No recommendation. {best.name} led on the choosing half, but {findings.doubt}. "
            "Try more prompts or seeds, or a wider grid."
        )
    limit = f"at most {findings.max_loss:g} nats a token below the reference's coherence"
    reason = f"the most varied that was {limit}"
    if not best.is_within_loss:
        reason = f"the most coherent, as none was {limit}"
    return (
        f"Recommended: {best.configuration.family}, {best.configuration.label}. "
        f"On the choosing half it was {reason}."
    )


def describe_judgement(family: str, judgement: Judgement) -> list[str]:
    if not judgement.control_pairs:
        return ["The judge was not used, as the samples are too short to check it on."]
    check = (
        f"The judge, {judgement.judge}, told a text from its scrambled copy in "
        f"{judgement.control_passed} of {judgement.control_pairs} pairs."
    )
    if not judgement.is_trusted:
        check += f" It needs {PASS_MARK:.0%}, so it was not used."
    bias = f"Of its {judgement.verdicts} replies, {judgement.unreadable} were unreadable."
    if judgement.first_place_share is not None:
        bias += f" It chose the first text in {judgement.first_place_share:.0%} of the rest."
    matches = [
        f"Model-labelled: it preferred the best of {family} to that of {match.rival} in "
        f"{with_interval(match.preferred, '{:.0%}')} of verdicts, over {match.pairs} pairs."
        for match in judgement.matches
    ]
    return [check, bias, *matches]
