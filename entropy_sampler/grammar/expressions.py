"""The syntax tree of a GBNF grammar. Nodes compare by identity."""

from dataclasses import dataclass
from typing import NamedTuple

LAST_CHARACTER = 0x10FFFF
Spans = tuple[tuple[int, int], ...]
"""Inclusive ranges of code points or token ids."""


@dataclass(eq=False)
class Text:
    text: str


@dataclass(eq=False)
class Characters:
    spans: Spans
    is_negated: bool = False


@dataclass(eq=False)
class Tokens:
    spans: Spans
    is_negated: bool = False


@dataclass(eq=False)
class RuleRef:
    name: str


@dataclass(eq=False)
class Concat:
    parts: list["Node"]


@dataclass(eq=False)
class Choice:
    parts: list["Node"]


@dataclass(eq=False)
class Repeat:
    part: "Node"
    low: int
    high: int | None


Node = Text | Characters | Tokens | RuleRef | Concat | Choice | Repeat


class Grammar(NamedTuple):
    rules: dict[str, Node]
    regular: set[Node]
    """The nodes with no recursion or token reference below them: regular expressions."""
    token_references: list[Tokens]
