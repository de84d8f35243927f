"""Keeps one sequence in a model's KV cache in sync with a transcript."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from entropy_sampler.engine.kv_cache import KvSequence
from entropy_sampler.engine.model_runner import ModelRunner
from entropy_sampler.engine.work import Decode, Decoding, Prefill
from entropy_sampler.events import Attention
from entropy_sampler.sampling.rows import Row

_UNSTABLE_TOKENS = 8


class TokenSource(Protocol):
    """What a cursor needs of a transcript."""

    can_rewind: bool

    @property
    def tokens(self) -> Sequence[int]: ...

    @property
    def committed(self) -> int: ...


@dataclass(slots=True)
class TokenView:
    """Stands in for the transcript where a sequence has other tokens, as a contrast does."""

    tokens: Sequence[int]
    committed: int
    can_rewind: bool = False


class Ahead(NamedTuple):
    """A token that was decoded before it was drawn, and the logits after it."""

    token: int
    row: Row


def keep_ahead(tokens: Sequence[int], rows: Sequence[Row]) -> list[Ahead]:
    return [Ahead(token, row.copy()) for token, row in zip(tokens, rows, strict=True)]


class Cursor:
    """The prefix cache may supply the first `reusable` tokens of the prompt; None is all of them.

    With `runs_ahead`, the sequence may end in tokens that the transcript does not have yet: a
    draft, or the rest of a word. If the transcript goes the same way, they need no decode.
    """

    def __init__(
        self,
        runner: ModelRunner,
        transcript: TokenSource,
        *,
        reusable: int | None,
        min_cache_reuse: int = 0,
        salt: str = "",
        is_draft: bool = False,
        runs_ahead: bool = False,
        reads_attention: bool = False,
    ) -> None:
        self.runner = runner
        self.salt = salt
        self.runs_ahead = runs_ahead
        self.reads_attention = reads_attention
        self.ahead: list[Ahead] = []
        self.cached_tokens = 0
        """How many tokens the prefix cache supplied when the sequence was last opened."""
        self._transcript = transcript
        self._reusable = reusable
        self._min_cache_reuse = min_cache_reuse
        self._is_draft = is_draft
        self._sequence: KvSequence | None = None
        self._row: Row | None = None  # Our own copy of the logits after `length` tokens.
        # A recurrent model cannot remove tokens, so a rewind goes back to a copy of its state.
        self._takes_checkpoints = transcript.can_rewind and runner.model.has_recurrent_state
        self._checkpoint: tuple[KvSequence, Row | None] | None = None
        self._verified = 0  # No rewind can have changed this many of the sequence's tokens.

    @property
    def sequence(self) -> KvSequence:
        assert self._sequence is not None
        return self._sequence

    @property
    def length(self) -> int:
        """The sequence's length, less the tokens that were decoded ahead."""
        return self._sequence.length - len(self.ahead) if self._sequence else 0

    @property
    def row(self) -> Row:
        """The logits for the next token. Call `sync` first."""
        assert self._row is not None
        return self._row

    @property
    def attention(self) -> Attention | None:
        """The attention statistics for `row`, if the request uses them."""
        return self.sequence.attention_at(self.length - 1) if self.reads_attention else None

    @property
    def reusable(self) -> Sequence[int]:
        """The tokens that the prefix cache may supply."""
        return self._in_vocabulary(self._transcript.tokens[: self._reusable])

    def open(self) -> None:
        """Starts the sequence from the longest prefix that is cached."""
        self._sequence, self._row = self.runner.prefixes.match_prefix(
            self.reusable, self.salt, min_cache_reuse=self._min_cache_reuse
        )
        if self.reads_attention and self._row is not None and self.attention is None:
            self._row = None  # It was cached by a request that did not use attention weights.
            if not self._sequence.truncate(self._sequence.length - 1):
                self._sequence.clear()
        self.cached_tokens = self._sequence.length
        self._verified = min(self._sequence.length, self._transcript.committed)

    def open_from(self, other: "Cursor", shared: int) -> None:
        """Starts the sequence from the first `shared` tokens of another cursor's, if it can."""
        source = other._sequence
        if self._sequence is None and source and shared <= (source.shifted_from or source.length):
            self._sequence = source.fork()
            if not self._sequence.truncate(shared):
                self._sequence.clear()
            self._verified = 0

    def prefill(
        self,
        on_chunk: Callable[[int], None],
        on_row: Callable[[int, Row], None] | None = None,
        *,
        expendable: bool,
    ) -> Decoding[None]:
        """The first `sync`, which also leaves the prompt in the prefix cache."""
        if self._sequence is None:
            self.open()
        length = len(self._transcript.tokens)
        if on_row and self._row is not None and self.sequence.length < length:
            on_row(self.sequence.length - 1, self._row)
        if not on_row and self.sequence.length < (stable := self._stable_length()):
            yield from self._decode_to(stable, on_chunk)
            self.cache_prefix(expendable=expendable)
        yield from self._decode_to(length, on_chunk, on_row)
        self.runner.prefixes.insert(self.sequence, self._row, self.salt, expendable=expendable)
        self._reusable = None

    def align(self) -> int:
        """Removes the tokens that were rewound, and returns how many are left to decode."""
        if self._sequence is not None and not self._remove_rewound():
            self._sequence.release()
            self._sequence, self._row = self._checkpoint or (None, None)
            self._checkpoint, self.ahead = None, []
        if self._sequence is None:
            self.open()
        return len(self._transcript.tokens) - self.length

    def sync(self, draft: Sequence[int] = ()) -> Decoding[None]:
        """Catches up with the transcript. If that takes one token, `draft` is decoded with it."""
        missing = self.align()
        tokens, committed = self._transcript.tokens, self._transcript.committed
        if self._takes_checkpoints and not self._checkpoint and self.sequence.length <= committed:
            yield from self._decode_to(committed)
            self._checkpoint = (self.sequence.fork(), self._row)
        if draft and missing == 1:
            row, *rows = yield Decode([(self.sequence, [tokens[-1], *draft])])
            self._row, self.ahead = row.copy(), keep_ahead(draft, rows)
        yield from self._decode_to(len(tokens))
        self._verified = committed

    def prepare_to_fork(self) -> Decoding[None]:
        """Prefills again if a sliding window has recycled cells that a fork would need."""
        if self.ahead and not self.sequence.can_keep(self.length):
            self.close()
            yield from self.sync()

    def fork(self) -> KvSequence:
        """A new sequence that shares the transcript's cells. The caller releases it."""
        fork = self.sequence.fork()
        fork.cut(len(self.ahead))
        return fork

    def adopt(self, fork: KvSequence, row: Row, ahead: Sequence[Ahead] = ()) -> None:
        """Replaces the sequence with a fork, so that the fork's tokens are not decoded again."""
        self.sequence.release()
        self._sequence, self._row, self.ahead = fork, row, list(ahead)

    def drop(self, start: int, stop: int) -> None:
        """Drops a span of committed tokens that the transcript is about to drop.

        The later cells are shifted down where that is possible. If not, `sync` decodes them again.
        """
        self._row, self.ahead = None, []  # They were computed with the span in view.
        if self._sequence is None:
            return
        sequence = self._sequence
        has_shifted = self._remove_rewound() and self.runner.prefixes.remove_span(
            sequence, start, stop
        )
        if self._checkpoint or not (has_shifted or sequence.truncate(min(start, sequence.length))):
            self.close()
        self._verified = min(self._verified, start)

    def cache_prefix(self, *, expendable: bool) -> None:
        """Leaves the sequence in the prefix cache, for a later prompt that starts the same way."""
        if self._sequence is not None:
            self.runner.prefixes.insert(self._sequence, None, self.salt, expendable=expendable)

    def close(self) -> None:
        """Frees its sequences. The next `sync` starts again from the prefix cache."""
        if self._sequence is not None:
            self._sequence.release()
        if self._checkpoint is not None:
            self._checkpoint[0].release()
        self._sequence = self._row = self._checkpoint = None
        self.ahead = []

    def _remove_rewound(self) -> bool:
        """Removes the tokens that were rewound. Returns False if the model cannot do that."""
        tokens, shared = self._transcript.tokens, min(self._verified, self.sequence.length)
        cached = self.sequence.tokens(shared)
        wanted = self._in_vocabulary(tokens[shared : self.sequence.length])
        shared += next((i for i, token in enumerate(wanted) if token != cached[i]), len(wanted))
        reached = shared - self.length
        if reached:
            self._row = self.ahead[reached - 1].row if reached > 0 else None
        self.ahead = self.ahead[reached:] if reached >= 0 and shared == len(tokens) else []
        if self.ahead:
            return True
        if self._row is None:
            shared = min(shared, len(tokens) - 1)  # The last token is decoded again for its logits.
        return self.sequence.truncate(shared)

    def _decode_to(
        self,
        length: int,
        on_chunk: Callable[[int], None] | None = None,
        on_row: Callable[[int, Row], None] | None = None,
    ) -> Decoding[None]:
        """Decodes the transcript up to `length` tokens."""
        if length == self.length + 1:
            last = self._in_vocabulary(self._transcript.tokens[length - 1 : length])
            (row,) = yield Decode([(self.sequence, last)])
            self._row = row.copy()
        elif length > self.length:
            tokens = self._in_vocabulary(self._transcript.tokens[:length])
            (row,) = yield Prefill(self.sequence, tokens, on_chunk, on_row)
            self._row = row.copy()

    def _in_vocabulary(self, tokens: Sequence[int]) -> Sequence[int]:
        """For a draft model, replaces the ids that pad the target's vocabulary with its last id."""
        last = len(self.runner.model.vocab) - 1
        return np.minimum(tokens, last).tolist() if self._is_draft else tokens

    def _stable_length(self) -> int:
        """How much of the prompt to cache on its own, since a recurrent state is reused only whole.

        The next prompt often differs in this one's last tokens: a chat template drops the
        `<think>` that opened a reply, or a word goes on.
        """
        is_needed = self.runner.prefixes.capacity > 2 and self.runner.model.has_recurrent_state
        return len(self._transcript.tokens) - _UNSTABLE_TOKENS if is_needed else 0
