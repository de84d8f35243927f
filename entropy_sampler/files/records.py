"""Reads rows with named columns from CSV, JSON, JSON Lines, or plain text with one per line."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from entropy_sampler.errors import PromptError
from entropy_sampler.files.json_text import parse_json
from entropy_sampler.files.reading import MAX_TEXT_BYTES, read_text_file, without_fence

_HEADER_SEARCH_ROWS = 20
_JSON_START = re.compile(r'\s*(\{"|\[\s*\{\s*")')
_JSON_LIST = re.compile(
    r"""\s*+[\[{][\s\[{]*+(?:"(?:[^"\\]|\\.)*+"|'[^']*+')\s*+[,:\]](?:.*[\]}])?\s*+""", re.DOTALL
)
_TABLE_START = re.compile(r"[a-zA-Z_]++([,;\t|])[a-zA-Z_]++(?:\1[a-zA-Z_]++)*+\n[^\n]*\1")
_HEADING = re.compile(r' *"?[\w -]{0,30}"? *')


class Place(int):
    """The number of the line that a row starts on."""

    @property
    def name(self) -> str:
        return f"line {self}"


class _Item(Place):
    """A row's number in a JSON list, which may all be on one line."""

    @property
    def name(self) -> str:
        return f"item {self}"


_Records = Iterator[tuple[Place, Mapping[str, Any]]]


@dataclass(frozen=True, slots=True)
class Columns:
    key: str
    """The required column. In plain text, each line is a value of it."""
    names: Mapping[str, str]
    """The column name for each accepted heading, in lower case."""

    def to_row(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """A row keyed by column name. An exact heading wins over an alias."""
        named = [(name.strip().lower(), value) for name, value in pairs]
        named.sort(key=lambda pair: self.names.get(pair[0]) == pair[0])
        return {self.names[name]: value for name, value in named if name in self.names}

    def named_in(self, cells: Sequence[str]) -> set[str]:
        """The columns that these header cells name."""
        return set(self.to_row([(cell, None) for cell in cells]))

    def repeated_in(self, cells: Sequence[str]) -> str | None:
        """A column that two header cells name, where neither wins."""
        numbered = [(cell, number) for number, cell in enumerate(cells)]
        last, first = self.to_row(numbered), self.to_row(numbered[::-1])
        return next((name for name in last if last[name] != first[name]), None)


def read_records(path: Path, columns: Columns, max_bytes: int = MAX_TEXT_BYTES) -> _Records:
    text, suffix = without_fence(read_text_file(path, max_bytes)), path.suffix.lower()
    first_cells = text.lstrip().partition("\n")[0].split("\t")
    if suffix in (".csv", ".tsv") or (len(first_cells) > 1 and columns.named_in(first_cells)):
        return _table_records(text, path, columns)
    if suffix in (".jsonl", ".ndjson", ".json") or _JSON_START.match(text):
        return _json_records(text, path, columns)
    _check_is_plain(text, path, columns)
    return ((number, {columns.key: line}) for number, line in _numbered_lines(text))


def _check_is_plain(text: str, path: Path, columns: Columns) -> None:
    if _JSON_LIST.fullmatch(text):
        raise PromptError(f"{path} holds JSON. End its name in .json, or give one entry per line.")
    for index, (place, line) in enumerate(islice(_numbered_lines(text), _HEADER_SEARCH_ROWS)):
        cells = re.split(r"[,;\t|]", line)
        names = [cell.strip(' "').lower() for cell in cells]
        # After the first line, an alias such as `text` may just be a word in a prompt.
        is_named = columns.key in columns.named_in(names) and (
            index == 0 or (columns.key in names and len(names) > 1)
        )
        is_header = is_named and all(map(_HEADING.fullmatch, cells))
        if is_header or (index == 0 and _TABLE_START.match(text.lstrip())):
            raise PromptError(
                f"{path}, {place.name} is the header of a table. End the file's name in .csv, or "
                "delete that line."
            )


def _numbered_lines(text: str) -> Iterator[tuple[Place, str]]:
    return ((Place(n), line) for n, line in enumerate(text.split("\n"), 1) if line.strip())


def _json_values(text: str, path: Path) -> Iterator[tuple[Place, Any]]:
    def parsed(piece: str, where: str) -> Any:
        try:
            return parse_json(piece)
        except ValueError as error:
            raise PromptError(
                f"{where} is not JSON ({error}). Give one object per line, or one list of them."
            ) from None

    if not text.lstrip().startswith("["):
        return ((n, parsed(line, f"{path}, {n.name}")) for n, line in _numbered_lines(text))
    text = text.rstrip()
    items = parsed(text, str(path) if "\n" in text else f"{path}, line 1")
    return ((_Item(number), item) for number, item in enumerate(items, 1))


def _json_records(text: str, path: Path, columns: Columns) -> _Records:
    for place, record in _json_values(text, path):
        if not isinstance(record, dict | str):
            raise PromptError(
                f'{path}, {place.name} is not a text or an object such as {{"{columns.key}": ...}}.'
            )
        pairs = record.items() if isinstance(record, dict) else [(columns.key, record)]
        yield place, columns.to_row(list(pairs))


def _table_records(text: str, path: Path, columns: Columns) -> _Records:
    csv.field_size_limit(MAX_TEXT_BYTES)
    lines = text.split("\n")
    delimiter, header_line, names = _find_header(text, path, columns)
    if repeated := columns.repeated_in(names):
        raise PromptError(
            f"{path}, line {header_line} has two columns that could be `{repeated}`. "
            "Rename or delete one."
        )
    is_all_quoted = lines[header_line - 1].lstrip().startswith('"')
    end = header_line
    while end < len(lines):
        place, line = Place(end + 1), lines[end]
        row, count = _read_row(lines, end, delimiter)
        # Hand-written single-column and tab-separated files do not use CSV quoting.
        is_handwritten = row is None or (count == 1 and not (is_all_quoted or '""' in line))
        if delimiter == "\t" and is_handwritten and "\t" not in "".join(row or ()):
            row, count = line.split("\t"), 1
        elif len(names) == 1 and (row is None or not line.lstrip().startswith('"') or row[1:]):
            row, count = [line], 1
        where, end = f"{path}, {place.name}", end + count
        if row is None or (count > 1 and delimiter == "\t" and "\t" in "".join(row)):
            raise PromptError(
                f"{where} is not valid CSV: a quote is never closed, or text follows it. Put "
                "quotes around the whole cell, and double those inside it."
            )
        if "".join(row[len(names) :]).strip():
            raise PromptError(
                f"{where} is not valid CSV: it has more cells than the header. "
                f"Put quotes around a cell that holds {delimiter!r}."
            )
        if "".join(row).strip() and row != names:  # Files that were joined repeat their header.
            yield place, columns.to_row(list(zip(names, row, strict=False)))


def _read_row(lines: list[str], start: int, delimiter: str) -> tuple[list[str] | None, int]:
    """The row at line `start`, or None if its quoting is invalid, and how many lines it spans."""
    space_after_quote = re.compile(rf'(?<=")(?<![^"]"") +(?={re.escape(delimiter)}|$)')
    for tidy in (str, partial(space_after_quote.sub, "")):
        rest = (f"{tidy(lines[index])}\n" for index in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        with suppress(csv.Error):
            return next(reader), reader.line_num
    return None, 1


def _find_header(text: str, path: Path, columns: Columns) -> tuple[str, int, list[str]]:
    """The delimiter, and the header's line number and cells. A title may precede the header."""
    found = []
    for index, (number, line) in enumerate(islice(_numbered_lines(text), _HEADER_SEARCH_ROWS)):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            # After the first line, an alias such as `text` may just be data.
            is_named = index == 0 or columns.key in (cell.strip().lower() for cell in cells)
            if is_named and columns.key in columns.named_in(cells):
                found.append((delimiter, number, cells))
    if not found:
        raise PromptError(
            f"{path} needs a header row with a column named `{columns.key}`, then its rows."
        )
    return max(
        found, key=lambda header: (len(columns.named_in(header[2])), -header[1], len(header[2]))
    )
