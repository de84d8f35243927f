"""Parses lists of phrases, for bans and profiles, in the formats that people share them in."""

import re
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from entropy_sampler.errors import SettingsError
from entropy_sampler.files.json_text import parse_json
from entropy_sampler.files.reading import without_fence

_KEYS_OF_LISTS = ("banned_strings", "banned_tokens", "global_banned_tokens")
_QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|\u201c[^\u201c\u201d]*+\u201d"""
_QUOTED_ITEMS = re.compile(
    rf"(?:\w++\s*+[=:]\s*+(?=\[))?[\[({{\s]*+"
    rf"(?:(?:{_QUOTED})(?:[\])}}\s]*+$|\s*+[\]),;:\t][\[\](){{}},;:\s\d.eE+-]*+))++(?:#.*)?"
)
_IN_QUOTES = re.compile(r'["\u201c](.*)["\u201d],?')
_OPENS_LIST = re.compile(r"(?:\w++\s*+[=:]\s*+)?[\[{]")
_LONE_BRACKET = re.compile(r"[\]}],?")
_HEADING = re.compile(r"(?:ban(?:ned)?[ _])?(?:word|phrase|string|term|text|n-?gram)s?", re.I)
_TOTAL = re.compile(r"(?:grand )?totals?:?", re.I)
_BULLET = re.compile(r"^(?:[-*+\u2022]|\d++[.):])\s++(?=.*\w)|^\d++(?:[.)]|\t)(?=[^\W\d])")
_NUMBER = r"-?\d[\d.eE+-]{0,30}"
_WEIGHT = re.compile(
    rf'(?<=[^\d\s])(?:(?: ?[,;\t] ?|: | {{2,8}})(?:{_NUMBER}|"{_NUMBER}")){{1,8}}[,;]*+$'
)
_TRAILING_SEPARATOR = re.compile(r"(?<=[^,;\s])[,;\uff0c\u3001]+$")
_SEPARATORS = {"\t": "a tab", ",": "a comma", ";": "a semicolon", "|": "a |"}
_TOKEN_IDS = re.compile(r"\[\s*+\d{1,10}(?:\s*+,\s*+\d{1,10})*+\s*+\]")
_LIKELY_MISTAKES = {
    "a regular expression": re.compile(r"\\[bsw]|\(\?[:i]|\.\*\??\s?\w|\w\|\w.{0,200}\)"),
    "a comment": re.compile(r"^(?:#|//) \w"),
    "a macro": re.compile(r"\{\{\w+\}\}"),
    "several phrases, which need a line each": re.compile(r"^(?:[^,;\t]++[,;\t]){2,}+[^,;\t]"),
    "two columns": re.compile(r"[^\d\s][,;\uff0c][^\W_]|\t"),
    "a broken piece of JSON": re.compile(r'^[\[{]++\s*+"|^"[^"]*+$(?<=,)'),
}


class PhraseList(NamedTuple):
    phrases: list[str]
    token_ids: list[int]


def parse_phrase_list(text: str, source: str) -> PhraseList:
    """Parses a JSON list, or one phrase per line. `[655, 12]` is token ids. Weights are ignored."""
    if text.count("```") == 2 and text.lstrip().startswith("```"):  # A lone ``` is a phrase.
        text = without_fence(text)
    try:
        is_json = text.lstrip().startswith(("[", "{")) and not _TOKEN_IDS.fullmatch(text.strip())
        value = parse_json(text) if is_json else None
    except ValueError:
        value = None
    if isinstance(value, dict) and value.keys() & _KEYS_OF_LISTS:
        lists = [value[key] for key in _KEYS_OF_LISTS if key in value]
    else:
        lists = [text if value is None else value]
    groups = (
        _parse_lines(each, source) if isinstance(each, str) else _phrases_from_json(each, source)
        for each in lists
    )
    return split_token_ids([entry for group in groups for entry in group if entry])


def split_token_ids(entries: Sequence[str]) -> PhraseList:
    """An entry such as `[655, 12]` is token ids, and any other is a phrase."""
    ids = " ".join(filter(_TOKEN_IDS.fullmatch, entries))
    phrases = [entry for entry in entries if not _TOKEN_IDS.fullmatch(entry)]
    return PhraseList(phrases, [int(digits) for digits in re.findall(r"\d+", ids)])


def phrase_warnings(phrases: Sequence[str], source: str) -> Iterator[str]:
    """Warnings about phrases that look like a formatting mistake."""
    for index, kind, pattern in ((0, "heading", _HEADING), (-1, "total", _TOTAL)):
        if len(phrases) > 1 and pattern.fullmatch(phrases[index]):
            yield (
                f"warning: in {source}, {phrases[index]!r} is read as a phrase. "
                f"If it is a {kind}, delete it."
            )
    for kind, pattern in _LIKELY_MISTAKES.items():
        if found := next(filter(pattern.search, phrases), None):
            yield (
                f"warning: in {source}, {found[:60]!r} looks like {kind}. "
                "It matches only that very text."
            )


def _phrases_from_json(value: Any, source: str) -> list[str]:
    if isinstance(value, dict):
        value = [list(pair) for pair in value.items()]
    phrases = []
    for number, item in enumerate(value if isinstance(value, list) else [value], 1):
        match item:
            case str(phrase) | [str(phrase)] | [str(phrase), int() | float()]:
                phrases.append(phrase)
            case _:
                raise SettingsError(
                    f"{source} is JSON, but item {number}, {reprlib.repr(item)}, is not a phrase. "
                    'Give a list such as ["one phrase", "another"], or one phrase per line.'
                )
    return phrases


def _parse_lines(text: str, source: str) -> list[str]:
    lines = [line for each in text.split("\n") if (line := each.strip())]
    code = [line for line in lines if not line.startswith(("//", "#"))]
    if len(code) > 2 and _OPENS_LIST.fullmatch(code[0]) and code[-1] in ("]", "}"):
        lines = code[1:-1]
        if any(map(_LONE_BRACKET.fullmatch, lines)):  # Its brackets and weights would be phrases.
            _check_json(text, source)
    if _most_have(_BULLET, lines):
        lines = [_BULLET.sub("", line) for line in lines]
    if _most_have(_WEIGHT, lines):  # In such a table, a lone comma is an empty row.
        lines = [_WEIGHT.sub("", line) for line in lines if line.strip(",;")]
    if len(lines) > 1 and all(line.startswith(f"{n} ") for n, line in enumerate(lines, 1)):
        lines = [line.partition(" ")[2].strip() for line in lines]
    if _most_have(_TRAILING_SEPARATOR, lines):
        lines = [_TRAILING_SEPARATOR.sub("", line) for line in lines]
    _check_one_column(lines, source)
    return [phrase for line in lines for phrase in _parse_line(line)]


def _most_have(pattern: re.Pattern[str], lines: list[str]) -> bool:
    return 2 * sum(1 for line in lines if pattern.search(line)) >= len(lines)


def _check_json(text: str, source: str) -> None:
    try:
        parse_json(text)
    except ValueError as error:
        raise SettingsError(f"{source} is not valid JSON: {error}.") from None


def _check_one_column(lines: list[str], source: str) -> None:
    bare = [
        line for line in lines if _parse_line(line) == [line] and not _TOKEN_IDS.fullmatch(line)
    ]
    for separator, name in _SEPARATORS.items():
        found = [line for line in bare if separator in line]
        if len(found) > 1 and len(found) >= len(lines) - 1 and 2 * len(found) > len(lines):
            raise SettingsError(
                f"{source} seems to have two columns, since its lines hold {name}, as "
                f"{found[0][:60]!r} does. Keep one column, or put each phrase in quotes."
            )


def _parse_line(line: str) -> list[str]:
    if _QUOTED_ITEMS.fullmatch(line):
        items = re.findall(f"({_QUOTED})|({_TOKEN_IDS.pattern})|#.*", line)
        return [ids or _unescaped(quoted[1:-1]) for quoted, ids in items]
    # SillyTavern escapes nothing, so a quoted phrase may contain quotes.
    quoted = _IN_QUOTES.fullmatch(line)
    return [quoted[1] if quoted else line]


def _unescaped(text: str) -> str:
    try:
        return str(parse_json('"' + text.replace("\\'", "'") + '"'))
    except ValueError:
        return text
