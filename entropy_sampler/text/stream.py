"""Turns tokens' bytes into text that is safe to show."""

import codecs
from collections.abc import Iterable

_Found = tuple[int, int, str]
"""A stop string's end, its start, and itself."""


class TextStream:
    """Holds back half a character, and whatever may turn out to be a stop string."""

    def __init__(self, stops: Iterable[str] = ()) -> None:
        self.stopped_by: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._controls: list[tuple[int, str]] = []  # Each one's place in `_held`, and its name.
        self._floor = 0  # The place of the last that was forgotten. No stop with a name spans it.

    def push(self, piece: bytes, *, final: bool = False, control: str = "") -> str:
        """The text that `piece` releases. `final` releases all that is held.

        `control` names a token that writes nothing. Only stops with that name in them see it.
        """
        if self.stopped_by is not None:
            return ""
        text = self._held + self._decoder.decode(piece, final)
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
        """Releases all that is held, and `piece`. No stop string reaches into it."""
        text, self._held = self._held + self._decoder.decode(piece), ""
        self._controls, self._floor = [], 0
        return text

    def _search_with_names(self, text: str) -> tuple[list[_Found], int]:
        """`_search` with the control tokens spelt out. It forgets those that no stop can use."""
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

        def in_text(place: int) -> int:
            spelt = sum(min(end, place) - start for start, end in spans if start < place)
            return floor + place - spelt

        return [(in_text(end), in_text(start), stop) for end, start, stop in found], in_text(cut)


def _search(text: str, stops: list[str]) -> tuple[list[_Found], int]:
    """The stops in `text`, and where one may be under way."""
    found = [(at + len(stop), at, stop) for stop in stops if (at := text.find(stop)) >= 0]
    return found, min((start_of_partial(text, stop) for stop in stops), default=len(text))


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that `stop` begins with starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
