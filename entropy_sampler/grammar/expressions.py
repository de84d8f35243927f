"""A GBNF grammar as a tree. Nodes compare by identity, so each stands for one place in it."""

from dataclasses import dataclass
from typing import NamedTuple

LAST_CHARACTER = 0x10FFFF
Spans = tuple[tuple[int, int], ...]
"""Ranges of code points or token ids, each with both of its ends."""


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
class Use:
    name: str


@dataclass(eq=False)
class Series:
    parts: list["Node"]


@dataclass(eq=False)
class Choice:
    parts: list["Node"]


@dataclass(eq=False)
class Repeat:
    part: "Node"
    low: int
    high: int | None


Node = Text | Characters | Tokens | Use | Series | Choice | Repeat


class Grammar(NamedTuple):
    rules: dict[str, Node]
    regular: set[Node]
    """The nodes that reach neither recursion nor a token, and so are regular expressions."""
    token_references: list[Tokens]
