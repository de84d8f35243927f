"""The ways of writing a text that `bench` compares. Each yields once for every token."""

from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.presets import BUILT_IN
from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.job import Job
from entropy_sampler.engine.request import Request
from entropy_sampler.engine.scheduler import Engine
from entropy_sampler.errors import GenerationError, SettingsError
from entropy_sampler.events import Event, Token
from entropy_sampler.prompt.layout import PromptLayout
from entropy_sampler.runtime.engines import open_engine
from entropy_sampler.runtime.models import open_context
from entropy_sampler.runtime.sizes import Capacity
from entropy_sampler.sampling.futures import entropy_score
from entropy_sampler.sampling.noise import Noise
from entropy_sampler.sampling.rows import Row
from entropy_sampler.sampling.search import Search
from entropy_sampler.sampling.selector import Selector
from entropy_sampler.terminal import progress
from llama_capi import Batch, Context, Model

# name: its preset
METHODS = {
    "two-pass": "article",
    "exhaustive": "article",
    "lazy": "article",
    "default": "default",
    "draft": "default",
    "plain": "plain",
    "prose": "prose",
}
_SLICE = 256


@dataclass(frozen=True, slots=True)
class Tally:
    """Running totals, as they stand when `token` is chosen."""

    token: int
    rows: int
    decodes: int
    decode_seconds: float
    drafted: int = 0
    kept: int = 0


Writer = Generator[Tally, None, None]
Inbox = list[Event | GenerationError]


@dataclass(frozen=True, slots=True)
class Text:
    """What a method is to write."""

    prompt: list[int]
    settings: Settings
    opening: "Opening | None" = None
    layout: PromptLayout = field(default_factory=PromptLayout)


class Opening:
    """A long start that prompts share. Each model reads it once, and contexts get a copy."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self._states: dict[Path, bytearray] = {}

    def state_for(self, model: Model, options: LoadOptions) -> memoryview:
        if model.path not in self._states:
            with (
                open_context(model, options, len(self.tokens), 1) as context,
                progress(f"Reading {len(self.tokens):,} tokens with {model.path.name}") as show,
            ):
                decoder = _BareDecoder(context)
                for start in range(0, len(self.tokens), _SLICE):
                    decoder.extend(self.tokens[start : start + _SLICE])
                    show(min(1, (start + _SLICE) / len(self.tokens)))
                self._states[model.path] = context.save_sequence(0)
        return memoryview(self._states[model.path])


def settings_for(method: str, top_k: int, seed: int, changes: Mapping[str, Any]) -> Settings:
    """`method` is a name, and perhaps `:SETTING=VALUE,...` which win over `changes`."""
    name, _, listed = method.partition(":")
    if name not in ("greedy", *METHODS):
        raise SettingsError(f"there is no method {name}. There are: {', '.join(METHODS)}.")
    if listed and name in ("greedy", "two-pass"):
        raise SettingsError(f"{name} is a fixed baseline, and takes no settings.")
    if not all("=" in pair for pair in filter(None, listed.split(","))):
        raise SettingsError(f"a method's settings are given as NAME:SETTING=VALUE, not {method}.")
    fixed = {"top_k": top_k, "seed": seed, "ignore_eos": True}
    if name in ("two-pass", "exhaustive"):
        fixed |= {"exhaustive": True, "fork_width": top_k}
    own = dict(pair.split("=", 1) for pair in filter(None, listed.split(",")))
    if "top_k" in own:
        raise SettingsError(f"in {method}, top_k would not be the table's. Use --top-k.")
    settings = Settings().updated(BUILT_IN[METHODS.get(name, "plain")])
    settings = settings.updated({} if name == "plain" else changes).updated(fixed).updated(own)
    if settings.stop or settings.max_tokens >= 0 or not settings.ignore_eos:
        raise SettingsError(f"{method} could end its text early. Use --tokens for the length.")
    return settings


def drafts(method: str) -> bool:
    return method.partition(":")[0] == "draft"


def start(method: str, model: Model, options: LoadOptions, text: Text) -> Writer:
    """Each writer has a context of its own, sized as that method needs."""
    if not drafts(method):
        options = replace(options, draft_model=None, draft_lookup=False)
    name = method.partition(":")[0]
    return {"greedy": _greedy, "two-pass": _two_pass}.get(name, _with_engine)(model, options, text)


def written_tokens(engine: Engine, job: Job, inbox: Inbox) -> Iterator[int]:
    """Runs a job whose listener fills `inbox`."""
    engine.submit(job)
    while engine.has_work:
        engine.step()
        for event in inbox:
            if isinstance(event, GenerationError):
                raise event
            if isinstance(event, Token):
                yield event.step.token_id
        inbox.clear()


class _BareDecoder:
    """The baselines use the binding directly, so that none of the engine's cost is in them."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._batch = Batch(context.n_batch)
        self._rows = self._decodes = self._length = 0

    def read(self, text: Text, options: LoadOptions) -> Row:
        if text.opening:
            self.context.restore_sequence(0, text.opening.state_for(self.context.model, options))
            self._length = len(text.opening.tokens)
        return self.extend(text.prompt[self._length :])

    def extend(self, tokens: list[int]) -> Row:
        self._batch.clear()
        for offset, token in enumerate(tokens):
            self._batch.add(token, self._length + offset, 0, logits=offset == len(tokens) - 1)
        self._decode()
        self._length += len(tokens)
        return self.context.logits(len(tokens) - 1)

    def try_all(self, tokens: list[int]) -> list[Row]:
        self._batch.clear()
        for sequence, token in enumerate(tokens, start=1):
            self.context.copy_sequence(0, sequence)
            self._batch.add(token, self._length, sequence)
        self._decode()
        for sequence in range(1, len(tokens) + 1):
            self.context.remove_sequence(sequence)
        return [self.context.logits(index) for index in range(len(tokens))]

    def tally(self, token: int) -> Tally:
        return Tally(token, self._rows, self._decodes, self.context.decode_seconds)

    def _decode(self) -> None:
        self.context.decode(self._batch)
        self._rows += len(self._batch)
        self._decodes += 1


def _greedy(model: Model, options: LoadOptions, text: Text) -> Writer:
    with open_context(model, options, options.n_ctx, 1) as context:
        decoder = _BareDecoder(context)
        row = decoder.read(text, options)
        while True:
            token = int(row.argmax())
            yield decoder.tally(token)
            row = decoder.extend([token])


def _two_pass(model: Model, options: LoadOptions, text: Text) -> Writer:
    """Forks every candidate, drops them all, and decodes the winner again."""
    settings = text.settings
    selector = Selector(settings, model.vocab, reports_p=False)
    score = entropy_score(settings)
    cells = options.n_ctx + settings.top_k
    with open_context(model, options, cells, 1 + settings.top_k) as context:
        decoder = _BareDecoder(context)
        row = decoder.read(text, options)
        for draw in range(options.n_ctx):
            noise = Noise(settings.seed, 0, draw)
            candidates = selector.offer(selector.prepare(row), (), selector.start, noise).candidates
            search = Search(candidates, noise, settings, settings.alpha, score)
            for index, future in enumerate(decoder.try_all(candidates.tokens.tolist())):
                search.report(index, score.measure(future))
            token = int(candidates.tokens[search.winner])
            yield decoder.tally(token)
            row = decoder.extend([token])


def _with_engine(model: Model, options: LoadOptions, text: Text) -> Writer:
    capacity = Capacity(cached_prefixes=bool(text.opening), fork_width=text.settings.fork_width)
    engine = open_engine(model, options, capacity)
    with closing(engine.context):
        for runner in engine.runners:
            if text.opening:
                sequence = runner.cache.lease()
                sequence.restore(text.opening.tokens, text.opening.state_for(runner.model, options))
                runner.prefixes.insert(sequence, None)
                sequence.release()
        inbox: Inbox = []
        tallies: deque[Tally] = deque()

        def receive(event: Event | GenerationError) -> None:
            # Counted now, since the same step may go on to decode for the next token.
            inbox.append(event)
            if isinstance(event, Token):
                stats, seconds = job.stats, sum(x.context.decode_seconds for x in engine.runners)
                drafts = (stats.drafted_tokens, stats.kept_draft_tokens)
                token = event.step.token_id
                tallies.append(Tally(token, stats.rows, stats.decodes, seconds, *drafts))

        request = Request(text.prompt, text.settings, lists_candidates=False, layout=text.layout)
        job = engine.prepare(request, receive)
        for _ in written_tokens(engine, job, inbox):
            yield tallies.popleft()
