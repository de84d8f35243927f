"""How many cells, sequence ids and sliding windows an engine's context gets."""

import math
from typing import NamedTuple

from entropy_sampler.engine.request import sequences_needed
from entropy_sampler.options import LoadOptions
from entropy_sampler.sampling.widths import WIDEST
from entropy_sampler.settings import Settings
from llama_capi import MAX_SEQUENCES
from llama_capi.windows import SharedWindows

FORK_CELLS = 256  # libllama sizes its cache in steps of 256 anyway.
FULL_LAYER_PERIODS = {
    "gemma2": 2, "gemma3": 6, "gemma3n": 5, "gemma4": 6, "gpt-oss": 2, "cohere2": 4, "exaone4": 4,
    "olmo2": 4, "llama4": 4,
}  # fmt: skip
"""The architectures with libllama's usual sliding-window cache, and how often a layer is full."""

_NEEDS_MOST = Settings(alpha=0, go_back=True)
_USUAL_TEXTS = 4  # As many as llama-server runs by default.
_SPARE_WINDOW_CELLS = 1024
_CELLS_FOR_A_WINDOW_CELL = 24


class Load(NamedTuple):
    """What an engine is asked to hold at once."""

    parallel: int = 1
    cached_prefixes: int = 0
    fork_width: int = 0

    @property
    def costly_texts(self) -> int:
        """How many texts get room, where each costs a window or several recurrent states."""
        return max(min(self.parallel, _USUAL_TEXTS), self.parallel // 2)

    def prefixes(self, *, is_recurrent: bool) -> int:
        most = max(3, self.costly_texts) if is_recurrent else self.cached_prefixes
        return min(self.cached_prefixes, most)

    def sequences(self, *, is_recurrent: bool) -> int:
        width = max(self.fork_width, 1 if is_recurrent else WIDEST)
        texts = self.costly_texts if is_recurrent else self.parallel
        count = texts * sequences_needed(_NEEDS_MOST, width, is_recurrent)
        if not is_recurrent:  # Ids cost nothing here, and generate_many may ask for more texts.
            count += texts * width
        return min(count + self.prefixes(is_recurrent=is_recurrent), MAX_SEQUENCES)

    def windows(
        self, architecture: str | None, window: int, cells: int, options: LoadOptions
    ) -> int | None:
        """How many windows the sliding layers get. None gives them every cell."""
        if not window or architecture not in FULL_LAYER_PERIODS or options.swa_full:
            return None
        count = max(
            1 + max(_USUAL_TEXTS, self.costly_texts),
            cells // _CELLS_FOR_A_WINDOW_CELL // window,
            1 + math.ceil((_SPARE_WINDOW_CELLS - options.ubatch_size) / window),
        )
        count = min(count, MAX_SEQUENCES - SharedWindows.SPARE_IDS)
        return count if count * window + options.ubatch_size < cells else None
