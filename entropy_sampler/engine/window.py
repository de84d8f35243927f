"""The rolling window: it drops old tokens from a transcript that has filled the context."""

from entropy_sampler.engine.cursor import Cursor
from entropy_sampler.engine.request import Request
from entropy_sampler.engine.transcript import Transcript
from entropy_sampler.text.breaks import next_break
from entropy_sampler.text.framing import LEAST_ROOM


class Window:
    """It holds at most `size` tokens. Without `context_shift` it never moves."""

    def __init__(
        self,
        request: Request,
        transcript: Transcript,
        cursors: list[Cursor],
        size: int,
        *,
        can_shift: bool,
    ) -> None:
        self._transcript = transcript
        self._cursors = cursors
        self._size = size
        self._can_shift = can_shift
        self._framing = request.framing
        self._vocab = cursors[0].lane.model.vocab
        # Models park spare attention on the first token, and babble once its cell is gone.
        self._keep = max(
            1, request.framing.kept(request.settings, len(request.prompt), self._vocab)
        )
        self._can_move = request.settings.context_shift and size - self._keep >= LEAST_ROOM

    @property
    def can_go_on(self) -> bool:
        """Whether there is room for another token, or `make_room` can make some."""
        transcript = self._transcript
        excess = len(transcript.tokens) - self._size
        return excess < 0 or (self._can_move and transcript.settled - 1 - self._keep > excess)

    def make_room(self) -> int:
        """Moves on if it is full, and returns how many tokens that dropped."""
        tokens, room = self._transcript.tokens, self._size - self._keep
        if len(tokens) < self._size:
            return 0
        # A model that cannot shift reads the window again, so it moves further and less often.
        last = self._transcript.settled - 1
        first = min(len(tokens) - room + room // (4 if self._can_shift else 2), last)
        nearby = range(first, min(first + room // 6, last))
        stop = next_break(tokens, nearby, self._vocab, self._framing.turn_break)
        for cursor in self._cursors:
            cursor.drop(self._keep, stop)
        del tokens[self._keep : stop]
        return stop - self._keep
