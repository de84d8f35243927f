"""Every pair of features: each one applies, or the caller is told that it does not."""

from dataclasses import replace
from itertools import combinations

import pytest
from support.driving import CHEAP_ROWS, drain

from entropy_sampler import Finished, Settings
from entropy_sampler.engine.plan import Capabilities, plan
from entropy_sampler.engine.request import Request
from entropy_sampler.errors import PromptError, SettingsError
from entropy_sampler.prompt.layout import PromptLayout
from entropy_sampler.sampling.chain import stage_order
from entropy_sampler.sampling.divergence import Siblings

CAN = Capabilities(max_length=512, cells=768, seq_ids=32, has_attention=True)
PROMPT = list(b"It was a dark night")


def always(_plan, _request):
    return True


def runs_stage(stage):
    def check(_plan, request):
        settings = request.settings
        is_set = stage == "top_p" and settings.strategy == "entropix"
        return stage in stage_order(settings) and not (settings.mirostat or is_set)

    return check


# name: (what turns it on, whether it applies). A warning has to hold the name.
FEATURES = {
    "alpha": ({"alpha": 0.5}, lambda _, request: request.settings.looks_ahead),
    "wave_period": ({"wave_period": 8}, lambda _, request: request.settings.looks_ahead),
    "depth": ({"depth": 3}, lambda _, request: request.settings.forks),
    "direction": ({"direction": "Run."}, lambda _, request: request.layout.is_chat),
    "fork_width": ({"fork_width": 3}, lambda p, r: p.fork_width == 3 or not r.settings.forks),
    "future_score": ({"future_score": lambda row: 0.5}, lambda _, r: r.settings.forks),
    "drafting": ({"max_draft_tokens": 4}, lambda p, _: p.max_draft_tokens == 4),
    "contrast_premise": ({"contrast_premise": 1}, lambda p, _: p.contrasts[0].weight == 1),
    "negative prompt": (
        {"negative_prompt": "x", "negative": (120,)},
        lambda p, _: p.contrasts[-1].prompt == (120,),
    ),
    "style": ({"style": "Plain."}, lambda _, request: request.layout.is_chat),
    "reasoning_budget": ({"reasoning_budget": 5}, lambda _, request: request.layout.is_chat),
    "chat": ({"is_chat": True}, always),
    "suffix": ({"suffix": " The end."}, lambda p, _: p.suffix_tokens > 0),
    "infill": ({"is_infill": True}, always),
    "divergence": ({"divergence": 1, "siblings": Siblings()}, always),
    "earlier_texts": ({"earlier_texts": ["a"]}, lambda _, request: request.settings.divergence),
    "grammar": ({"grammar": "root ::= [a-z ]+"}, always),
    "token_healing": ({"token_healing": "any"}, lambda _, request: not request.settings.grammar),
    "banned_strings": ({"banned_strings": ["e"]}, lambda _, request: request.settings.backtracks),
    "go_back": ({"go_back": True}, lambda _, request: request.settings.backtracks),
    "context_shift": ({"context_shift": True}, lambda p, _: p.kept_tokens is not None),
    "n_keep": ({"n_keep": 505}, always),
    "n_cache_reuse": ({"n_cache_reuse": 8}, lambda p, _: p.min_cache_reuse == 8),
    "scored prompt": ({"scores_from": 1}, always),
    "mirostat": ({"mirostat": 2}, always),
    "adaptive_target": ({"adaptive_target": 0.3}, lambda _, r: not r.settings.mirostat),
    "entropix": ({"strategy": "entropix"}, always),
    "attention": ({"strategy": "entropix-attention"}, always),
    "top_p": ({"top_p": 0.5}, runs_stage("top_p")),
    "dry_multiplier": ({"dry_multiplier": 0.8}, runs_stage("dry")),
    "samplers": ({"samplers": ["temperature"]}, always),
    "recurrent": ({"is_recurrent": True, "can_run_ahead": False, "can_shift": False}, always),
}
PAIRS = list(combinations(FEATURES, 2))


def asking_for(*names, can=CAN):
    values = {"max_tokens": 12, "seed": 1}
    for name in names:
        values |= FEATURES[name][0]

    def part_of(kind):
        return {name: value for name, value in values.items() if name in kind.__dataclass_fields__}

    settings = Settings().updated(part_of(Settings) | {"future_score": None})
    layout = PromptLayout(**part_of(PromptLayout))
    request = Request(PROMPT, settings, layout=layout, **part_of(Request))
    return request, replace(can, **part_of(Capabilities))


def test_in_every_pair_each_feature_applies_or_is_named():
    refused, warned = set(), set()
    for pair in PAIRS:
        request, can = asking_for(*pair)
        try:
            planned = plan(request, can)
        except (PromptError, SettingsError):
            refused.add(pair)
            continue
        for name in pair:
            is_named = any(warning.startswith(name) for warning in planned.warnings)
            assert bool(FEATURES[name][1](planned, request)) != is_named, (pair, planned.warnings)
            warned |= {name} if is_named else set()
    assert refused == {("negative prompt", "infill")}
    assert {"alpha", "drafting", "style", "context_shift", "top_p", "n_cache_reuse"} <= warned


def test_every_pair_runs_within_the_sequence_ids_of_its_plan(tiny, make_engine):
    options = {"draft_model": str(tiny.path), "attention": True}
    engine = make_engine(tiny, costs=CHEAP_ROWS, drafts=options)
    cache, lease, held = engine.runners[0].cache, engine.runners[0].cache.lease, []

    def counting_lease():
        held.append(engine.context.n_seq_max - len(cache.free_ids) + 1)
        return lease()

    cache.lease = counting_lease
    for pair in PAIRS:
        if {"recurrent", "drafting", "infill"} & {*pair}:  # They are the model's own.
            continue
        events, (request, _) = [], asking_for(*pair)
        job = engine.submit(engine.prepare(request, events.append))
        drain(engine)
        assert isinstance(events[-1], Finished), (pair, events[-1])
        assert events[-1].result.warnings == job.plan.warnings
        assert 1 <= max(held) <= job.plan.seq_ids, pair
        held.clear()


def test_what_cannot_run_is_refused_with_the_cure():
    with pytest.raises(SettingsError, match="--attention"):
        plan(*asking_for("attention", can=replace(CAN, has_attention=False)))
    with pytest.raises(SettingsError, match="fewer contrasts"):
        plan(*asking_for("contrast_premise", can=replace(CAN, seq_ids=3)))
