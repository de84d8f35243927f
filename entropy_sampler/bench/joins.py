"""Removes sentences from a text, fills the gaps, and scores how well the suffix follows."""

import re
import statistics
from dataclasses import replace
from typing import NamedTuple

from entropy_sampler.bench.common import Arguments, Report
from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.job import Job
from entropy_sampler.engine.plan import SUFFIX_TOKENS
from entropy_sampler.engine.request import Request
from entropy_sampler.engine.scheduler import Engine
from entropy_sampler.errors import PromptError, SettingsError
from entropy_sampler.prompt.encoder import PromptEncoder
from entropy_sampler.prompt.inputs import RawPrompt
from entropy_sampler.runtime.batches import run_batch, score_request
from entropy_sampler.runtime.loader import Runtime
from entropy_sampler.runtime.sizes import Capacity
from entropy_sampler.terminal import with_progress
from entropy_sampler.text.vocabulary import tokenize_continuation

_PASSAGES = 20
_SENTENCES_BEFORE, _SENTENCES_AFTER = 4, 3
_FIXED_TOKENS = 32
_MAX_TOKENS = 160
_LATER_TOKENS = 24
_BETWEEN_SENTENCES = re.compile(r"(?<=[a-z]{3}[.!?]) (?=[A-Z])")
_SENTENCE_END = re.compile(r"[.!?][\"\u201d]?(?=\s)")
_JOIN = "the best join"


class _Gap(NamedTuple):
    before: str
    sentence: str
    after: str


def run(args: Arguments) -> Report:
    if args.text is None:
        raise SettingsError("bench joins needs a --text to cut sentences from.")
    gaps = _cut_gaps(args.text)
    scores: dict[str, list[tuple[float, float, int]]] = {}
    with Runtime(args.options, Capacity(cached_prefixes=2)) as runtime:
        engine, encoder = runtime.open_engine(), runtime.encoder
        for seed, gap in enumerate(with_progress("Filling gaps", gaps, len(gaps))):
            for way, middle in _fill(engine, encoder, gap, seed).items():
                scores.setdefault(way, []).append(_score(engine, encoder, gap, middle.rstrip(" ")))
    results = []
    for way, rows in scores.items():
        join, later, words = map(statistics.mean, zip(*rows, strict=True))
        losses = [best[0] - own[0] for best, own in zip(scores[_JOIN], rows, strict=True)]
        counts = (sum(loss > 1e-3 for loss in losses), sum(loss < -1e-3 for loss in losses))
        results.append(
            {"way": way, "words": round(words), "join": join, "later": later, "versus": counts}
        )
    return args.report(results, passages=len(gaps))


def _cut_gaps(text: str) -> list[_Gap]:
    """Evenly spaced gaps. Line breaks are dropped, because many texts are hard-wrapped."""
    sentences = _BETWEEN_SENTENCES.split(" ".join(text.split()))
    size = _SENTENCES_BEFORE + 1 + _SENTENCES_AFTER
    if len(sentences) < _PASSAGES * size:
        raise PromptError(f"the text needs at least {_PASSAGES * size} sentences of English prose.")
    stride = len(sentences) // _PASSAGES
    return [
        _Gap(
            " ".join(sentences[at - _SENTENCES_BEFORE : at])[-1500:],
            f" {sentences[at][:1000]}",
            " " + " ".join(sentences[at + 1 : at + 1 + _SENTENCES_AFTER]),
        )
        for at in range(stride // 2, _PASSAGES * stride, stride)
    ]


def _fill(engine: Engine, encoder: PromptEncoder, gap: _Gap, seed: int) -> dict[str, str]:
    """The gap's text by each method. They share a seed, so they differ only in where they stop."""
    settings = Settings(seed=seed, max_tokens=_MAX_TOKENS, ignore_eos=True)
    tokens, layout = encoder.encode(RawPrompt([gap.before], gap.after), settings)
    joined = _complete(engine, Request(tokens, settings, layout=layout)).output.token_ids
    prompt = encoder.tokenize(RawPrompt([gap.before]))
    request = Request(prompt, replace(settings, max_tokens=3 * _FIXED_TOKENS))
    without_suffix = _complete(engine, request).output.token_ids
    decode = encoder.tokenizer.decode
    text, fixed = decode(without_suffix), decode(without_suffix[:_FIXED_TOKENS])
    match = _SENTENCE_END.search(text, max(0, len(fixed) - 1))
    end = match.end() if match else None
    return {
        _JOIN: decode(joined),
        f"{_FIXED_TOKENS} tokens": fixed,
        f"{_FIXED_TOKENS} tokens, and on to the sentence's end": text[:end],
        "the author's sentence": gap.sentence,
    }


def _score(
    engine: Engine, encoder: PromptEncoder, gap: _Gap, middle: str
) -> tuple[float, float, int]:
    """The mean log p of the suffix's first tokens and of its later ones, and the word count."""
    before = encoder.tokenize(RawPrompt([gap.before + middle]))
    after = tokenize_continuation(encoder.tokenizer.vocab, gap.after)
    request = score_request(before, after[: SUFFIX_TOKENS + _LATER_TOKENS])
    logprobs = [scored.logprob for scored in _complete(engine, request).output.prompt_logprobs]
    first, later = logprobs[:SUFFIX_TOKENS], logprobs[SUFFIX_TOKENS:]
    return statistics.mean(first), statistics.mean(later or first), len(middle.split())


def _complete(engine: Engine, request: Request) -> Job:
    ((_, _, job),) = run_batch(engine, [(0, request)])
    return job
