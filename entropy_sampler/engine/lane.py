"""One model's context, cache and round costs. The writer has a lane, and so has a scout."""

from entropy_sampler.engine.branches import KvCache
from entropy_sampler.engine.prefixes import PrefixCache
from entropy_sampler.sampling.widths import RoundCosts
from llama_capi import Context


class Lane:
    def __init__(self, context: Context, costs: RoundCosts, cached_prefixes: int) -> None:
        self.context = context
        self.model = context.model
        self.costs = costs
        self.texts = 1
        """How many running texts use this model."""
        self.cache = KvCache(context)
        self.prefixes = PrefixCache(self.cache, cached_prefixes)

    def start_afresh(self) -> None:
        """Forgets every sequence, whatever our record of them says."""
        if not self.context.closed:
            for sequence in range(self.context.n_seq_max):
                self.context.remove_sequence(sequence)
        self.cache = KvCache(self.context)
        self.prefixes = PrefixCache(self.cache, self.prefixes.capacity)
