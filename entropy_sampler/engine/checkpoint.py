"""Where a rewind starts from, for a model whose state cannot be wound back."""

from collections.abc import Sequence

from entropy_sampler.engine.branches import Branch
from entropy_sampler.engine.work import Prefill, Strategy
from entropy_sampler.sampling.rows import Row


class Checkpoint:
    """A branch within the settled tokens. Only a rewind moves it up."""

    def __init__(self, trunk: Branch, row: Row | None, settled: int) -> None:
        self._branch, self._row = trunk.fork(), None if row is None else row.copy()
        if trunk.length > settled:  # A paused job reads its unsettled tokens too.
            self._branch.clear()

    def restart(self, tokens: Sequence[int], settled: int) -> Strategy[tuple[Branch, Row | None]]:
        """A new trunk with the settled tokens, and their row if they are all the tokens."""
        if self._branch.length < settled:
            (row,) = yield Prefill(self._branch, tokens[:settled], lambda _: None)
            self._row = row.copy()
        return self._branch.fork(), self._row if settled == len(tokens) else None

    def release(self) -> None:
        self._branch.release()
