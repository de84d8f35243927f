"""Time per token in each sampling stage, compared with libllama's samplers."""

import random
import statistics
from array import array
from collections.abc import Callable

import numpy as np

from entropy_sampler.bench.common import PROMPTS, Arguments, Report, seconds_taken
from entropy_sampler.bench.llama_samplers import LlamaChain
from entropy_sampler.config.settings import Settings
from entropy_sampler.runtime.models import open_model
from entropy_sampler.sampling.backtracking import Backtracker
from entropy_sampler.sampling.cliches import ClicheFilter
from entropy_sampler.sampling.futures import future_score
from entropy_sampler.sampling.loops import LoopGuard
from entropy_sampler.sampling.noise import Noise
from entropy_sampler.sampling.search import Search
from entropy_sampler.sampling.selector import Selector
from entropy_sampler.text.phrases import Phrases, Scan
from entropy_sampler.text.profile import Profile
from llama_capi import Vocab

_VOCAB_SIZE = 150_000
_HISTORY = 4000
_PHRASES = 5000
_COMMON = {"repeat_penalty": 1.1, "dry_multiplier": 0.8, "top_k": 40, "xtc_probability": 0.5}
_COMMON_STAGES = ("penalties", "dry", "top_k", "min_p", "xtc", "temperature")


class _PaddedVocab:
    """The model's vocabulary, repeated up to the size of a large model's."""

    def __init__(self, vocab: Vocab) -> None:
        self._vocab, self._size = vocab, max(_VOCAB_SIZE, len(vocab))
        self.end_tokens = vocab.end_tokens
        self.suppressed_tokens = vocab.suppressed_tokens
        self.tokenize = vocab.tokenize

    def __len__(self) -> int:
        return self._size

    def piece(self, token: int, *, special: bool = False) -> bytes:
        return self._vocab.piece(token % len(self._vocab), special=special)


def run(args: Arguments) -> Report:
    """The logits are random. The text is random words from the prompts, so that phrases recur."""
    options, tokens = args.options, args.tokens
    choose, words = random.Random(0), " ".join(PROMPTS).split()
    with open_model(options) as model:
        vocab = _PaddedVocab(model.vocab)
        text = vocab.tokenize(" ".join(choose.choices(words, k=_HISTORY + tokens)))
        history, following = array("q", text[:_HISTORY]), text[_HISTORY : _HISTORY + tokens]
        common = Settings().updated(_COMMON)
        theirs = LlamaChain(model, common, _COMMON_STAGES, len(vocab))
        theirs.accept(history)
        banned = Phrases(tuple(" ".join(choose.choices(words, k=5)) for _ in range(_PHRASES)))
        scan = Scan()

        def ours(settings: Settings, reports_p: bool = False) -> Callable[[], object]:
            selector = Selector(settings, vocab, reports_p=reports_p)
            score = future_score(settings, model.vocab)

            def step() -> object:
                noise = Noise(0, 0, len(history))
                selection = selector.select(selector.prepare(row), history, selector.start, noise)
                return Search(selection.candidates, noise, settings, -1, score)

            return step

        def scan_text() -> None:
            nonlocal scan
            scan = banned.advance(scan, vocab.piece(history[-1]), len(history))

        def backtrack(
            guard: LoopGuard | None, cliches: ClicheFilter | None
        ) -> Callable[[], object]:
            backtracker = Backtracker(vocab, guard, cliches)
            for token in history:
                backtracker.read(token, vocab.piece(token), 0)
            return lambda: backtracker.read(history[-1], vocab.piece(history[-1]), 0)

        listed = (" ".join(choose.choices(words, k=choose.randint(2, 5))) for _ in range(_PHRASES))
        cliches = ClicheFilter(Profile(phrases=tuple(listed)), 1, [], vocab, "")
        steps = {
            "ours: penalties, DRY, top-k, min-p, XTC": ours(common),
            "ours: the same, reporting p": ours(common, reports_p=True),
            "libllama: the same": theirs.apply,
            "ours: top-k and min-p alone": ours(Settings(top_k=common.top_k)),
            f"ours: {_PHRASES} banned phrases": scan_text,
            f"ours: a profile of {_PHRASES} entries": backtrack(None, cliches),
            "ours: the loop guard": backtrack(LoopGuard([], vocab), None),
        }
        times: dict[str, list[float]] = {name: [] for name in steps}
        rows = np.random.default_rng(0)
        for token in following:
            row = rows.gumbel(0, 1.5, len(vocab)).astype(np.float32)
            theirs.fill(row)
            # The order is random because the first stage to run pays for the CPU cache misses.
            for name in choose.sample(list(steps), len(steps)):
                times[name].append(seconds_taken(steps[name]))
            history.append(token)
            theirs.accept([token])
    results = [{"measure": n, "milliseconds": 1000 * statistics.mean(t)} for n, t in times.items()]
    return args.report(results, vocabulary=len(vocab), history=_HISTORY, tokens=tokens)
