"""Translates llama.cpp's GBNF to llguidance's Lark.

llguidance's own translator misreads Unicode escapes and `.`, and reports faults by their place
in its output.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import NoReturn

from entropy_sampler.errors import SettingsError

_MAX_NESTING = 24
_MAX_DEPTH = 200  # llguidance's time grows much faster than the depth of an expression.
_MAX_COUNT = 10_000
_MAX_REPETITIONS = 2000
_SPACE = re.compile(r"(?:\s|#[^\n]*)*+")
_NAME = re.compile(r"[A-Za-z0-9_-]++")
_HEAD = re.compile(rf"({_NAME.pattern})\s*+::=")
_REPEAT = re.compile(r"[*+?]|\{\s*(\d{1,9})\s*(?:,\s*(\d{0,9})\s*)?\}", re.ASCII)
_CHARACTER = re.compile(
    r'\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[nrt\\"\[\]^/-])|[^\\]'
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_ANY = "/(?s:.)/"


@dataclass
class _Rule:
    words: list[str | re.Match[str]] = field(default_factory=list)
    """Lark's words. A match is the name of a rule, where it stands in the grammar."""
    nesting: int = 0

    @property
    def uses(self) -> list[re.Match[str]]:
        return [word for word in self.words if isinstance(word, re.Match)]


def to_lark(grammar: str) -> str:
    rules = _Parser(grammar).rules()
    # A rule that reaches no cycle becomes a regular expression, which is far faster to follow.
    order = TopologicalSorter({name: [use[0] for use in r.uses] for name, r in rules.items()})
    regular: dict[str, int] = {}
    with suppress(CycleError):
        order.prepare()
    while ready := order.get_ready():
        for name in ready:
            below = max((regular[use[0]] for use in rules[name].uses), default=0)
            regular[name] = 1 + rules[name].nesting + below
            if regular[name] > _MAX_DEPTH:
                raise SettingsError(
                    f"grammar: below {name!r}, rules and groups go deeper than {_MAX_DEPTH}."
                )
        order.done(*ready)

    names = {name: f"{'R' if name in regular else 'r'}{n}" for n, name in enumerate(rules)}
    lines = [f"start: {names['root']}"]
    for name, rule in rules.items():
        words = (word if isinstance(word, str) else names[word[0]] for word in rule.words)
        lines.append(f"{names[name]}: {' '.join(words)}")
    return "\n".join(lines)


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0
        self._repetitions = 0

    def rules(self) -> dict[str, _Rule]:
        rules: dict[str, _Rule] = {}
        while self._peek():
            head = self._take(_HEAD) or self._fail("expected a rule, as in name ::= ...")
            if head[1] in rules:
                self._fail(f"the rule {head[1]!r} is defined twice", head.start())
            rules[head[1]] = rule = _Rule()
            self._alternatives(rule, depth=0)
        for use in (use for rule in rules.values() for use in rule.uses):
            if use[0] not in rules:
                self._fail(f"the rule {use[0]!r} is not defined", use.start())
        if "root" not in rules:
            self._fail("there is no rule named root", 0)
        return rules

    def _alternatives(self, rule: _Rule, depth: int) -> None:
        if depth > _MAX_NESTING:
            self._fail(f"groups are nested deeper than {_MAX_NESTING}")
        rule.nesting = max(rule.nesting, depth)
        while True:
            before = len(rule.words)
            while self._peek() not in ("", "|", ")") and not _HEAD.match(self._text, self._at):
                self._item(rule, depth)
            if len(rule.words) == before:
                rule.words.append('""')
            if self._peek() != "|":
                return
            self._at += 1
            rule.words.append("|")

    def _item(self, rule: _Rule, depth: int) -> None:
        start, opening, first = self._at, self._peek(), len(rule.words)
        if name := self._take(_NAME):
            rule.words.append(name)
        elif opening not in '("[.':
            self._fail(f"{opening!r} was not expected")
        else:
            self._at += 1
            if opening == "(":
                rule.words.append("(")
                self._alternatives(rule, depth + 1)
                self._close(")", start, self._peek())
                rule.words.append(")")
            else:
                read = {'"': self._literal, "[": self._class}.get(opening)
                rule.words.append(read(start) if read else _ANY)
        self._repeat(rule, first)

    def _repeat(self, rule: _Rule, first: int) -> None:
        self._peek()
        if repeat := self._take(_REPEAT):
            self._repetitions += 1
            if self._repetitions > _MAX_REPETITIONS:
                self._fail(f"there are more than {_MAX_REPETITIONS} repetitions", repeat.start())
            low, high = int(repeat[1] or 0), int(repeat[2] or repeat[1] or 1)
            if not low <= high <= _MAX_COUNT:
                self._fail(f"counts must rise, up to {_MAX_COUNT}", repeat.start())
            if high == 0 and repeat[2] != "":
                rule.words[first:] = ['""']
            else:
                rule.words.append("".join(repeat[0].split()))

    def _literal(self, start: int) -> str:
        characters = []
        while self._next not in ("", '"'):
            characters.append(self._character())
        self._close('"', start, self._next)
        return json.dumps("".join(characters), ensure_ascii=False).replace("\x7f", "\\u007f")

    def _class(self, start: int) -> str:
        negation = "^" * (self._next == "^")
        self._at += len(negation)
        spans = []
        while self._next not in ("", "]"):
            low = high = self._character()
            if self._next == "-" and self._text[self._at + 1 : self._at + 2] not in ("", "]"):
                self._at += 1
                high = self._character()
            if high < low:
                self._fail(f"the range {low!r} to {high!r} runs backwards", start)
            spans.append(f"\\x{{{ord(low):x}}}-\\x{{{ord(high):x}}}")
        self._close("]", start, self._next)
        if not (spans or negation):
            self._fail("the class is empty", start)
        return f"/[{negation}{''.join(spans)}]/" if spans else _ANY

    def _character(self) -> str:
        match = self._take(_CHARACTER) or self._fail("this escape is not known")
        if (escape := match[1]) is None or len(escape) == 1:
            return match[0] if escape is None else _ESCAPES.get(escape, escape)
        code = int(escape[1:], 16)
        if code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
            self._fail("this escape is no character", match.start())
        return chr(code)

    @property
    def _next(self) -> str:
        return self._text[self._at : self._at + 1]

    def _peek(self) -> str:
        """The next character after space and comments."""
        self._take(_SPACE)
        return self._next

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._at):
            self._at = match.end()
        return match

    def _close(self, closing: str, start: int, found: str) -> None:
        if found != closing:
            self._fail(f"{self._text[start]} is never closed", start)
        self._at += 1

    def _fail(self, fault: str, at: int | None = None) -> NoReturn:
        before = self._text[: self._at if at is None else at]
        line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
        raise SettingsError(f"grammar, line {line}, column {column}: {fault}.")
