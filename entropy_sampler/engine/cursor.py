"""One model's cached view of a transcript."""

from collections.abc import Callable, Sequence
from typing import Protocol

from entropy_sampler.engine.branches import Branch
from entropy_sampler.engine.lane import Lane
from entropy_sampler.engine.work import Decoding, Prefill, Round
from entropy_sampler.sampling.rows import Row
from llama_capi import Model

_UNSTABLE_TOKENS = 8


class Followed(Protocol):
    """What a cursor needs of a transcript."""

    can_rewind: bool

    @property
    def tokens(self) -> Sequence[int]: ...

    @property
    def settled(self) -> int: ...


def needs_snapshots(model: Model) -> bool:
    """Whether the model's state cannot be cut back, so that going back needs an earlier copy."""
    return model.has_recurrent_state


class Cursor:
    """Keeps one sequence in the KV cache, the trunk, in step with a transcript.

    A cached prefix may stand in for the first `reusable` tokens of the prompt; None is all of
    them. `shortest_run` is the setting `n_cache_reuse`. Only the writer's cursor keeps a `row`,
    since a scout's is only ever forked.
    """

    def __init__(
        self,
        lane: Lane,
        transcript: Followed,
        *,
        reusable: int | None,
        shortest_run: int,
        is_writer: bool,
    ) -> None:
        self.lane = lane
        self.takes_snapshots = transcript.can_rewind and needs_snapshots(lane.model)
        self.cached_tokens = 0
        """How many tokens the prefix cache supplied when the trunk was last opened."""
        self._transcript = transcript
        self._reusable = reusable
        self._shortest_run = shortest_run
        self._is_writer = is_writer
        self._trunk: Branch | None = None
        self._row: Row | None = None  # Our own copy of the logits after the trunk.
        self._snapshot: tuple[Branch, Row | None] | None = None
        self._verified = 0  # No rewind can have changed this many of the trunk's tokens.

    @property
    def trunk(self) -> Branch:
        assert self._trunk is not None
        return self._trunk

    @property
    def row(self) -> Row:
        """The logits for the next token. Call `sync` first."""
        assert self._row is not None
        return self._row

    @property
    def reusable(self) -> Sequence[int]:
        """The tokens that a cached prefix may stand in for."""
        return self.readable(self._transcript.tokens[: self._reusable])

    def readable(self, tokens: Sequence[int]) -> Sequence[int]:
        """A scout may lack the ids that pad the writer's vocabulary. It reads its last instead."""
        last = len(self.lane.model.vocab) - 1
        return tokens if self._is_writer else [min(token, last) for token in tokens]

    def open(self) -> None:
        """Starts the trunk from the longest prefix that is cached."""
        self._trunk, self._row = self.lane.prefixes.start(
            self.reusable, needs_row=self._is_writer, shortest_run=self._shortest_run
        )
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
        self.lane.prefixes.keep(self.trunk, self._row, expendable=expendable)
        self._reusable = None

    def sync(self) -> Decoding[None]:
        """Keeps what the trunk shares with the transcript, drops the rest, and reads on."""
        if self._trunk is not None and not self._cut_back():
            self._trunk.release()
            self._trunk, self._row = self._snapshot or (None, None)
            self._snapshot = None
        if self._trunk is None:
            self.open()
        settled = self._transcript.settled
        if self.takes_snapshots and self._snapshot is None and self.trunk.length <= settled:
            yield from self._read(settled)
            self._snapshot = (self.trunk.fork(), self._row)
        yield from self._read(len(self._transcript.tokens))
        self._verified = settled

    def fork(self) -> Branch:
        """A new sequence that shares the trunk's cells. The caller releases it."""
        return self.trunk.fork()

    def adopt(self, fork: Branch, row: Row) -> None:
        """Makes a fork the trunk, so that the tokens decoded in it are not decoded again."""
        self.trunk.release()
        self._trunk, self._row = fork, row

    def drop(self, start: int, stop: int) -> None:
        """Drops a span of settled tokens that the transcript is about to drop.

        The later cells are shifted down where that is possible. If not, `sync` reads them again.
        """
        self._row = None  # It was computed with the span in view.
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
            self.lane.prefixes.keep(self._trunk, None, expendable=expendable)

    def close(self) -> None:
        """Frees every sequence. The next `sync` starts again from the prefix cache."""
        if self._trunk is not None:
            self._trunk.release()
        if self._snapshot is not None:
            self._snapshot[0].release()
        self._trunk = self._row = self._snapshot = None

    def _cut_back(self) -> bool:
        """Drops the tokens that were taken back. Returns False if the model cannot do that."""
        tokens, shared = self._transcript.tokens, min(self._verified, self.trunk.length)
        cached = self.trunk.tokens(shared)
        wanted = self.readable(tokens[shared : self.trunk.length])
        shared += next((i for i, token in enumerate(wanted) if token != cached[i]), len(wanted))
        if shared < self.trunk.length:
            self._row = None
        if self._is_writer and self._row is None:
            shared = min(shared, len(tokens) - 1)  # The last token is decoded again for its row.
        return self.trunk.truncate(shared)

    def _read(
        self,
        length: int,
        on_slice: Callable[[int], None] | None = None,
        on_row: Callable[[int, Row], None] | None = None,
    ) -> Decoding[None]:
        """Decodes the transcript up to `length` tokens."""
        tokens, missing = self._transcript.tokens, length - self.trunk.length
        if missing == 1:
            (row,) = yield Round([(self.trunk, self.readable(tokens[length - 1 : length]))])
        elif missing > 1:
            (row,) = yield Prefill(self.trunk, self.readable(tokens[:length]), on_slice, on_row)
        else:
            return
        self._row = row.copy() if self._is_writer else None

    def _stem_length(self) -> int:
        """How much of the prompt to cache on its own, if the model cannot cut a prefix back.

        The next prompt often differs in this one's last tokens: a chat template drops the
        `<think>` that opened a reply, or a word goes on.
        """
        is_needed = self.lane.prefixes.capacity > 2 and needs_snapshots(self.lane.model)
        return len(self._transcript.tokens) - _UNSTABLE_TOKENS if is_needed else 0
