"""Chooses the parts of a grammar that llguidance may match as lexemes.

A lexeme is far faster to follow than rules are. But the lexer is greedy: it never ends one while
any can go on. So wherever a byte could both go on with a lexeme and start the next, we break that
lexeme into its parts, down to single characters if need be.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import count, pairwise
from typing import NamedTuple

from entropy_sampler.grammar.expressions import (
    LAST_CHARACTER,
    Characters,
    Choice,
    Grammar,
    Node,
    Repeat,
    Series,
    Text,
    Tokens,
    Use,
)

_MAX_STEPS = 600_000
_TOKEN_MARK = 1 << 0xFF  # llguidance spells a token with this byte, which no text has.


class _TooLongError(Exception):
    pass


class _Budget:
    def __init__(self) -> None:
        self._left = _MAX_STEPS

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise _TooLongError


def choose_lexemes(grammar: Grammar) -> set[Node]:
    """The nodes that can be matched whole without a change to the language."""
    whole, budget = set(grammar.regular), _Budget()
    if grammar.rules["root"] in whole:
        return whole
    try:
        while greedy := _Automaton(grammar, whole, budget).greedy_lexemes():
            whole -= greedy
    except _TooLongError:
        return set()
    return whole


class _Read(NamedTuple):
    first_bytes: int
    """A bit for each byte with which the character may start."""
    target: int
    lexeme: Node


class _Automaton:
    """Reads all that the grammar does, and more: it forgets counts and who called a rule."""

    def __init__(self, grammar: Grammar, whole: set[Node], budget: _Budget) -> None:
        self._rules, self._whole, self._budget = grammar.rules, whole, budget
        self._states = count(2)
        self._reads: defaultdict[int, list[_Read]] = defaultdict(list)
        self._skips: defaultdict[int, list[int]] = defaultdict(list)
        self._lexeme_ends: set[int] = set()
        self._called = {"root": (0, 1)}
        self._unbuilt: list[tuple[Node, int, int, Node | None]] = [
            (grammar.rules["root"], 0, 1, None)
        ]
        while self._unbuilt:
            self._build(*self._unbuilt.pop())
        self._lexeme_ends.add(0)

    def greedy_lexemes(self) -> set[Node]:
        """Those that, after some text, can swallow the start of another."""
        greedy: set[Node] = set()
        waiting = [frozenset([0])]
        seen = set(waiting)
        while waiting:
            inside = self._reach(waiting.pop(), self._lexeme_ends)
            ended = inside & self._lexeme_ends
            beyond = self._reach(ended, set())
            going_on, starting = self._reads_at(inside - ended), self._reads_at(beyond)
            starts = 0
            for read in starting:
                starts |= read.first_bytes
            greedy.update(read.lexeme for read in going_on if read.first_bytes & starts)
            for targets in self._next_states(going_on + starting):
                if targets not in seen:
                    seen.add(targets)
                    waiting.append(targets)
        return greedy

    def _build(self, node: Node, start: int, end: int, lexeme: Node | None) -> None:
        self._budget.spend(3)
        if lexeme is None and node in self._whole:
            lexeme, after, end = node, end, next(self._states)
            self._lexeme_ends.add(end)
            self._skips[end].append(after)
        match node:
            case Text(""):
                self._skips[start].append(end)
            case Text(text):
                self._budget.spend(len(text))
                for character, (at, to) in zip(text, self._row(start, end, len(text)), strict=True):
                    self._add_read(1 << _first_byte(ord(character)), at, to, lexeme, node)
            case Characters():
                self._budget.spend(len(node.spans))
                self._add_read(_first_bytes(node), start, end, lexeme, node)
            case Tokens():
                self._add_read(_TOKEN_MARK, start, end, None, node)
            case Use(name) if lexeme:
                self._unbuilt.append((self._rules[name], start, end, lexeme))
            case Use(name):
                if name not in self._called:
                    self._called[name] = next(self._states), next(self._states)
                    self._unbuilt.append((self._rules[name], *self._called[name], None))
                self._skips[start].append(self._called[name][0])
                self._skips[self._called[name][1]].append(end)
            case Series(parts):
                for part, (at, to) in zip(parts, self._row(start, end, len(parts)), strict=True):
                    self._unbuilt.append((part, at, to, lexeme))
            case Choice(parts):
                self._unbuilt += [(part, start, end, lexeme) for part in parts]
            case Repeat(part, low, high):
                at, to = next(self._states), next(self._states)
                self._skips[start] += [at] if low else [at, end]
                self._skips[to] += [end] if high == 1 else [at, end]
                self._unbuilt.append((part, at, to, lexeme))

    def _row(self, start: int, end: int, length: int) -> Iterable[tuple[int, int]]:
        return pairwise([start, *(next(self._states) for _ in range(length - 1)), end])

    def _add_read(self, firsts: int, start: int, end: int, lexeme: Node | None, node: Node) -> None:
        if lexeme is None:  # Then the character is a lexeme by itself.
            after, end = end, next(self._states)
            self._lexeme_ends.add(end)
            self._skips[end].append(after)
        self._reads[start].append(_Read(firsts, end, lexeme or node))

    def _reach(self, states: Iterable[int], stops: set[int]) -> set[int]:
        """The states that follow with nothing read, going no further than `stops`."""
        reached = set(states)
        waiting = list(reached)
        while waiting:
            if (state := waiting.pop()) not in stops:
                self._budget.spend(1 + len(self._skips[state]))
                waiting += (new := set(self._skips[state]) - reached)
                reached |= new
        return reached

    def _reads_at(self, states: set[int]) -> list[_Read]:
        return [read for state in states for read in self._reads[state]]

    def _next_states(self, reads: list[_Read]) -> Iterable[frozenset[int]]:
        targets: defaultdict[int, set[int]] = defaultdict(set)
        for read in reads:
            targets[read.first_bytes].add(read.target)
        alike = [-1]  # Sets of bytes that no read tells apart.
        for firsts in targets:
            alike = [part for each in alike for part in (each & firsts, each & ~firsts) if part]
        self._budget.spend(len(reads) + len(alike) * len(targets) // 4)
        for each in alike:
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
