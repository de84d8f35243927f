"""The ways of writing a text that `bench` compares. Each yields once for every token."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

from entropy_sampler.engine.job import Request
from entropy_sampler.engine.loading import open_context, open_engine
from entropy_sampler.errors import GenerationError
from entropy_sampler.events import Event, Token
from entropy_sampler.options import LoadOptions
from entropy_sampler.presets import BUILT_IN
from entropy_sampler.sampling.noise import Noise
from entropy_sampler.sampling.rows import Row, future_entropy
from entropy_sampler.sampling.search import Search
from entropy_sampler.sampling.selector import Selector
from entropy_sampler.settings import Settings
from llama_capi import Batch, Context, Model


@dataclass(frozen=True, slots=True)
class Tally:
    """Running totals, as they stand when `token` is chosen."""

    token: int
    rows: int
    decodes: int
    decode_seconds: float


Writer = Generator[Tally, None, None]


def settings_for(method: str, top_k: int, seed: int, fork_width: int) -> Settings:
    changes = {"top_k": top_k, "seed": seed, "fork_width": fork_width, "ignore_eos": True}
    if method in ("two-pass", "exhaustive"):
        changes |= {"exhaustive": True, "fork_width": top_k}
    preset = BUILT_IN[method if method in ("default", "plain") else "article"]
    return Settings().updated(preset).updated(changes)


def start(
    method: str, model: Model, options: LoadOptions, prompt: list[int], settings: Settings
) -> Writer:
    """Each writer has a context of its own, sized as that method needs."""
    write = {"greedy": _greedy, "two-pass": _two_pass}.get(method, _with_engine)
    return write(model, options, prompt, settings)


class _BareDecoder:
    """The baselines use the binding directly, so that none of the engine's cost is in them."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._batch = Batch(context.n_batch)
        self._rows = self._decodes = self._length = 0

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


def _greedy(model: Model, options: LoadOptions, prompt: list[int], _: Settings) -> Writer:
    with open_context(model, options, options.n_ctx, 1) as context:
        decoder = _BareDecoder(context)
        row = decoder.extend(prompt)
        while True:
            token = int(row.argmax())
            yield decoder.tally(token)
            row = decoder.extend([token])


def _two_pass(model: Model, options: LoadOptions, prompt: list[int], settings: Settings) -> Writer:
    """Forks every candidate, drops them all, and decodes the winner again."""
    selector = Selector(settings, model.vocab, reports_p=False)
    cells = options.n_ctx + settings.top_k
    with open_context(model, options, cells, 1 + settings.top_k) as context:
        decoder = _BareDecoder(context)
        row = decoder.extend(prompt)
        for draw in range(options.n_ctx):
            noise = Noise(settings.seed, 0, draw)
            candidates = selector.offer(selector.prepare(row), (), selector.start, noise).candidates
            search = Search(candidates, noise, settings, settings.alpha)
            for index, future in enumerate(decoder.try_all(candidates.tokens.tolist())):
                search.report(index, future_entropy(future, settings.top_n_future)[0])
            token = int(candidates.tokens[search.winner])
            yield decoder.tally(token)
            row = decoder.extend([token])


def _with_engine(
    model: Model, options: LoadOptions, prompt: list[int], settings: Settings
) -> Writer:
    engine = open_engine(model, options, fork_width=settings.fork_width)
    inbox: list[Event | GenerationError] = []
    with closing(engine.context) as context:
        job = engine.submit(
            engine.prepare(Request(prompt, settings, lists_candidates=False), inbox.append)
        )
        while engine.has_work:
            engine.step()
            for event in inbox:
                if isinstance(event, GenerationError):
                    raise event
                if isinstance(event, Token):
                    rows, decodes = job.stats.rows, job.stats.decodes
                    yield Tally(event.step.token_id, rows, decodes, context.decode_seconds)
            inbox.clear()
