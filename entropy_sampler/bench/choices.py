"""How much several completions of one prompt overlap, with and without `divergence`."""

import statistics
from dataclasses import replace
from typing import Any

from entropy_sampler.bench.common import PROMPTS, Arguments, Report, encode_prompt, prompt_tokens
from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.request import Request, number_choices
from entropy_sampler.runtime.batches import batch_capacity, run_batch, score_request
from entropy_sampler.runtime.loader import Runtime
from entropy_sampler.terminal import with_progress
from entropy_sampler.text.vocabulary import tokenize_continuation
from entropy_sampler.tuning.texts import Overlap, overlap

_CHOICES = 5
_DEFAULT_METHODS = ("divergence=0", "divergence=2")


def run(args: Arguments) -> Report:
    """Here a method is a list of settings, such as `divergence=2,temperature=0.8`."""
    base, results = Settings(max_tokens=args.tokens).updated(args.settings), []
    methods = {
        method: base.updated(dict(pair.partition("=")[::2] for pair in method.split(",")))
        for method in args.methods or _DEFAULT_METHODS
    }
    with Runtime(args.options, batch_capacity(3 * _CHOICES)) as runtime:
        model, engine = runtime.model, runtime.open_engine()
        prompts = [prompt_tokens(model, n, options=args.options) for n in range(args.repeats)]
        for method, settings in with_progress("Generating", methods.items(), len(methods)):
            requests = []
            for n in range(args.repeats):
                tokens, layout = encode_prompt(model, n, 0, args.options, settings)
                request = Request(tokens, replace(settings, seed=n), layout=layout)
                requests += [((n, r.choice), r) for r in number_choices([request] * _CHOICES)]
            texts = {key: result.text for key, result, _ in run_batch(engine, requests)}
            scoring = [
                (key, score_request(prompts[key[0]], tokenize_continuation(model.vocab, text)))
                for key, text in sorted(texts.items())
            ]
            jobs = [job for _, _, job in run_batch(engine, scoring)]
            logprobs = [each.logprob for job in jobs for each in job.output.prompt_logprobs]
            overlaps = [
                overlap([texts[n, choice] for choice in range(_CHOICES)], PROMPTS[n % len(PROMPTS)])
                for n in range(args.repeats)
            ]
            row: dict[str, Any] = {"method": method}
            for name in Overlap._fields:
                known = [v for each in overlaps if (v := getattr(each, name)) is not None]
                row[f"shared_{name}"] = statistics.fmean(known) if known else None
            results.append(row | {"coherence": sum(logprobs) / max(1, len(logprobs))})
    return args.report(results, prompts=args.repeats, choices=_CHOICES)
