"""Times libllama's own options: library_bench.py MODEL CONTEXT [VARIANT...]

Each variant has a context of its own, and they take turns in a shuffled order.
"""

import ctypes
import os
import random
import statistics
import sys
import time

from entropy_sampler.config.options import LoadOptions
from entropy_sampler.runtime.models import open_model, thread_count
from llama_capi import Batch, Context, Model

VARIANTS = ("ours", "flash", "q8_0", "pool", "no-reuse", "batch-1", "batch+1")
WIDTHS = (1, 2, 4, 8)
PASSES = 15
_POOL_SPIN_SECONDS = 0.25  # An idle pool spins for a while, and would slow the next variant.


def open_variant(model: Model, variant: str, length: int) -> Context:
    threads = thread_count(LoadOptions())
    os.environ["LLAMA_GRAPH_REUSE_DISABLE"] = str(int(variant == "no-reuse"))
    context = Context(
        model,
        n_ctx=length + 256,
        n_seq_max=1 + max(WIDTHS),
        n_threads=threads,
        flash_attn=variant in ("flash", "q8_0"),
        cache_type="q8_0" if variant == "q8_0" else "f16",
    )
    for start in range(0, length, context.n_batch):
        batch = Batch(context.n_batch)
        for position in range(start, min(length, start + context.n_batch)):
            batch.add(position % len(model.vocab), position, 0, logits=False)
        context.decode(batch)

    raw, pointer = ctypes.CDLL(str(model.library.path)), ctypes.c_void_p(context.pointer)
    if variant == "pool":
        params = ctypes.create_string_buffer(4096)
        raw.ggml_threadpool_params_init(params, threads)
        raw.ggml_threadpool_new.restype = ctypes.c_void_p
        pool = ctypes.c_void_p(raw.ggml_threadpool_new(params))
        raw.llama_attach_threadpool(pointer, pool, pool)
    elif variant.startswith("batch"):
        raw.llama_set_n_threads(pointer, threads, max(1, threads + int(variant[5:])))
    return context


def time_round(context: Context, width: int) -> float:
    batch, length = Batch(width), len(context.positions(0))
    for sequence in range(1, width + 1):
        context.copy_sequence(0, sequence)
        batch.add(sequence, length, sequence)
    started = time.perf_counter()
    context.decode(batch)
    seconds = time.perf_counter() - started
    for sequence in range(1, width + 1):
        context.remove_sequence(sequence)
    return seconds


def main(name: str, length: str, *variants: str) -> None:
    model = open_model(LoadOptions(model=name))
    contexts = {each: open_variant(model, each, int(length)) for each in variants or VARIANTS}
    times: dict[tuple[str, int], list[float]] = {(v, w): [] for v in contexts for w in WIDTHS}
    for _ in range(PASSES):
        for variant, width in random.sample(list(times), len(times)):
            time_round(contexts[variant], width)  # So that there is a graph to reuse.
            times[variant, width].append(time_round(contexts[variant], width))
            time.sleep(_POOL_SPIN_SECONDS * (variant == "pool"))
    print("ms for rows", *(f"{width:7}" for width in WIDTHS))
    for variant in contexts:
        medians = (1000 * statistics.median(times[variant, width]) for width in WIDTHS)
        print(f"{variant:11}", *(f"{median:7.1f}" for median in medians))


if __name__ == "__main__":
    if len(sys.argv) < 3 or not sys.argv[2].isdecimal() or not {*sys.argv[3:]} <= {*VARIANTS}:
        sys.exit(f"{__doc__}\nThe variants: {', '.join(VARIANTS)}.")
    main(*sys.argv[1:])
