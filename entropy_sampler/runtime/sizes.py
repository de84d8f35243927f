"""How many cells, sequence ids and sliding windows an engine's context gets."""

import math
from dataclasses import dataclass

from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.plan import seq_ids_needed
from entropy_sampler.sampling.fork_width import MAX_FORK_WIDTH
from llama_capi import MAX_SEQUENCES
from llama_capi.windows import SharedWindows

FORK_CELLS = 256  # libllama sizes its cache in steps of 256 anyway.
FULL_LAYER_PERIODS = {
    "gemma2": 2, "gemma3": 6, "gemma3n": 5, "gemma4": 6, "gpt-oss": 2, "cohere2": 4, "exaone4": 4,
    "olmo2": 4, "llama4": 4,
}  # fmt: skip
"""Architectures with libllama's usual sliding-window cache. Every nth layer has full attention."""

_MOST_DEMANDING = Settings(alpha=0, go_back=True)
_LLAMA_SERVER_SLOTS = 4
_SPARE_WINDOW_CELLS = 1024
_CELLS_PER_WINDOW_CELL = 24


@dataclass(frozen=True)
class Capacity:
    """What an engine is asked to hold at once."""

    parallel: int = 1
    cached_prefixes: int = 0
    fork_width: int = 0
    is_shared: bool = False
    """Whether many requests will share the context, which favours flash attention."""

    @property
    def _limited_parallel(self) -> int:
        """`parallel` for sliding-window and recurrent models, where each request takes memory."""
        return max(min(self.parallel, _LLAMA_SERVER_SLOTS), self.parallel // 2)

    def prefixes(self, *, is_recurrent: bool) -> int:
        limit = max(3, self._limited_parallel) if is_recurrent else self.cached_prefixes
        return min(self.cached_prefixes, limit)

    def seq_ids(self, *, is_recurrent: bool) -> int:
        width = max(self.fork_width, 1 if is_recurrent else MAX_FORK_WIDTH)
        requests = self._limited_parallel if is_recurrent else self.parallel
        count = requests * seq_ids_needed(_MOST_DEMANDING, width, is_recurrent)
        if not is_recurrent:  # Ids cost nothing here, and generate_many may run more requests.
            count += requests * width
        return min(count + self.prefixes(is_recurrent=is_recurrent), MAX_SEQUENCES)

    def windows(
        self, architecture: str | None, window: int, cells: int, options: LoadOptions
    ) -> int | None:
        """How many windows the sliding layers get. None gives them every cell."""
        if not window or architecture not in FULL_LAYER_PERIODS or options.swa_full:
            return None
        count = max(
            1 + max(_LLAMA_SERVER_SLOTS, self._limited_parallel),
            cells // _CELLS_PER_WINDOW_CELL // window,
            1 + math.ceil((_SPARE_WINDOW_CELLS - options.ubatch_size) / window),
        )
        count = min(count, MAX_SEQUENCES - SharedWindows.SPARE_IDS)
        return count if count * window + options.ubatch_size < cells else None
