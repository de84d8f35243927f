"""One model's context, cache and round costs."""

from functools import cached_property
from typing import NamedTuple, Protocol

from entropy_sampler.engine.branches import KvCache
from entropy_sampler.engine.prefixes import PrefixCache
from entropy_sampler.sampling.widths import RoundCosts
from llama_capi import Context

_CELL_STEP = 256
_ATTENTION_COST = 8  # A product in attention took 6 to 10 times one with a quantised weight.


class Timings(Protocol):
    def load(self) -> RoundCosts:
        """The stored costs. If there are none, it times them, which takes seconds."""


class Lane:
    def __init__(self, context: Context, timings: Timings, cached_prefixes: int) -> None:
        self.context = context
        self.model = context.model
        self.timings = timings
        self.texts = 1
        """How many running texts use this model."""
        self.cache = KvCache(context)
        self.prefixes = PrefixCache(self.cache, cached_prefixes)

    @cached_property
    def costs(self) -> RoundCosts:
        return self.timings.load()

    def costs_after(self, length: int) -> RoundCosts:
        """The costs, which were timed on an empty cache, for rows that attend to `length` tokens.

        It is an estimate and no timing, so that a seed's text does not depend on the clock.
        """
        model = self.model
        cells = min(length, model.sliding_window or length) // _CELL_STEP * _CELL_STEP
        share = 2 * cells * model.n_embd * model.n_layer / max(1, model.n_params)
        return self.costs.with_dearer_rows(_ATTENTION_COST * share)

    def start_afresh(self) -> None:
        """Forgets every sequence, whatever our record of them says."""
        if not self.context.closed:
            for sequence in range(self.context.n_seq_max):
                self.context.remove_sequence(sequence)
        self.cache = KvCache(self.context)
        self.prefixes = PrefixCache(self.cache, self.prefixes.capacity)


class Lanes(NamedTuple):
    writer: Lane
    scout: Lane | None = None
    draft: Lane | None = None
