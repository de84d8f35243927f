"""Turns tokens' bytes into streamed text, and finds stop strings."""

import codecs
from collections.abc import Iterable

_Found = tuple[int, int, str]
"""A stop string's end, its start, and itself."""


class TextStream:
    """Holds back incomplete UTF-8, and text that may be the start of a stop string.

    `endings` are stop strings that apply only once there is more than whitespace.
    """

    def __init__(self, stops: Iterable[str] = (), endings: Iterable[str] = ()) -> None:
        self.stopped_by: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._endings = list(endings)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._controls: list[tuple[int, str]] = []  # Each one's offset in `_held`, and its name.
        self._floor = 0  # No stop string with a control token in it can start before this offset.

    def push(self, piece: bytes, *, final: bool = False, control: str = "") -> str:
        """The text that `piece` releases. `final` releases all that is held.

        `control` is the name of a token that adds no text. Only stops that contain it can match it.
        """
        if self.stopped_by is not None:
            return ""
        text = self._held + self._decoder.decode(piece, final)
        if self._endings and piece.strip():
            self._stops, self._endings = self._stops + self._endings, []
        if control and any(control in stop for stop in self._stops):
            self._controls.append((len(text), control))
        found, cut = _search(text, self._stops)
        if self._controls:
            found_by_name, cut_by_name = self._search_with_names(text)
            found, cut = found + found_by_name, min(cut, cut_by_name)
        if found:
            # The stop that is completed first wins, so the result does not depend on the tokens.
            _, start, self.stopped_by = min(found)
            return text[:start]
        cut = len(text) if final else cut
        self._held, self._floor = text[cut:], max(0, self._floor - cut)
        self._controls = [(at - cut, name) for at, name in self._controls if at >= cut]
        return text[:cut]

    def push_unsearched(self, piece: bytes) -> str:
        """Releases all that is held, and `piece`, without looking for stop strings."""
        text, self._held = self._held + self._decoder.decode(piece), ""
        self._controls, self._floor = [], 0
        return text

    def _search_with_names(self, text: str) -> tuple[list[_Found], int]:
        """`_search` with control tokens spelt out. Forgets those that no stop can now match."""
        floor = self._floor
        named, spans, done = "", [], floor
        for at, name in self._controls:
            named, done = named + text[done:at] + name, at
            spans.append((len(named) - len(name), len(named)))
        names = {name for _, name in self._controls}
        stops = [stop for stop in self._stops if any(name in stop for name in names)]
        found, cut = _search(named + text[done:], stops)
        if useless := sum(end <= cut for _, end in spans):
            self._floor, self._controls = self._controls[useless - 1][0], self._controls[useless:]

        def in_text(offset: int) -> int:
            spelt = sum(min(end, offset) - start for start, end in spans if start < offset)
            return floor + offset - spelt

        return [(in_text(end), in_text(start), stop) for end, start, stop in found], in_text(cut)


def _search(text: str, stops: list[str]) -> tuple[list[_Found], int]:
    """The stop strings in `text`, and the offset of the first partial match."""
    found = [(at + len(stop), at, stop) for stop in stops if (at := text.find(stop)) >= 0]
    return found, min((start_of_partial(text, stop) for stop in stops), default=len(text))


def start_of_partial(text: str, stop: str) -> int:
    """The offset of the longest suffix of `text` that is a prefix of `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
