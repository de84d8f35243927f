"""Parses llama.cpp's GBNF.

llguidance's own parser misreads Unicode escapes and `.`, and its error positions refer to the
translated grammar.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import NoReturn

from entropy_sampler.errors import SettingsError
from entropy_sampler.files.reading import without_fence
from entropy_sampler.grammar.expressions import (
    LAST_CHARACTER,
    Characters,
    Choice,
    Concat,
    Grammar,
    Node,
    Repeat,
    RuleRef,
    Spans,
    Text,
    Tokens,
)
from llama_capi import Vocab

_MAX_NESTING = 24
_MAX_DEPTH = 200  # llguidance's time grows much faster than the depth of an expression.
_MAX_COUNT = 10_000
_MAX_REPETITIONS = 2000
_SPACE = re.compile(r"(?:\s|#[^\n]*)*+")
_NAME = re.compile(r"[A-Za-z0-9_-]++")
_HEAD = re.compile(rf"({_NAME.pattern})\s*+::=")
_REPEAT = re.compile(r"[*+?]|\{\s*+(\d{1,9})\s*+(?:,\s*+(\d{0,9})\s*+)?\}", re.ASCII)
_CHARACTER = re.compile(
    r'\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[nrt\\"\[\]^/-])|[^\\]'
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_TOKEN = re.compile(r"(!?)(<[^>]*+>)")
_TOKEN_IDS = re.compile(r"(\d{1,10})(?:-(\d{1,10}))?", re.ASCII)


@dataclass
class _Rule:
    nodes: list[Node] = field(default_factory=list)
    """In post-order, so the last node is the rule's body."""
    uses: list[re.Match[str]] = field(default_factory=list)
    nesting: int = 0


def parse_gbnf(text: str, vocab: Vocab) -> Grammar:
    rules = _Parser(without_fence(text), vocab).rules()
    bodies = {name: rule.nodes[-1] for name, rule in rules.items()}
    regular: set[Node] = set()
    acyclic = _acyclic_depths(rules)
    for name in dict.fromkeys([*acyclic, *rules]):
        for node in rules[name].nodes:
            match node:
                case RuleRef():
                    is_regular = node.name in acyclic and bodies[node.name] in regular
                case Concat(parts) | Choice(parts):
                    is_regular = regular.issuperset(parts)
                case Repeat(part):
                    is_regular = part in regular
                case _:
                    is_regular = not isinstance(node, Tokens)
            if is_regular:
                regular.add(node)
    tokens = [node for rule in rules.values() for node in rule.nodes if isinstance(node, Tokens)]
    return Grammar(bodies, regular, tokens)


def _acyclic_depths(rules: dict[str, _Rule]) -> dict[str, int]:
    """The depth of each rule that reaches no cycle, in dependency order."""
    order = TopologicalSorter({name: [use[0] for use in r.uses] for name, r in rules.items()})
    depths: dict[str, int] = {}
    with suppress(CycleError):
        order.prepare()
    while ready := order.get_ready():
        for name in ready:
            below = max((depths[use[0]] for use in rules[name].uses), default=0)
            depths[name] = 1 + rules[name].nesting + below
            if depths[name] > _MAX_DEPTH:
                raise SettingsError(
                    f"grammar: below {name!r}, rules and groups go deeper than {_MAX_DEPTH}."
                )
        order.done(*ready)
    return depths


class _Parser:
    def __init__(self, text: str, vocab: Vocab) -> None:
        self._text = text
        self._vocab = vocab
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

    def _alternatives(self, rule: _Rule, depth: int) -> Node:
        self._nest(rule, depth)
        options = [self._concatenation(rule, depth)]
        while self._peek() == "|":
            self._at += 1
            options.append(self._concatenation(rule, depth))
        if len(options) > 1:
            rule.nodes.append(Choice(options))
        return rule.nodes[-1]

    def _concatenation(self, rule: _Rule, depth: int) -> Node:
        parts = []
        while self._peek() not in ("", "|", ")") and not _HEAD.match(self._text, self._at):
            self._item(rule, depth)
            parts.append(self._repeats(rule, depth))
        if len(parts) != 1:
            rule.nodes.append(Concat(parts) if parts else Text(""))
        return rule.nodes[-1]

    def _item(self, rule: _Rule, depth: int) -> None:
        start, opening = self._at, self._next
        if name := self._take(_NAME):
            rule.uses.append(name)
            rule.nodes.append(RuleRef(name[0]))
        elif token := self._take(_TOKEN):
            rule.nodes.append(Tokens(self._token_ids(token[2], start), bool(token[1])))
        elif opening not in '("[.':
            self._fail(f"{opening!r} was not expected")
        else:
            self._at += 1
            if opening == "(":
                self._alternatives(rule, depth + 1)
                self._close(")", start, self._peek())
            else:
                read = {'"': self._literal, "[": self._class}.get(opening)
                rule.nodes.append(read(start) if read else Characters((), is_negated=True))

    def _repeats(self, rule: _Rule, depth: int) -> Node:
        while self._peek() and (repeat := self._take(_REPEAT)):
            self._nest(rule, depth)
            depth, self._repetitions = depth + 1, self._repetitions + 1
            if self._repetitions > _MAX_REPETITIONS:
                self._fail(f"there are more than {_MAX_REPETITIONS} repetitions", repeat.start())
            low, high = _SIGNS.get(repeat[0]) or (int(repeat[1]), int(repeat[2] or repeat[1]))
            if low > min(_MAX_COUNT, low if high is None else high):
                self._fail(f"counts must rise, from at most {_MAX_COUNT}", repeat.start())
            if repeat[2] == "" or (high or 0) > _MAX_COUNT:  # llama.cpp drops a large bound too.
                high = None
            rule.nodes.append(Text("") if high == 0 else Repeat(rule.nodes[-1], low, high))
        return rule.nodes[-1]

    def _nest(self, rule: _Rule, depth: int) -> None:
        if depth > _MAX_NESTING:
            self._fail(f"groups are nested deeper than {_MAX_NESTING}")
        rule.nesting = max(rule.nesting, depth)

    def _token_ids(self, reference: str, start: int) -> Spans:
        if not (reference.startswith("<[") and reference.endswith("]>")):
            tokens = self._vocab.tokenize(reference, parse_special=True)
            if len(tokens) != 1:
                self._fail(f"{reference[:40]!r} is not one token of this model", start)
            return ((tokens[0], tokens[0]),)
        spans = []
        for each in reference[2:-2].split(","):
            ids = _TOKEN_IDS.fullmatch(each) or self._fail("expected ids, as in <[1,5-9]>", start)
            low, high = int(ids[1]), int(ids[2] or ids[1])
            if low > min(high, len(self._vocab) - 1):
                self._fail(f"this model has no token in {each}", start)
            spans.append((low, high))
        return tuple(spans)

    def _literal(self, start: int) -> Node:
        characters = []
        while self._next not in ("", '"'):
            characters.append(self._character())
        self._close('"', start, self._next)
        return Text("".join(characters))

    def _class(self, start: int) -> Node:
        is_negated = self._next == "^"
        self._at += 1 if is_negated else 0
        spans = []
        while self._next not in ("", "]"):
            low = high = self._character()
            if self._next == "-" and self._text[self._at + 1 : self._at + 2] not in ("", "]"):
                self._at += 1
                high = self._character()
            if high < low:
                self._fail(f"the range {low!r} to {high!r} runs backwards", start)
            spans.append((ord(low), ord(high)))
        self._close("]", start, self._next)
        if not (spans or is_negated):
            self._fail("the class is empty", start)
        return Characters(tuple(spans), is_negated)

    def _character(self) -> str:
        match = self._take(_CHARACTER) or self._fail("this escape is not known")
        if (escape := match[1]) is None or len(escape) == 1:
            return match[0] if escape is None else _ESCAPES.get(escape, escape)
        code = int(escape[1:], 16)
        if code > LAST_CHARACTER or 0xD800 <= code <= 0xDFFF:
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

    def _fail(self, problem: str, at: int | None = None) -> NoReturn:
        before = self._text[: self._at if at is None else at]
        line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
        raise SettingsError(f"grammar, line {line}, column {column}: {problem}.")
