"""One model's share of an engine: the writer has a lane, and so has a scout."""

from entropy_sampler.engine.branches import BranchPool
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
        self.pool = BranchPool(context)
        self.prefixes = PrefixCache(self.pool, cached_prefixes)

    def start_afresh(self) -> None:
        """Forgets every sequence, whatever our record of them says."""
        if not self.context.closed:
            for sequence in range(self.context.n_seq_max):
                self.context.remove_sequence(sequence)
        self.pool = BranchPool(self.context)
        self.prefixes = PrefixCache(self.pool, self.prefixes.capacity)
