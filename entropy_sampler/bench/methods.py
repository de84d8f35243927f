"""The generation methods that `bench` compares. Each is a generator that yields once per token."""

import time
from collections import deque
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Any

from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.presets import BUILT_IN
from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.request import Request
from entropy_sampler.errors import GenerationError, SettingsError
from entropy_sampler.events import Event, Token
from entropy_sampler.prompt.layout import PromptLayout
from entropy_sampler.runtime.engines import open_engine
from entropy_sampler.runtime.models import open_context
from entropy_sampler.runtime.sizes import Capacity
from entropy_sampler.sampling.futures import future_score
from entropy_sampler.sampling.noise import Noise
from entropy_sampler.sampling.rows import Row
from entropy_sampler.sampling.search import Search
from entropy_sampler.sampling.selector import Selector
from entropy_sampler.terminal import with_progress
from llama_capi import Batch, Context, Model

# Each method's preset.
METHODS = {
    "two-pass": "article",
    "exhaustive": "article",
    "lazy": "article",
    "default": "default",
    "draft": "default",
    "plain": "plain",
    "prose": "prose",
    "prose-draft": "prose",
}
_PREFILL_CHUNK = 256
_COUNTS = attrgetter(
    "stats.rows", "stats.decodes", "stats.drafted_tokens", "stats.kept_draft_tokens"
)


@dataclass(frozen=True, slots=True)
class Totals:
    """A generation's running totals at the moment when `token` is chosen."""

    token: int
    rows: int
    decodes: int
    decode_seconds: float
    drafted: int = 0
    accepted: int = 0


TokenStream = Generator[Totals, None, None]
Turn = Callable[[int], tuple[Totals, float]]


def take_turn(stream: TokenStream, count: int) -> tuple[Totals, float]:
    """Generates that many tokens. Returns the totals after the last one, and the seconds taken."""
    started = time.perf_counter()
    if len(totals := list(islice(stream, count))) < count:
        raise GenerationError("a method's text ended early. Check its settings, and --ctx-size.")
    return totals[-1], time.perf_counter() - started


class SharedPrefix:
    """A long prefix of every prompt. Each model prefills it once, and saves the KV state."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self._states: dict[Path, bytearray] = {}

    def state_for(self, model: Model, options: LoadOptions) -> memoryview:
        if model.path not in self._states:
            label = f"Prefilling {len(self.tokens):,} tokens with {model.path.name}"
            starts = range(0, len(self.tokens), _PREFILL_CHUNK)
            with open_context(model, options, len(self.tokens), 1) as context:
                decoder = _BareDecoder(context)
                for start in with_progress(label, starts, len(starts)):
                    decoder.extend(self.tokens[start : start + _PREFILL_CHUNK])
                self._states[model.path] = context.save_sequence(0)
        return memoryview(self._states[model.path])


@dataclass(frozen=True, slots=True)
class Workload:
    prompt: list[int]
    settings: Settings
    prefix: SharedPrefix | None = None
    layout: PromptLayout = field(default_factory=PromptLayout)
    requests: int = 1
    """How many completions run together. The totals count them all."""


def settings_for(method: str, top_k: int, seed: int, changes: Mapping[str, Any]) -> Settings:
    """`method` is `NAME` or `NAME:SETTING=VALUE,...`. Its own settings override `changes`."""
    name, _, listed = method.partition(":")
    if name not in ("greedy", *METHODS):
        raise SettingsError(f"there is no method {name}. There are: {', '.join(METHODS)}.")
    if listed and name in ("greedy", "two-pass"):
        raise SettingsError(f"{name} is a fixed baseline, and takes no settings.")
    pairs = [pair.split("=", 1) for pair in listed.split(",") if pair]
    if any(len(pair) < 2 for pair in pairs):
        raise SettingsError(f"a method's settings are given as NAME:SETTING=VALUE, not {method}.")
    fixed = {"top_k": top_k, "seed": seed, "ignore_eos": True}
    if name in ("two-pass", "exhaustive"):
        fixed |= {"exhaustive": True, "fork_width": top_k}
    own = dict(pairs)
    if "top_k" in own:
        raise SettingsError(f"{method} cannot set top_k, which all methods share. Use --top-k.")
    settings = Settings().updated(BUILT_IN[METHODS.get(name, "plain")])
    settings = settings.updated({} if name == "plain" else changes).updated(fixed).updated(own)
    if settings.stop or settings.max_tokens >= 0 or not settings.ignore_eos:
        raise SettingsError(f"{method} could stop early. Use --tokens for the length.")
    return settings


def uses_drafting(method: str) -> bool:
    return method.partition(":")[0] in ("draft", "prose-draft")


def start(method: str, model: Model, options: LoadOptions, workload: Workload) -> TokenStream:
    """Each stream has its own context, sized for its method."""
    if not uses_drafting(method):
        options = replace(options, draft_model=None, draft_lookup=False)
    name = method.partition(":")[0]
    return {"greedy": _greedy, "two-pass": _two_pass}.get(name, _with_engine)(
        model, options, workload
    )


class _BareDecoder:
    """Decodes through the binding alone, so that the baselines include no engine overhead."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._batch = Batch(context.n_batch)
        self._rows = self._decodes = self._length = 0

    def prefill(self, workload: Workload, options: LoadOptions) -> Row:
        if workload.prefix:
            self.context.restore_sequence(0, workload.prefix.state_for(self.context.model, options))
            self._length = len(workload.prefix.tokens)
        return self.extend(workload.prompt[self._length :])

    def extend(self, tokens: list[int]) -> Row:
        self._batch.clear()
        for offset, token in enumerate(tokens):
            self._batch.add(token, self._length + offset, 0, logits=offset == len(tokens) - 1)
        self._decode()
        self._length += len(tokens)
        return self.context.logits(len(tokens) - 1)

    def decode_forks(self, tokens: list[int]) -> list[Row]:
        self._batch.clear()
        for sequence, token in enumerate(tokens, start=1):
            self.context.copy_sequence(0, sequence)
            self._batch.add(token, self._length, sequence)
        self._decode()
        for sequence in range(1, len(tokens) + 1):
            self.context.remove_sequence(sequence)
        return [self.context.logits(index) for index in range(len(tokens))]

    def totals(self, token: int) -> Totals:
        return Totals(token, self._rows, self._decodes, self.context.decode_seconds)

    def _decode(self) -> None:
        self.context.decode(self._batch)
        self._rows += len(self._batch)
        self._decodes += 1


def _greedy(model: Model, options: LoadOptions, workload: Workload) -> TokenStream:
    with open_context(model, options, options.n_ctx, 1) as context:
        decoder = _BareDecoder(context)
        row = decoder.prefill(workload, options)
        while True:
            token = int(row.argmax())
            yield decoder.totals(token)
            row = decoder.extend([token])


def _two_pass(model: Model, options: LoadOptions, workload: Workload) -> TokenStream:
    """Forks every candidate, drops them all, and decodes the winner again."""
    settings = workload.settings
    selector = Selector(settings, model.vocab, reports_p=False)
    score = future_score(settings, model.vocab)
    cells = options.n_ctx + settings.top_k
    with open_context(model, options, cells, 1 + settings.top_k) as context:
        decoder = _BareDecoder(context)
        row = decoder.prefill(workload, options)
        for draw in range(options.n_ctx):
            noise = Noise(settings.seed, 0, draw)
            candidates = selector.select(
                selector.prepare(row), (), selector.start, noise
            ).candidates
            search = Search(candidates, noise, settings, settings.alpha, score)
            for index, future in enumerate(decoder.decode_forks(candidates.tokens.tolist())):
                search.report(index, score.measure(future, (), ()))
            token = int(candidates.tokens[search.winner])
            yield decoder.totals(token)
            row = decoder.extend([token])


def _with_engine(model: Model, options: LoadOptions, workload: Workload) -> TokenStream:
    prompt, settings, prefix = workload.prompt, workload.settings, workload.prefix
    capacity = Capacity(workload.requests, 1 if prefix else 0, settings.fork_width)
    engine = open_engine(model, options, capacity)
    pending: deque[Totals | GenerationError] = deque()

    def listen(event: Event | GenerationError) -> None:
        if isinstance(event, GenerationError):
            pending.append(event)
        elif isinstance(event, Token):
            # Count now, because the same step may go on to decode for the next token.
            seconds = sum(runner.context.decode_seconds for runner in engine.runners)
            rows, decodes, *drafts = map(sum, zip(*map(_COUNTS, jobs), strict=True))
            pending.append(Totals(event.step.token_id, rows, decodes, seconds, *drafts))

    with engine.context:
        if prefix:
            for runner in engine.runners:
                sequence = runner.cache.lease()
                sequence.restore(prefix.tokens, prefix.state_for(runner.model, options))
                runner.prefixes.insert(sequence, None)
                sequence.release()
        request = Request(prompt, settings, lists_candidates=False, layout=workload.layout)
        jobs = [
            engine.submit(engine.prepare(replace(request, choice=choice), listen))
            for choice in range(workload.requests)
        ]
        while engine.has_work:
            engine.step()
            while pending:
                if isinstance(item := pending.popleft(), GenerationError):
                    raise item
                yield item
