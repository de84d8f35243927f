"""Rewrites a value as JSON, from JSON or from the near relatives that models write.

Those are Python's literals, and Gemma's, which has bare keys and a quote of its own.
"""

import math
from functools import lru_cache

import regex

from entropy_sampler.chat.tools.calls import to_json

_MAX_DEPTH = 100
_WORDS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = (
    r"(?:-?(?:0|[1-9][0-9]{0,299})(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?|[Tt]rue|[Ff]alse|null|None)"
    r"(?=[^\w.+-])"
)
_HEX = "[0-9a-fA-F]"
_HIGH, _LOW = rf"\\u[dD][89abAB]{_HEX}{{2}}", rf"\\u[dD][c-fC-F]{_HEX}{{2}}"
_ESCAPE = rf"{_HIGH}{_LOW}|(?!{_HIGH}|{_LOW})\\u{_HEX}{{4}}|\\x{_HEX}{{2}}|\\[^ux]"
_ESCAPED = dict(zip("bfnrt\"'/\\", "\b\f\n\r\t\"'/\\", strict=True))
_DELIMITERS = r",:)\]}"

compiled = lru_cache(maxsize=1024)(regex.compile)


class UnfinishedError(Exception):
    """The text ends too early, or is malformed. Only the rest of the reply can tell which."""


class LiteralReader:
    """What is in `output` stays true however `text` goes on, so it can be streamed."""

    def __init__(self, text: str, at: int = 0, quote: str = "") -> None:
        self.text = text
        self.at = at
        self.output: list[str] = []
        self._quote = quote

    def take(self, pattern: str) -> "regex.Match[str] | None":
        """Moves past any whitespace and the regex, if it comes next."""
        if found := compiled(rf"\s*+(?:{pattern})").match(self.text, self.at):
            self.at = found.end()
        return found

    def expect(self, pattern: str) -> "regex.Match[str]":
        if not (found := self.take(pattern)):
            raise UnfinishedError
        return found

    def value(self, depth: int = 0) -> None:
        if depth > _MAX_DEPTH:
            raise UnfinishedError
        if opening := self.take(r"([\[{])"):
            closing, separator = "]" if opening[1] == "[" else "}", ""
            self.output.append(opening[1])
            while not self.take(f",?\\s*\\{closing}"):
                self.expect(separator.strip())
                label = f"{to_json(self.key())}: " if closing == "}" else ""
                self.expect(r"(?=[^\]}])")
                self.output.append(separator + label)
                self.value(depth + 1)
                separator = ", "
            self.output.append(closing)
        elif (string := self._string()) is not None:
            self.add_string(*string)
        else:
            scalar = self.expect(_SCALAR)[0].strip()
            if scalar[-1].isdigit() and math.isinf(float(scalar)):
                raise UnfinishedError
            self.output.append(_WORDS.get(scalar, scalar))

    def key(self) -> str:
        key, is_whole = self._string() or (self.expect(r"([^\s:,{}<][^:,{}]*)")[1].strip(), True)
        if not is_whole:
            raise UnfinishedError
        self.expect(":")
        return key

    def add_string(self, text: str, is_whole: bool) -> None:
        self.output.append(to_json(text) if is_whole else to_json(text)[:-1])
        if not is_whole:
            raise UnfinishedError

    def until(self, pattern: str) -> tuple[str, bool]:
        """The text before the regex, and whether all of the regex came."""
        found = compiled(pattern).search(self.text, self.at, partial=True)
        start, stop = found.span() if found else (len(self.text), len(self.text))
        text, self.at = self.text[self.at : start], stop
        return text, bool(found and not found.partial)

    def _string(self) -> tuple[str, bool] | None:
        if self._quote and self.take(own := regex.escape(self._quote)):
            return self.until(own)
        if not (opening := self.take("([\"'])")):
            return None
        # Models leave quotes unescaped, so one ends the string only before a delimiter.
        quote = opening[1]
        inner = rf"(?:[^{quote}\\]++|{quote}(?=\s*+[^{_DELIMITERS}])|{_ESCAPE})*+"
        found = compiled(inner).match(self.text, self.at)
        text = found[0] if found else ""
        self.at += len(text)
        is_whole = self.take(rf"{quote}(?=\s*+[{_DELIMITERS}])") is not None
        return compiled(_ESCAPE).sub(_unescaped, text), is_whole


def as_json(literal: str) -> str | None:
    """None unless the text is one whole value."""
    reader = LiteralReader(f"{literal.strip()}]")
    try:
        reader.value()
        reader.expect(r"\]\Z")
    except UnfinishedError:
        return None
    return "".join(reader.output)


def _unescaped(escape: "regex.Match[str]") -> str:
    if escape[0][1] not in "ux":
        return _ESCAPED.get(escape[0][1], escape[0])
    digits = "".join(each[1:].zfill(4) for each in escape[0].split("\\")[1:])
    return bytes.fromhex(digits).decode("utf-16-be")
