"""Turns tokens' bytes into text that is safe to show."""

import codecs
from collections.abc import Iterable


class TextStream:
    """Holds back half a character, and whatever may turn out to be a stop string."""

    def __init__(self, stops: Iterable[str] = ()) -> None:
        self.stopped_by: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, piece: bytes, *, final: bool = False) -> str:
        """The text that `piece` releases. `final` releases all that is held."""
        if self.stopped_by is not None:
            return ""
        text = self._held + self._decoder.decode(piece, final)
        # The stop that is completed first wins, so the result does not depend on the tokens.
        found = [(at + len(s), at, s) for s in self._stops if (at := text.find(s)) >= 0]
        if found:
            _, start, self.stopped_by = min(found)
            return text[:start]
        cut = len(text)
        if not final:
            cut = min((start_of_partial(text, stop) for stop in self._stops), default=cut)
        self._held = text[cut:]
        return text[:cut]


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that `stop` begins with starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
