"""How much the choices for one prompt overlap, with and without `divergence`."""

import statistics
from dataclasses import replace
from typing import Any

from entropy_sampler.bench.common import PROMPTS, describe_setup, prompt_tokens
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.request import Request, number_choices
from entropy_sampler.runtime.batches import batch_capacity, run_batch, score_request
from entropy_sampler.runtime.loader import Runtime
from entropy_sampler.terminal import with_progress
from entropy_sampler.text.vocabulary import tokenize_continuation
from entropy_sampler.tuning import texts

_CHOICES = 5
METHODS = ("divergence=0", "divergence=2")


def run(options: LoadOptions, methods: list[str], tokens: int, repeats: int) -> dict[str, Any]:
    """A method is some settings, as in `divergence=2,temperature=0.8`."""
    base = Settings(max_tokens=tokens)
    ways = [base.updated(dict(p.partition("=")[::2] for p in m.split(","))) for m in methods]
    results = []
    with Runtime(options, batch_capacity(3 * _CHOICES)) as runtime:
        model, engine = runtime.model, runtime.open_engine()
        prompts = [prompt_tokens(model, number, options=options) for number in range(repeats)]
        for method, settings in with_progress(
            "Writing", zip(methods, ways, strict=True), len(ways)
        ):
            requests = [
                ((number, request.choice), request)
                for number, prompt in enumerate(prompts)
                for request in number_choices(
                    [Request(prompt, replace(settings, seed=number))] * _CHOICES
                )
            ]
            written = {key: result.text for key, result, _ in run_batch(engine, requests)}
            scoring = [
                (key, score_request(prompts[key[0]], tokenize_continuation(model.vocab, text)))
                for key, text in sorted(written.items())
            ]
            jobs = [job for _, _, job in run_batch(engine, scoring)]
            logprobs = [each.logprob for job in jobs for each in job.output.prompt_logprobs]
            overlaps = [
                texts.overlap([written[n, c] for c in range(_CHOICES)], PROMPTS[n % len(PROMPTS)])
                for n in range(repeats)
            ]
            row: dict[str, Any] = {"method": method}
            for name in texts.Overlap._fields:
                known = [v for each in overlaps if (v := getattr(each, name)) is not None]
                row[f"shared_{name}"] = statistics.fmean(known) if known else None
            results.append(row | {"coherence": sum(logprobs) / max(1, len(logprobs))})
        setup = describe_setup(model, options) | {"prompts": repeats, "choices": _CHOICES}
    return {"setup": setup, "results": results}
