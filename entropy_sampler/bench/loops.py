"""Counts the long texts that repeat themselves, in chat and raw."""

from dataclasses import replace
from typing import Any

from entropy_sampler.bench.common import describe_setup
from entropy_sampler.engine.request import Request
from entropy_sampler.options import LoadOptions
from entropy_sampler.sampling.loops import RUN_WORDS
from entropy_sampler.settings import Settings
from entropy_sampler.startup.loading import open_model
from entropy_sampler.terminal import progress
from entropy_sampler.text.fitting import PromptFitter
from entropy_sampler.text.prompts import PromptEncoder
from entropy_sampler.tuning import texts
from entropy_sampler.tuning.batches import open_batch_engine, run_tasks
from entropy_sampler.tuning.prompts import BUILT_IN_PROMPTS, read_prompts
from entropy_sampler.tuning.store import Key

_PARALLEL = 16


def run(options: LoadOptions, changes: dict[str, Any], tokens: int, count: int) -> dict[str, Any]:
    """`count` texts of each kind, for `tune`'s prompts in turn. Raw ones may not end early."""
    listed = [prompt for prompt in read_prompts(BUILT_IN_PROMPTS) if not prompt.answers]
    results = []
    with open_model(options) as model:
        engine = open_batch_engine(model, options, _PARALLEL)
        encoder = PromptEncoder(model, engine.limits.max_length, options=options)
        for is_raw in (False, True):
            settings = Settings(max_tokens=tokens, ignore_eos=is_raw).updated(changes)
            prompts = [prompt for prompt in listed if prompt.raw == is_raw]
            fitted = [PromptFitter(encoder, settings).listed(prompt) for prompt in prompts]
            tasks = [
                (Key(0, seed, 0), Request(prompt, replace(settings, seed=seed), framing=framing))
                for seed in range(count)
                for prompt, framing in [fitted[seed % len(fitted)]]
            ]
            samples, kind = [], "raw" if is_raw else "chat"
            with progress(f"Writing {kind} texts", time_left=True) as show:
                for outcome in run_tasks(engine, tasks):
                    samples.append(outcome.sample)
                    show(len(samples) / count)
            words = [texts.split_words(sample.text.casefold()) for sample in samples]
            written = sum(sample.tokens for sample in samples)
            results.append(
                {
                    "kind": kind,
                    "texts": count,
                    "looping": sum(texts.has_loop(each, RUN_WORDS) for each in words),
                    "tokens": written // count,
                    "rows_per_token": sum(sample.rows for sample in samples) / max(1, written),
                }
            )
        return {"setup": describe_setup(model, options), "results": results}
