"""A small model that follows one text, and measures H in the writer's place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from entropy_sampler.engine.branches import Branch
from entropy_sampler.engine.lookahead import Fork, LookAhead
from entropy_sampler.engine.work import Prefill, Strategy
from entropy_sampler.errors import ModelError
from entropy_sampler.sampling.rows import Tokens
from entropy_sampler.sampling.search import Search
from entropy_sampler.sampling.veto import scouted_turns
from llama_capi import Model

_SPARE_IDS = 256  # The sizes of one family pad the same vocabulary differently.


def check_vocabularies(writer: Model, scout: Model) -> None:
    """Tokens without text, such as control tokens, may differ in name."""
    ours, theirs = writer.vocab, scout.vocab
    reason = None
    if abs(len(ours) - len(theirs)) > _SPARE_IDS:
        reason = f"it has {len(theirs):,} tokens, and the writer {len(ours):,}"
    else:
        for token, (one, other) in enumerate(zip(ours.entries(), theirs.entries(), strict=False)):
            if one != other and ours.piece(token) != theirs.piece(token):
                reason = (
                    f"its token {token} is {theirs.text(token)!r}, and the writer's is "
                    f"{ours.text(token)!r}"
                )
                break
    if reason:
        raise ModelError(
            f"{scout.path.name} cannot scout for {writer.path.name}: {reason}. "
            "Give a scout with the same vocabulary, such as a smaller model of the same family."
        )


@dataclass
class Scout:
    """It reads the text only when it has something to measure, so it may be behind."""

    own: LookAhead
    writers: LookAhead
    veto: float
    text: Sequence[int]
    """The job's own tokens, as they change."""
    _trunk: Branch | None = None

    def catch_up(self, on_slice: Callable[[int], None] = lambda _: None) -> Strategy[Branch]:
        if self._trunk is None or self._trunk.length < len(self.text):
            tokens = self.readable(self.text).tolist()
            self._trunk = self._trunk or self.own.lane.prefixes.start(tokens)[0]
            yield Prefill(self._trunk, tokens, on_slice)
        return self._trunk

    def follow_rewind(self) -> None:
        if self._trunk and not self._trunk.truncate(min(self._trunk.length, len(self.text))):
            self.release()

    def keep_prefix(self, *, expendable: bool) -> None:
        self.follow_rewind()
        if self._trunk:
            self.own.lane.prefixes.keep(self._trunk, None, expendable=expendable)

    def release(self) -> None:
        if self._trunk:
            self._trunk.release()
        self._trunk = None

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
            for turn in scouted_turns(search, self.veto):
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
