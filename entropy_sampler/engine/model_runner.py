"""One model's context, KV cache and decode timings."""

from collections.abc import Callable
from functools import cached_property

from entropy_sampler.engine.kv_cache import KvCache
from entropy_sampler.engine.prefix_cache import PrefixCache
from entropy_sampler.sampling.fork_width import DecodeCosts
from llama_capi import Context

_CELL_STEP = 256
_ATTENTION_COST = 8  # A multiply in attention costs 6 to 10 times one by a quantised weight.


class ModelRunner:
    """`load_costs` may take seconds, so it is called only when the costs are needed."""

    def __init__(
        self,
        context: Context,
        max_length: int,
        cached_prefixes: int,
        load_costs: Callable[[], DecodeCosts],
    ) -> None:
        self.context = context
        self.model = context.model
        self.max_length = max_length
        self.running = 1
        """How many requests share its decodes now."""
        self.cache = KvCache(context)
        self.prefixes = PrefixCache(self.cache, cached_prefixes)
        self._load_costs = load_costs

    @cached_property
    def costs(self) -> DecodeCosts:
        return self._load_costs()

    def costs_after(self, length: int) -> DecodeCosts:
        """The decode costs after `length` tokens, estimated from the timings on an empty cache.

        Nothing is timed again, so that a seed's text does not depend on the clock.
        """
        model = self.model
        cells = min(length, model.sliding_window or length) // _CELL_STEP * _CELL_STEP
        share = 2 * cells * model.n_embd * model.n_layer / max(1, model.n_params)
        return self.costs.with_slower_rows(_ATTENTION_COST * share)

    def reset(self) -> None:
        """Removes every sequence, whatever our record of them says."""
        if not self.context.closed:
            for seq_id in range(self.context.n_seq_max):
                self.context.remove_sequence(seq_id)
        self.cache = KvCache(self.context)
        self.prefixes = PrefixCache(self.cache, self.prefixes.capacity)
