"""Counts the long completions that fall into a loop, for chat and raw prompts."""

from dataclasses import replace
from itertools import cycle, islice

from entropy_sampler.bench.common import Arguments, Report
from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.request import Request
from entropy_sampler.runtime.batches import batch_capacity, run_batch
from entropy_sampler.runtime.loader import Runtime
from entropy_sampler.sampling.loops import RUN_WORDS
from entropy_sampler.terminal import with_progress
from entropy_sampler.tuning import texts
from entropy_sampler.tuning.prompts import BUILT_IN_PROMPTS, read_prompts

_PARALLEL = 16


def run(args: Arguments) -> Report:
    """Cycles through `tune`'s prompts. Raw completions ignore the end token."""
    options, count = args.options, args.repeats
    listed = [prompt for prompt in read_prompts(BUILT_IN_PROMPTS) if not prompt.answers]
    results = []
    with Runtime(options, batch_capacity(_PARALLEL)) as runtime:
        engine, encoder = runtime.open_engine(), runtime.encoder
        for kind, is_raw in (("chat", False), ("raw", True)):
            settings = Settings(max_tokens=args.tokens, ignore_eos=is_raw).updated(args.settings)
            prompts = [encoder.from_text(p.text, raw=is_raw) for p in listed if p.raw == is_raw]
            encoded = cycle(encoder.encode(prompt, settings) for prompt in prompts)
            requests = [
                (seed, Request(prompt, replace(settings, seed=seed), layout=layout))
                for seed, (prompt, layout) in enumerate(islice(encoded, count))
            ]
            finished = with_progress(f"Generating ({kind})", run_batch(engine, requests), count)
            samples = [result for _, result, _ in finished]
            words = [texts.split_words(sample.text.casefold()) for sample in samples]
            rows = sum(sample.stats.rows for sample in samples)
            tokens = sum(len(sample.token_ids) for sample in samples)
            results.append(
                {
                    "kind": kind,
                    "texts": count,
                    "looping": sum(texts.has_loop(each, RUN_WORDS) for each in words),
                    "tokens": tokens // count,
                    "rows_per_token": rows / max(1, tokens),
                }
            )
    return args.report(results)
