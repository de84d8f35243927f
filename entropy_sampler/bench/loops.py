"""Counts the long texts that repeat themselves, in chat and raw."""

from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from entropy_sampler.bench.common import describe_setup
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.request import Request
from entropy_sampler.runtime.batches import batch_capacity, run_batch
from entropy_sampler.runtime.loader import Runtime
from entropy_sampler.sampling.loops import RUN_WORDS
from entropy_sampler.terminal import with_progress
from entropy_sampler.tuning import texts
from entropy_sampler.tuning.prompts import BUILT_IN_PROMPTS, read_prompts

_PARALLEL = 16


def run(options: LoadOptions, changes: dict[str, Any], tokens: int, count: int) -> dict[str, Any]:
    """`count` texts of each kind, for `tune`'s prompts in turn. Raw ones may not end early."""
    listed = [prompt for prompt in read_prompts(BUILT_IN_PROMPTS) if not prompt.answers]
    results = []
    with Runtime(options, batch_capacity(_PARALLEL)) as runtime:
        engine, encoder = runtime.open_engine(), runtime.encoder
        for kind, is_raw in (("chat", False), ("raw", True)):
            settings = Settings(max_tokens=tokens, ignore_eos=is_raw).updated(changes)
            prompts = [encoder.from_text(p.text, raw=is_raw) for p in listed if p.raw == is_raw]
            encoded = cycle(encoder.encode(prompt, settings) for prompt in prompts)
            requests = [
                (seed, Request(prompt, replace(settings, seed=seed), layout=layout))
                for seed, (prompt, layout) in enumerate(islice(encoded, count))
            ]
            finished = with_progress(f"Writing {kind} texts", run_batch(engine, requests), count)
            samples = [result for _, result, _ in finished]
            words = [texts.split_words(sample.text.casefold()) for sample in samples]
            written = sum(len(sample.token_ids) for sample in samples)
            results.append(
                {
                    "kind": kind,
                    "texts": count,
                    "looping": sum(texts.has_loop(each, RUN_WORDS) for each in words),
                    "tokens": written // count,
                    "rows_per_token": sum(sample.stats.rows for sample in samples)
                    / max(1, written),
                }
            )
        return {"setup": describe_setup(runtime.model, options), "results": results}
