"""One model's cached view of a transcript."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from entropy_sampler.engine.branches import Branch
from entropy_sampler.engine.lane import Lane
from entropy_sampler.engine.work import Decoding, Prefill, Round
from entropy_sampler.events import Attention
from entropy_sampler.sampling.rows import Row
from llama_capi import Model

_UNSTABLE_TOKENS = 8
_LEAST_SLIDING_WINDOW = 64  # It must hold the longest chain with room to spare.


class Followed(Protocol):
    """What a cursor needs of a transcript."""

    can_rewind: bool

    @property
    def tokens(self) -> Sequence[int]: ...

    @property
    def settled(self) -> int: ...


@dataclass(slots=True)
class View:
    """Tokens for a cursor to follow that are not the transcript's own."""

    tokens: Sequence[int]
    settled: int
    can_rewind: bool = False


class Ahead(NamedTuple):
    """A token that was decoded before it was drawn, and the logits after it."""

    token: int
    row: Row


def keep_ahead(tokens: Sequence[int], rows: Sequence[Row]) -> list[Ahead]:
    return [Ahead(token, row.copy()) for token, row in zip(tokens, rows, strict=True)]


def can_run_ahead(model: Model) -> bool:
    """Whether tokens that were decoded in advance can be cut off again."""
    return not (needs_snapshots(model) or 0 < model.sliding_window < _LEAST_SLIDING_WINDOW)


def needs_snapshots(model: Model) -> bool:
    """Whether the model's state cannot be cut back, so that going back needs an earlier copy."""
    return model.has_recurrent_state


class Cursor:
    """Keeps one sequence in the KV cache, the trunk, in step with a transcript.

    A cached prefix may stand in for the first `reusable` tokens of the prompt; None is all of
    them. `shortest_run` is the setting `n_cache_reuse`. A scout's cursor keeps no `row`, since
    it is only ever forked.

    With `runs_ahead`, the trunk may end in tokens that the transcript lacks so far: guesses, or the
    rest of a word. If the transcript goes the same way, their rows need no decode.
    """

    def __init__(
        self,
        lane: Lane,
        transcript: Followed,
        *,
        reusable: int | None,
        shortest_run: int,
        salt: str,
        is_writer: bool,
        keeps_row: bool = True,
        runs_ahead: bool = False,
        reads_attention: bool = False,
    ) -> None:
        self.lane = lane
        self.salt = salt
        self.runs_ahead = runs_ahead and can_run_ahead(lane.model)
        self.reads_attention = reads_attention
        self.ahead: list[Ahead] = []
        self.takes_snapshots = transcript.can_rewind and needs_snapshots(lane.model)
        self.cached_tokens = 0
        """How many tokens the prefix cache supplied when the trunk was last opened."""
        self._transcript = transcript
        self._reusable = reusable
        self._shortest_run = shortest_run
        self._is_writer = is_writer
        self._keeps_row = keeps_row
        self._trunk: Branch | None = None
        self._row: Row | None = None  # Our own copy of the logits after `length` tokens.
        self._snapshot: tuple[Branch, Row | None] | None = None
        self._verified = 0  # No rewind can have changed this many of the trunk's tokens.

    @property
    def trunk(self) -> Branch:
        assert self._trunk is not None
        return self._trunk

    @property
    def length(self) -> int:
        """The trunk's tokens, less those that are ahead."""
        return self._trunk.length - len(self.ahead) if self._trunk else 0

    @property
    def row(self) -> Row:
        """The logits for the next token. Call `sync` first."""
        assert self._row is not None
        return self._row

    @property
    def attention(self) -> Attention | None:
        """The attention that gave `row`, if this cursor reads it."""
        return self.trunk.attention_at(self.length - 1) if self.reads_attention else None

    @property
    def reusable(self) -> Sequence[int]:
        """The tokens that a cached prefix may stand in for."""
        return self.readable(self._transcript.tokens[: self._reusable])

    def readable(self, tokens: Sequence[int]) -> Sequence[int]:
        """A small model reads its last id in place of those that pad the writer's vocabulary."""
        last = len(self.lane.model.vocab) - 1
        return tokens if self._is_writer else np.minimum(tokens, last).tolist()

    def open(self) -> None:
        """Starts the trunk from the longest prefix that is cached."""
        self._trunk, self._row = self.lane.prefixes.start(
            self.reusable, self.salt, needs_row=self._keeps_row, shortest_run=self._shortest_run
        )
        if self.reads_attention and self._row is not None and self.attention is None:
            self._row = None  # It was cached by a text that did not read attention.
            if not self._trunk.truncate(self._trunk.length - 1):
                self._trunk.clear()
        self.cached_tokens = self._trunk.length
        self._verified = min(self._trunk.length, self._transcript.settled)

    def open_from(self, other: "Cursor", shared: int) -> None:
        """Starts the trunk from the first `shared` cells of another cursor's, if it can."""
        source = other._trunk
        if self._trunk is None and source and shared <= (source.shifted_from or source.length):
            self._trunk = source.fork()
            if not self._trunk.truncate(shared):
                self._trunk.clear()
            self._verified = 0

    def read_prompt(
        self,
        on_slice: Callable[[int], None],
        on_row: Callable[[int, Row], None] | None = None,
        *,
        expendable: bool,
    ) -> Decoding[None]:
        """The first `sync`, which also leaves the prompt in the prefix cache."""
        if self._trunk is None:
            self.open()
        length = len(self._transcript.tokens)
        if on_row and self._row is not None and self.trunk.length < length:
            on_row(self.trunk.length - 1, self._row)
        if not on_row and self.trunk.length < (stem := self._stem_length()):
            yield from self._read(stem, on_slice)
            self.keep(expendable=expendable)
        yield from self._read(length, on_slice, on_row)
        self.lane.prefixes.keep(self.trunk, self._row, self.salt, expendable=expendable)
        self._reusable = None

    def sync(self, guess: Callable[[], Decoding[list[int]]] | None = None) -> Decoding[None]:
        """Keeps what the trunk shares with the transcript, drops the rest, and reads on.

        If one token is left to read, the tokens from `guess` are decoded with it.
        """
        if self._trunk is not None and not self._cut_back():
            self._trunk.release()
            self._trunk, self._row = self._snapshot or (None, None)
            self._snapshot, self.ahead = None, []
        if self._trunk is None:
            self.open()
        settled = self._transcript.settled
        if self.takes_snapshots and self._snapshot is None and self.trunk.length <= settled:
            yield from self._read(settled)
            self._snapshot = (self.trunk.fork(), self._row)
        tokens = self._transcript.tokens
        if guess and self.length == len(tokens) - 1 and (guesses := (yield from guess())):
            row, *rows = yield Round([(self.trunk, [tokens[-1], *guesses])])
            self._row, self.ahead = row.copy(), keep_ahead(guesses, rows)
        yield from self._read(len(tokens))
        self._verified = settled

    def prepare_to_fork(self) -> Decoding[None]:
        """Reads the text again if a sliding window has recycled cells that a fork would need."""
        if self.ahead and not self.trunk.can_keep(self.length):
            self.close()
            yield from self.sync()

    def fork(self) -> Branch:
        """A new sequence that shares the transcript's cells. The caller releases it."""
        fork = self.trunk.fork()
        fork.cut(len(self.ahead))
        return fork

    def adopt(self, fork: Branch, row: Row, ahead: Sequence[Ahead] = ()) -> None:
        """Makes a fork the trunk, so that the tokens decoded in it are not decoded again."""
        self.trunk.release()
        self._trunk, self._row, self.ahead = fork, row, list(ahead)

    def drop(self, start: int, stop: int) -> None:
        """Drops a span of settled tokens that the transcript is about to drop.

        The later cells are shifted down where that is possible. If not, `sync` reads them again.
        """
        self._row, self.ahead = None, []  # They were computed with the span in view.
        if self._trunk is None:
            return
        has_shifted = self._cut_back() and self.lane.prefixes.remove_span(self._trunk, start, stop)
        if self._snapshot or not (
            has_shifted or self._trunk.truncate(min(start, self._trunk.length))
        ):
            self.close()
        self._verified = min(self._verified, start)

    def keep(self, *, expendable: bool) -> None:
        """Leaves the trunk in the prefix cache, for a later prompt that starts the same way."""
        if self._trunk is not None:
            self.lane.prefixes.keep(self._trunk, None, self.salt, expendable=expendable)

    def close(self) -> None:
        """Frees every sequence. The next `sync` starts again from the prefix cache."""
        if self._trunk is not None:
            self._trunk.release()
        if self._snapshot is not None:
            self._snapshot[0].release()
        self._trunk = self._row = self._snapshot = None
        self.ahead = []

    def _cut_back(self) -> bool:
        """Drops the tokens that were taken back. Returns False if the model cannot do that."""
        tokens, shared = self._transcript.tokens, min(self._verified, self.trunk.length)
        cached = self.trunk.tokens(shared)
        wanted = self.readable(tokens[shared : self.trunk.length])
        shared += next((i for i, token in enumerate(wanted) if token != cached[i]), len(wanted))
        reached = shared - self.length
        if reached:
            self._row = self.ahead[reached - 1].row if reached > 0 else None
        self.ahead = self.ahead[reached:] if reached >= 0 and shared == len(tokens) else []
        if self.ahead:
            return True
        if self._keeps_row and self._row is None:
            shared = min(shared, len(tokens) - 1)  # The last token is decoded again for its row.
        return self.trunk.truncate(shared)

    def _read(
        self,
        length: int,
        on_slice: Callable[[int], None] | None = None,
        on_row: Callable[[int, Row], None] | None = None,
    ) -> Decoding[None]:
        """Decodes the transcript up to `length` tokens."""
        tokens, missing = self._transcript.tokens, length - self.length
        if missing == 1:
            (row,) = yield Round([(self.trunk, self.readable(tokens[length - 1 : length]))])
        elif missing > 1:
            (row,) = yield Prefill(self.trunk, self.readable(tokens[:length]), on_slice, on_row)
        else:
            return
        self._row = row.copy() if self._keeps_row else None

    def _stem_length(self) -> int:
        """How much of the prompt to cache on its own, if the model cannot cut a prefix back.

        The next prompt often differs in this one's last tokens: a chat template drops the
        `<think>` that opened a reply, or a word goes on.
        """
        is_needed = self.lane.prefixes.capacity > 2 and needs_snapshots(self.lane.model)
        return len(self._transcript.tokens) - _UNSTABLE_TOKENS if is_needed else 0
