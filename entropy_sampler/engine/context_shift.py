"""Context shift: drops old tokens from a transcript that has filled the context."""

from entropy_sampler.engine.cursor import Cursor
from entropy_sampler.engine.plan import Plan
from entropy_sampler.engine.request import Request
from entropy_sampler.engine.transcript import Transcript
from entropy_sampler.prompt.breaks import next_break


class ContextShift:
    """The first of `cursors` is the target model's."""

    def __init__(
        self, request: Request, plan: Plan, transcript: Transcript, cursors: list[Cursor]
    ) -> None:
        self._transcript = transcript
        self._cursors = cursors
        self._max_length = plan.max_length
        self._kept = plan.kept_tokens
        self._turn_break = request.layout.turn_break

    @property
    def has_room(self) -> bool:
        """Whether there is room for another token, or `make_room` can make some."""
        excess = len(self._transcript.tokens) - self._max_length
        if excess < 0 or self._kept is None:
            return excess < 0
        return self._transcript.committed - 1 - self._kept > excess

    def make_room(self) -> int:
        """Shifts if the context is full, and returns how many tokens that dropped."""
        tokens, target = self._transcript.tokens, self._cursors[0].runner
        if len(tokens) < self._max_length or self._kept is None:
            return 0
        room, last = self._max_length - self._kept, self._transcript.committed - 1
        # A model that cannot shift its cache must prefill again, so it drops more at a time.
        dropped = room // (4 if target.context.can_shift else 2)
        first = min(len(tokens) - room + dropped, last)
        nearby = range(first, min(first + room // 6, last))
        stop = next_break(tokens, nearby, target.model.vocab, self._turn_break)
        for cursor in self._cursors:
            cursor.drop(self._kept, stop)
        del tokens[self._kept : stop]
        return stop - self._kept
