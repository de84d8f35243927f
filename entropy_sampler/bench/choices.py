"""How much the choices for one prompt overlap, with and without `divergence`."""

import statistics
from dataclasses import replace
from typing import Any

from entropy_sampler.bench.common import PROMPTS, describe_setup, prompt_tokens
from entropy_sampler.engine.request import Request
from entropy_sampler.options import LoadOptions
from entropy_sampler.sampling.divergence import Siblings
from entropy_sampler.sampling.vocabulary import tokenize_continuation
from entropy_sampler.settings import Settings
from entropy_sampler.startup.loading import open_model
from entropy_sampler.terminal import progress
from entropy_sampler.tuning import texts
from entropy_sampler.tuning.batches import open_batch_engine, run_tasks
from entropy_sampler.tuning.store import Key

_CHOICES = 5
METHODS = ("divergence=0", "divergence=2")


def run(options: LoadOptions, methods: list[str], tokens: int, repeats: int) -> dict[str, Any]:
    """A method is some settings, as in `divergence=2,temperature=0.8`."""
    base = Settings(max_tokens=tokens)
    ways = [base.updated(dict(p.partition("=")[::2] for p in m.split(","))) for m in methods]
    results = []
    with open_model(options) as model, progress("Writing and scoring") as show:
        engine = open_batch_engine(model, options, 3 * _CHOICES)
        prompts = [prompt_tokens(model, number, options=options) for number in range(repeats)]
        for method, settings in zip(methods, ways, strict=True):
            writing = [
                (Key(0, number, choice), replace(request, choice=choice))
                for number, prompt in enumerate(prompts)
                for request in [
                    Request(prompt, replace(settings, seed=number), siblings=Siblings())
                ]
                for choice in range(_CHOICES)
            ]
            written = {each.sample.key: each.sample.text for each in run_tasks(engine, writing)}
            scoring = [
                (key, Request(prompt + reply, Settings(max_tokens=0), scores_from=len(prompt)))
                for key, text in sorted(written.items())
                for prompt, reply in [
                    (prompts[key.prompt], tokenize_continuation(model.vocab, text))
                ]
            ]
            scores = [each.score for each in run_tasks(engine, scoring)]
            overlaps = [
                texts.overlap(
                    [written[Key(0, n, c)] for c in range(_CHOICES)], PROMPTS[n % len(PROMPTS)]
                )
                for n in range(repeats)
            ]
            row: dict[str, Any] = {"method": method}
            for name in texts.Overlap._fields:
                known = [v for each in overlaps if (v := getattr(each, name)) is not None]
                row[f"shared_{name}"] = statistics.fmean(known) if known else None
            coherence = sum(s.logprob for s in scores) / max(1, sum(s.tokens for s in scores))
            results.append(row | {"coherence": coherence})
            show(len(results) / len(methods))
        setup = describe_setup(model, options) | {"prompts": repeats, "choices": _CHOICES}
    return {"setup": setup, "results": results}
