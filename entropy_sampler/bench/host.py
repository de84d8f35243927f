"""Times our own work for each token, outside libllama's decodes. On a GPU it is what counts.

The model is one tiny layer with a large vocabulary, so this runs on any machine.
"""

import statistics
import tempfile
from contextlib import closing
from dataclasses import replace
from itertools import product
from pathlib import Path

from entropy_sampler.bench import methods
from entropy_sampler.bench.common import Arguments, Report, encode_prompt
from entropy_sampler.bench.methods import take_turn
from entropy_sampler.bench.random_models import Shape, write_random_model
from entropy_sampler.runtime.models import open_model
from entropy_sampler.terminal import with_progress
from llama_capi import Model

_SHAPE = Shape(layers=1, width=256, feed_forward=256, kv_heads=1, vocabulary=150_000)
_CONTEXTS = (512, 32_000)
_TOP_K = 20
_UNTIMED_TOKENS = 24  # Each fork's first use copies the whole sequence.
_CELLS_PER_REQUEST = 512


def run(args: Arguments) -> Report:
    names = args.methods or ["default:fork_width=4", "prose"]
    cases = list(product([args.context] if args.context else _CONTEXTS, names, (1, args.clients)))
    with tempfile.TemporaryDirectory() as folder:
        path = write_random_model(Path(folder, "one-layer.gguf"), _SHAPE, "Q4_K")
        args = replace(args, options=replace(args.options, model=str(path)))
        with open_model(args.options) as model:
            prefixes: dict[tuple[int, ...], methods.SharedPrefix] = {}
            results = []
            for context, name, requests in with_progress("Timing", cases, len(cases)):
                settings = methods.settings_for(name, _TOP_K, 0, args.settings)
                prompt, layout = encode_prompt(model, 0, 0, args.options, settings)
                # This vocabulary has no digits, so text would give far too many tokens.
                filler = tuple(range(1000, 1000 + context))
                prefix = prefixes.setdefault(filler, methods.SharedPrefix(list(filler)))
                workload = methods.Workload([*filler, *prompt], settings, prefix, layout, requests)
                case = {"context": context, "method": name, "requests": requests}
                results.append(case | _measure(name, model, workload, args))
        return args.report(results, tokens=args.tokens, repeats=args.repeats)


def _measure(
    name: str, model: Model, workload: methods.Workload, args: Arguments
) -> dict[str, float]:
    """The median of `repeats` parts of one completion, each of `tokens` tokens in all."""
    timed = args.tokens * args.repeats
    cells = timed + workload.requests * (_UNTIMED_TOKENS + _CELLS_PER_REQUEST)
    options = replace(args.options, n_ctx=len(workload.prompt) + cells)
    with closing(methods.start(name, model, options, workload)) as stream:
        first = last = take_turn(stream, _UNTIMED_TOKENS * workload.requests)[0]
        own_seconds = []
        for _ in range(args.repeats):
            before, (last, seconds) = last, take_turn(stream, args.tokens)
            own_seconds.append(seconds - (last.decode_seconds - before.decode_seconds))
    return {
        "milliseconds": 1000 * statistics.median(own_seconds) / args.tokens,
        "rows_per_token": (last.rows - first.rows) / timed,
    }
