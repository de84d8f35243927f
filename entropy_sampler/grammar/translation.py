"""Writes a GBNF grammar in llguidance's Lark, with the language that llama.cpp gives it."""

import json
from collections import defaultdict
from itertools import count, pairwise

from entropy_sampler.grammar.expressions import (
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
from entropy_sampler.grammar.lexemes import choose_lexemes
from entropy_sampler.grammar.token_kinds import TokenKinds

_MAX_FLATTENED = 2000


def to_lark(grammar: Grammar, kinds: TokenKinds) -> str:
    return _Writer(grammar, kinds).lark()


class _Writer:
    """In Lark, a name in capitals is a lexeme or a part of one."""

    def __init__(self, grammar: Grammar, kinds: TokenKinds) -> None:
        self._rules, self._regular, self._kinds = grammar.rules, grammar.regular, kinds
        self._whole = choose_lexemes(grammar)
        self._names: dict[tuple[Node, bool], str] = {}
        self._unwritten: list[tuple[Node, bool]] = []
        self._places = count()
        self._flattened = 0

    def lark(self) -> str:
        lines = [f"start: {self._word(self._rules['root'], in_lexeme=False)}"]
        while self._unwritten:
            node, in_lexeme = key = self._unwritten.pop()
            if not in_lexeme and (node in self._regular or _is_loop(node)):
                lines += self._flat_rules(node, self._names[key])
            else:
                lines.append(f"{self._names[key]}: {self._definition(*key)}")
        lines += (f"kind{token}: <[{token}]>" for token in self._kinds.stand_ins)
        return "\n".join(lines)

    def _word(self, node: Node, in_lexeme: bool) -> str:
        in_lexeme = in_lexeme or node in self._whole
        if isinstance(node, Characters) or (isinstance(node, Text) and in_lexeme):
            return self._definition(node, in_lexeme)
        key = self._rules[node.name] if isinstance(node, Use) else node, in_lexeme
        if key[0] in self._whole:
            key = key[0], True
        if key not in self._names:
            self._names[key] = f"{'R' if key[1] else 'r'}{len(self._names)}"
            self._unwritten.append(key)
        return self._names[key]

    def _flat_rules(self, whole: Node, name: str) -> list[str]:
        """Rules that each stand for all the text from the start of `whole` up to a place in it.

        The parser then need not remember where each part began. For `([a-z]+ " "?)+`, that would
        be at every letter so far.
        """
        ways: defaultdict[str, list[str]] = defaultdict(list)
        waiting = [(whole, '""', name)]
        while waiting:
            node, before, after = waiting.pop()
            self._flattened += 1
            is_open = node not in self._whole and self._flattened < _MAX_FLATTENED
            match node:
                case Use(rule) if is_open and node in self._regular:
                    waiting.append((self._rules[rule], before, after))
                case Series(parts) if is_open:
                    places = pairwise([before, *(self._place() for _ in parts[1:]), after])
                    waiting += [(part, *ends) for part, ends in zip(parts, places, strict=True)]
                case Choice(parts) if is_open:
                    waiting += [(part, before, after) for part in parts]
                case Repeat(part, 0, 1) if is_open:
                    ways[after].append(before)
                    waiting.append((part, before, after))
                case Repeat(part, low) if is_open and _is_loop(node):
                    start, end = self._place(), self._place()
                    ways[start] += [before, end]
                    ways[after].append(end if low else start)
                    waiting.append((part, start, end))
                case _ if node is whole:
                    ways[after].append(self._definition(node, in_lexeme=False))
                case _:
                    ways[after].append(f"{before} {self._word(node, in_lexeme=False)}")
        return [f"{place}: {' | '.join(options)}" for place, options in ways.items()]

    def _place(self) -> str:
        return f"place{next(self._places)}"

    def _definition(self, node: Node, in_lexeme: bool) -> str:
        match node:
            case Text(text):
                return " ".join(map(_quoted, [text] if in_lexeme or not text else text))
            case Characters(()):
                return "/(?s:.)/"
            case Characters(spans, is_negated):
                ranges = "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in spans)
                return f"/[{'^' * is_negated}{ranges}]/"
            case Tokens():
                return " | ".join(f"kind{token}" for token in self._kinds.stand_ins_of(node))
            case Use():
                return self._word(node, in_lexeme)
            case Series(parts):
                return " ".join(self._word(part, in_lexeme) for part in parts)
            case Choice(parts):
                return " | ".join(self._word(part, in_lexeme) for part in parts)
            case Repeat(part, low, high):
                return f"{self._word(part, in_lexeme)}{{{low},{'' if high is None else high}}}"


def _is_loop(node: Node) -> bool:
    return isinstance(node, Repeat) and node.low <= 1 and node.high is None


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
