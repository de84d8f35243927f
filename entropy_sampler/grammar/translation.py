"""Translates GBNF to llguidance's Lark, accepting the same language as llama.cpp does."""

from collections import defaultdict
from itertools import count, pairwise

from entropy_sampler.grammar.expressions import (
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
from entropy_sampler.grammar.lark import literal
from entropy_sampler.grammar.lexemes import choose_lexemes
from entropy_sampler.grammar.token_classes import TokenClasses

_MAX_FLATTENED = 2000


def to_lark(grammar: Grammar, classes: TokenClasses) -> str:
    return _Writer(grammar, classes).lark()


class _Writer:
    """In Lark, a name in capitals is a lexeme or a part of one."""

    def __init__(self, grammar: Grammar, classes: TokenClasses) -> None:
        self._rules, self._regular, self._classes = grammar.rules, grammar.regular, classes
        self._lexemes = choose_lexemes(grammar)
        self._names: dict[tuple[Node, bool], str] = {}
        self._unwritten: list[tuple[Node, bool]] = []
        self._places = count()
        self._flattened = 0

    def lark(self) -> str:
        lines = [f"start: {self._symbol(self._rules['root'], in_lexeme=False)}"]
        while self._unwritten:
            node, in_lexeme = key = self._unwritten.pop()
            if not in_lexeme and (node in self._regular or _is_loop(node)):
                lines += self._flat_rules(node, self._names[key])
            else:
                lines.append(f"{self._names[key]}: {self._definition(*key)}")
        lines += (f"kind{token}: <[{token}]>" for token in self._classes.virtual_tokens)
        return "\n".join(lines)

    def _symbol(self, node: Node, in_lexeme: bool) -> str:
        in_lexeme = in_lexeme or node in self._lexemes
        if isinstance(node, Characters) or (isinstance(node, Text) and in_lexeme):
            return self._definition(node, in_lexeme)
        key = self._rules[node.name] if isinstance(node, RuleRef) else node, in_lexeme
        if key[0] in self._lexemes:
            key = key[0], True
        if key not in self._names:
            self._names[key] = f"{'R' if key[1] else 'r'}{len(self._names)}"
            self._unwritten.append(key)
        return self._names[key]

    def _flat_rules(self, top: Node, name: str) -> list[str]:
        """Left-linear rules, each matching the text from the start of `top` to one point in it.

        The parser then need not track where each part began, which for `([a-z]+ " "?)+` would be at
        every letter so far.
        """
        productions: defaultdict[str, list[str]] = defaultdict(list)
        waiting = [(top, '""', name)]
        while waiting:
            node, before, after = waiting.pop()
            self._flattened += 1
            can_inline = node not in self._lexemes and self._flattened < _MAX_FLATTENED
            match node:
                case RuleRef(rule) if can_inline and node in self._regular:
                    waiting.append((self._rules[rule], before, after))
                case Concat(parts) if can_inline:
                    places = pairwise([before, *(self._place() for _ in parts[1:]), after])
                    waiting += [(part, *ends) for part, ends in zip(parts, places, strict=True)]
                case Choice(parts) if can_inline:
                    waiting += [(part, before, after) for part in parts]
                case Repeat(part, 0, 1) if can_inline:
                    productions[after].append(before)
                    waiting.append((part, before, after))
                case Repeat(part, low) if can_inline and _is_loop(node):
                    start, end = self._place(), self._place()
                    productions[start] += [before, end]
                    productions[after].append(end if low else start)
                    waiting.append((part, start, end))
                case _ if node is top:
                    productions[after].append(self._definition(node, in_lexeme=False))
                case _:
                    productions[after].append(f"{before} {self._symbol(node, in_lexeme=False)}")
        return [f"{place}: {' | '.join(options)}" for place, options in productions.items()]

    def _place(self) -> str:
        return f"place{next(self._places)}"

    def _definition(self, node: Node, in_lexeme: bool) -> str:
        match node:
            case Text(text):
                return " ".join(map(literal, [text] if in_lexeme or not text else text))
            case Characters(()):
                return "/(?s:.)/"
            case Characters(spans, is_negated):
                ranges = "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in spans)
                return f"/[{'^' if is_negated else ''}{ranges}]/"
            case Tokens():
                return " | ".join(f"kind{token}" for token in self._classes.virtual_tokens_of(node))
            case RuleRef():
                return self._symbol(node, in_lexeme)
            case Concat(parts):
                return " ".join(self._symbol(part, in_lexeme) for part in parts)
            case Choice(parts):
                return " | ".join(self._symbol(part, in_lexeme) for part in parts)
            case Repeat(part, low, high):
                return f"{self._symbol(part, in_lexeme)}{{{low},{'' if high is None else high}}}"


def _is_loop(node: Node) -> bool:
    return isinstance(node, Repeat) and node.low <= 1 and node.high is None
