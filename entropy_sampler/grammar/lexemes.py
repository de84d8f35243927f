"""Chooses the parts of a grammar that llguidance may match as lexemes.

Lexemes are far faster than parser rules, but the lexer is greedy: it never ends a lexeme that can
continue. So if a byte could both continue a lexeme and start the next, that lexeme is split into
its parts, down to single characters if necessary.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import count, pairwise
from typing import NamedTuple

from entropy_sampler.grammar.expressions import (
    LAST_CHARACTER,
    Characters,
    Choice,
    Concat,
    Grammar,
    Node,
    Repeat,
    RuleRef,
    Text,
    Tokens,
)

_MAX_STEPS = 600_000
_TOKEN_MARK = 1 << 0xFF  # llguidance marks a token with this byte, which UTF-8 never uses.


class _OverBudgetError(Exception):
    pass


class _Budget:
    def __init__(self) -> None:
        self._left = _MAX_STEPS

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise _OverBudgetError


def choose_lexemes(grammar: Grammar) -> set[Node]:
    """The nodes that can be lexemes without changing the language."""
    lexemes, budget = set(grammar.regular), _Budget()
    if grammar.rules["root"] in lexemes:
        return lexemes
    try:
        while greedy := _Automaton(grammar, lexemes, budget).greedy_lexemes():
            lexemes -= greedy
    except _OverBudgetError:
        return set()
    return lexemes


class _Edge(NamedTuple):
    first_bytes: int
    """A bit for each byte with which the character may start."""
    target: int
    lexeme: Node


class _Automaton:
    """An NFA that over-approximates the grammar: it ignores repeat counts and the call stack."""

    def __init__(self, grammar: Grammar, lexemes: set[Node], budget: _Budget) -> None:
        self._rules, self._lexemes, self._budget = grammar.rules, lexemes, budget
        self._states = count(2)
        self._edges: defaultdict[int, list[_Edge]] = defaultdict(list)
        self._epsilons: defaultdict[int, list[int]] = defaultdict(list)
        self._lexeme_ends: set[int] = set()
        self._called = {"root": (0, 1)}
        self._unbuilt: list[tuple[Node, int, int, Node | None]] = [
            (grammar.rules["root"], 0, 1, None)
        ]
        while self._unbuilt:
            self._build(*self._unbuilt.pop())
        self._lexeme_ends.add(0)

    def greedy_lexemes(self) -> set[Node]:
        """The lexemes that, after some input, could swallow the start of another."""
        greedy: set[Node] = set()
        waiting = [frozenset([0])]
        seen = set(waiting)
        while waiting:
            inside = self._closure(waiting.pop(), self._lexeme_ends)
            ended = inside & self._lexeme_ends
            beyond = self._closure(ended, set())
            continuing, starting = self._edges_at(inside - ended), self._edges_at(beyond)
            starts = 0
            for edge in starting:
                starts |= edge.first_bytes
            greedy.update(edge.lexeme for edge in continuing if edge.first_bytes & starts)
            for targets in self._next_states(continuing + starting):
                if targets not in seen:
                    seen.add(targets)
                    waiting.append(targets)
        return greedy

    def _build(self, node: Node, start: int, end: int, lexeme: Node | None) -> None:
        self._budget.spend(3)
        if lexeme is None and node in self._lexemes:
            lexeme, after, end = node, end, next(self._states)
            self._lexeme_ends.add(end)
            self._epsilons[end].append(after)
        match node:
            case Text(""):
                self._epsilons[start].append(end)
            case Text(text):
                self._budget.spend(len(text))
                for char, (at, to) in zip(text, self._chain(start, end, len(text)), strict=True):
                    self._add_edge(1 << _first_byte(ord(char)), at, to, lexeme, node)
            case Characters():
                self._budget.spend(len(node.spans))
                self._add_edge(_first_bytes(node), start, end, lexeme, node)
            case Tokens():
                self._add_edge(_TOKEN_MARK, start, end, None, node)
            case RuleRef(name) if lexeme:
                self._unbuilt.append((self._rules[name], start, end, lexeme))
            case RuleRef(name):
                if name not in self._called:
                    self._called[name] = next(self._states), next(self._states)
                    self._unbuilt.append((self._rules[name], *self._called[name], None))
                self._epsilons[start].append(self._called[name][0])
                self._epsilons[self._called[name][1]].append(end)
            case Concat(parts):
                for part, (at, to) in zip(parts, self._chain(start, end, len(parts)), strict=True):
                    self._unbuilt.append((part, at, to, lexeme))
            case Choice(parts):
                self._unbuilt += [(part, start, end, lexeme) for part in parts]
            case Repeat(part, low, high):
                at, to = next(self._states), next(self._states)
                self._epsilons[start] += [at] if low else [at, end]
                self._epsilons[to] += [end] if high == 1 else [at, end]
                self._unbuilt.append((part, at, to, lexeme))

    def _chain(self, start: int, end: int, length: int) -> Iterable[tuple[int, int]]:
        return pairwise([start, *(next(self._states) for _ in range(length - 1)), end])

    def _add_edge(self, bits: int, start: int, end: int, lexeme: Node | None, node: Node) -> None:
        if lexeme is None:  # Then the character is a lexeme by itself.
            after, end = end, next(self._states)
            self._lexeme_ends.add(end)
            self._epsilons[end].append(after)
        self._edges[start].append(_Edge(bits, end, lexeme or node))

    def _closure(self, states: Iterable[int], stops: set[int]) -> set[int]:
        """The epsilon closure of `states`, not expanding past `stops`."""
        reached = set(states)
        waiting = list(reached)
        while waiting:
            if (state := waiting.pop()) not in stops:
                self._budget.spend(1 + len(self._epsilons[state]))
                waiting += (new := set(self._epsilons[state]) - reached)
                reached |= new
        return reached

    def _edges_at(self, states: set[int]) -> list[_Edge]:
        return [edge for state in states for edge in self._edges[state]]

    def _next_states(self, edges: list[_Edge]) -> Iterable[frozenset[int]]:
        targets: defaultdict[int, set[int]] = defaultdict(set)
        for edge in edges:
            targets[edge.first_bytes].add(edge.target)
        classes = [-1]  # Classes of bytes that no edge tells apart.
        for bits in targets:
            classes = [part for each in classes for part in (each & bits, each & ~bits) if part]
        self._budget.spend(len(edges) + len(classes) * len(targets) // 4)
        for each in classes:
            states = frozenset[int]().union(*(to for bits, to in targets.items() if bits & each))
            self._budget.spend(len(states))
            yield states


def _first_byte(code: int) -> int:
    return chr(code).encode(errors="surrogatepass")[0]


def _first_bytes(characters: Characters) -> int:
    bits = 0
    for low, high in characters.spans:
        bits |= (2 << _first_byte(high)) - (1 << _first_byte(low))
    if characters.is_negated:  # Other characters share the first byte of one that is not ASCII.
        return ((2 << _first_byte(LAST_CHARACTER)) - 1) & ~(bits % (1 << 0x80))
    return bits
