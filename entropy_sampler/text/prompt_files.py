"""Reads a file of prompts: plain text, CSV or JSON Lines."""

import csv
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from entropy_sampler.errors import PromptError
from entropy_sampler.text.files import MAX_TEXT_BYTES, read_text_file

MAX_PROMPTS = 10_000

_COLUMNS = {"prompt": "prompt", "prompts": "prompt", "text": "prompt", "question": "prompt"}
_COLUMNS |= {"kind": "kind", "raw": "raw", "answer": "answer", "answers": "answer"}
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_HEADER_SEARCH_ROWS = 20
_FENCE = re.compile(r"\A```\w*$|^```\n{0,3}\Z", re.MULTILINE)  # As pasted from a chat.
_QUOTED = re.compile(r'\s*"(?:[^"]|"")*+"\s*')

_Records = Iterator[tuple[int, Mapping[str, Any]]]


@dataclass(frozen=True, slots=True, order=True)
class Prompt:
    text: str
    kind: str = ""
    raw: bool = False
    """Continued as it is, with no chat template."""
    answers: tuple[str, ...] = ()
    """With any, the prompt is checkable, and counts towards accuracy alone."""


def read_prompt_file(path: Path, *, raw: bool = False) -> dict[int, Prompt]:
    """The prompts by the line that each starts on. `raw` is for those that do not say."""
    text, suffix = _FENCE.sub("", read_text_file(path)), path.suffix.lower()
    first_cells = text.lstrip().partition("\n")[0].split("\t")
    if suffix in (".csv", ".tsv") or (len(first_cells) > 1 and _columns_among(first_cells)):
        records = _table_records(text, path)
    elif suffix in (".jsonl", ".ndjson", ".json") or text.lstrip().startswith('{"'):
        records = _json_records(text, path)
    else:
        records = ((n, {"prompt": line}) for n, line in _numbered_lines(text))

    prompts: dict[int, Prompt] = {}
    for line, record in records:
        try:
            prompts[line] = _to_prompt(record, raw)
        except ValueError as error:
            raise PromptError(f"{path}, line {line}: {error}.") from None
        if len(prompts) > MAX_PROMPTS:
            raise PromptError(f"{path} has more prompts than the limit of {MAX_PROMPTS:,}.")
    if not prompts:
        raise PromptError(f"{path} holds no prompts.")
    return prompts


def _numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _json_records(text: str, path: Path) -> _Records:
    for number, line in _numbered_lines(text):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it is nested too deeply, or a number is too long")
            raise PromptError(
                f"{path}, line {number} is not JSON ({reason}). Give one object to a line."
            ) from None
        if not isinstance(record, dict | str):
            raise PromptError(f'{path}, line {number}: give one {{"prompt": ...}} to a line.')
        pairs = record.items() if isinstance(record, dict) else [("prompt", record)]
        yield number, _by_column(list(pairs))


def _table_records(text: str, path: Path) -> _Records:
    csv.field_size_limit(MAX_TEXT_BYTES)
    lines = text.split("\n")
    delimiter, header_line, names = _find_header(text, path)
    body = (f"{line}\n" for line in lines[header_line:])
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    start = header_line + 1
    for row in reader:
        end = header_line + reader.line_num
        if "\n".join(lines[start - 1 : end]).count('"') % 2 and "\n" in "".join(row):
            raise PromptError(f"{path}, line {start} is not valid CSV: a quote is never closed.")
        if len(names) == 1 and start == end and not _QUOTED.fullmatch(lines[start - 1]):
            row = [lines[start - 1]]  # With one column, people do not quote their commas.
        if "".join(row[len(names) :]).strip():
            raise PromptError(
                f"{path}, line {start} is not valid CSV: it has more cells than the header. "
                f"Put quotes around a cell that holds {delimiter!r}."
            )
        if "".join(row).strip():
            yield start, _by_column(list(zip(names, row, strict=False)))
        start = end + 1


def _find_header(text: str, path: Path) -> tuple[str, int, list[str]]:
    """The separator, the header's line and its cells. A title may stand above it."""
    found = []
    for rank, (number, line) in enumerate(islice(_numbered_lines(text), _HEADER_SEARCH_ROWS)):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            # Further down, `text` or `question` may be a cell of data.
            is_named = rank == 0 or "prompt" in (cell.strip().lower() for cell in cells)
            if is_named and "prompt" in _columns_among(cells):
                found.append((delimiter, number, cells))
    if not found:
        raise PromptError(f"{path} needs a header row with a column named `prompt`, then prompts.")
    return max(
        found, key=lambda header: (len(_columns_among(header[2])), -header[1], len(header[2]))
    )


def _columns_among(cells: Sequence[str]) -> set[str]:
    return set(_by_column([(cell, None) for cell in cells]))


def _by_column(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Under our names. A name of ours wins over another word for it."""
    named = [(name.strip().lower(), value) for name, value in pairs]
    named.sort(key=lambda pair: _COLUMNS.get(pair[0]) == pair[0])
    return {_COLUMNS[name]: value for name, value in named if name in _COLUMNS}


def _to_prompt(record: Mapping[str, Any], raw: bool) -> Prompt:
    text = record.get("prompt")
    if not isinstance(text, str) or not text.strip():
        raise ValueError("there is no `prompt`, or it is not text")
    given = record.get("raw")
    said = "" if given is None else str(given).strip().lower()
    if said and said not in _TRUTHS:
        raise ValueError(f"`raw` must be true or false, not {said[:40]!r}")
    answers = record.get("answer")
    if not isinstance(answers, list):
        answers = answers.split("|") if isinstance(answers, str) else [answers]
    if any(isinstance(answer, dict | list) for answer in answers):
        raise ValueError("`answer` must be a text, or a list of texts")
    texts = tuple(t for answer in answers if answer is not None and (t := str(answer).strip()))
    kind = str(record.get("kind") or "").strip().lower()
    if re.search("[\ud800-\udfff]", "".join([text, kind, *texts])):
        raise ValueError("it is not valid Unicode")
    return Prompt(text.strip(), kind, _TRUTHS.get(said, raw), texts)
