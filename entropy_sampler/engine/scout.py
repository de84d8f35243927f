"""A small model that follows one text, and measures H in the writer's place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from entropy_sampler.engine.branches import Branch
from entropy_sampler.engine.checkpoint import Checkpoint
from entropy_sampler.engine.draft import Draft
from entropy_sampler.engine.lookahead import Fork, LookAhead
from entropy_sampler.engine.work import Prefill, Strategy
from entropy_sampler.sampling.rows import Tokens
from entropy_sampler.sampling.search import Search
from entropy_sampler.sampling.veto import scouted_turns


@dataclass
class Scout:
    """After the prompt, it reads only when it has something to measure. So it may be behind."""

    own: LookAhead
    writers: LookAhead
    draft: Draft
    reuses_prefix: bool = True
    _trunk: Branch | None = None
    _checkpoint: Checkpoint | None = None

    def catch_up(self, on_slice: Callable[[int], None] = lambda _: None) -> Strategy[Branch]:
        if self._trunk and self._trunk.length == len(self.draft.tokens):
            return self._trunk
        lane, tokens = self.own.lane, self.readable(self.draft.tokens).tolist()
        if self._trunk is None and self._checkpoint:
            self._trunk, _ = yield from self._checkpoint.restart(tokens, self.draft.settled)
        elif self._trunk is None:
            # With a token more, since it has no use for the row after the last.
            self._trunk, _ = lane.prefixes.start([*tokens, -1] if self.reuses_prefix else ())
        if self._trunk.length < len(tokens):
            yield Prefill(self._trunk, tokens, on_slice)
        if lane.model.has_recurrent_state and self.own.settings.rewinds and not self._checkpoint:
            self._checkpoint = Checkpoint(self._trunk, None, self.draft.settled)
        return self._trunk

    def follow_rewind(self) -> None:
        trunk = self._trunk
        if trunk and not trunk.truncate(min(trunk.length, len(self.draft.tokens))):
            trunk.release()
            self._trunk = None

    def keep_prefix(self, *, expendable: bool) -> None:
        self.follow_rewind()
        if self._trunk:
            self.own.lane.prefixes.keep(self._trunk, None, expendable=expendable)

    def release(self) -> None:
        if self._trunk:
            self._trunk.release()
        if self._checkpoint:
            self._checkpoint.release()
        self._trunk = self._checkpoint = None

    def find_winner(
        self, search: Search, tokens: Tokens, trunk: Branch, ending: bytes
    ) -> Strategy[Fork | None]:
        """As `LookAhead.find_winner`. The fork is the writer's, so only a veto makes one."""
        if not search.by_bound:
            return None
        own_trunk, readable = (yield from self.catch_up()), self.readable(tokens)
        own: Fork | None = None
        writers: Fork | None = None
        try:
            for turn in scouted_turns(search, self.own.settings.scout_veto):
                if turn is search:
                    own = yield from self.own.find_winner(turn, readable, own_trunk, ending, own)
                else:
                    writers = yield from self.writers.find_winner(
                        turn, tokens, trunk, ending, writers
                    )
            if own is not None and own.index == search.winner:
                self._trunk, own.branch = own.branch, own_trunk  # Adoption.
            winner, writers = writers, None
            return winner
        finally:
            for fork in filter(None, (own, writers)):
                fork.release()

    def readable(self, tokens: Sequence[int] | Tokens) -> Tokens:
        """The writer's spare ids become the scout's last one."""
        clamped: Tokens = np.minimum(tokens, len(self.own.lane.model.vocab) - 1)
        return clamped
