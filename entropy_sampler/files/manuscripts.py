"""Reads a manuscript from a text file, a .docx or a folder of chapters, and appends to one."""

import io
import json
import math
import re
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path, PurePath, PurePosixPath

from entropy_sampler.errors import PromptError, StorageError
from entropy_sampler.files.reading import MAX_TEXT_BYTES, read_bytes, read_text
from entropy_sampler.files.word import is_docx, read_docx
from entropy_sampler.files.writing import check_writable, write_atomically
from entropy_sampler.terminal import counted, notice

CHAPTER_SUFFIXES = (".txt", ".md", ".markdown", ".docx")
_OTHER_DOCUMENTS = (".doc", ".rtf", ".odt", ".pages", ".pdf", ".epub")
_ENDS = {"prolog": -math.inf, "epilog": math.inf}


def read_manuscript(path: Path) -> str:
    files = files_of(path)
    if path.is_dir():
        first, last = (file.relative_to(path) for file in (files[0], files[-1]))
        notice(f"Reading {counted(len(files), 'file')} in {path}, from {first} to {last}.")
    return join_chapters(manuscript_text(read_bytes(file), str(file)) for file in files)


def files_of(path: Path) -> list[Path]:
    """The file itself, or a folder's chapters."""
    if not path.is_dir():
        return [path]
    names = (file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
    return [path / name for name in chapter_names(names, str(path))]


def is_hidden(path: PurePath) -> bool:
    """Such as macOS's `._NAME`, what is in `.trash/`, or Word's lock file `~$NAME`."""
    return any(part.startswith((".", "~$")) for part in path.parts)


def chapter_names(names: Iterable[str], folder: str) -> list[str]:
    """Those that are chapters, in order. Hidden files are not."""
    chapters = []
    for name in names:
        path = PurePosixPath(name)
        if is_hidden(path):
            continue
        if path.suffix.lower() in _OTHER_DOCUMENTS:
            raise PromptError(f"{folder} has {name}. Save it as .docx or text, or move it out.")
        if path.suffix.lower() in CHAPTER_SUFFIXES:
            chapters.append(name)
    if not chapters:
        raise PromptError(f"{folder} has no file that ends in {', '.join(CHAPTER_SUFFIXES)}.")
    chapters.sort(key=lambda name: (_position(name), name))
    for one, other in pairwise(chapters):
        _check_order(one, other, folder)
    return chapters


def _position(name: str) -> list[tuple[float, str]]:
    """A path's numbers, each with any single letter that follows it, as in `3a`.

    The words around them differ, as in `Ch2` and `Chapter 3`, so only two words count.
    """
    found = re.findall(r"(?:^|/)(prolog|epilog)|(\d+)([a-z](?![^\W\d_]))?", name.casefold())
    return [(_ENDS[word] if word else int(digits), letter) for word, digits, letter in found]


def _check_order(one: str, other: str, folder: str) -> None:
    first, second = _position(one), _position(other)
    # A file that is alone in its folder may go by the folder's number.
    if second[: len(first)] == first and not _position(PurePosixPath(one).name):
        raise PromptError(
            f"{folder} has {one}, whose name does not say where it belongs. Number the chapters "
            "in digits, and move other files out."
        )
    if first == second:
        raise PromptError(
            f"{folder} has {one} and {other}, whose names give them the same place. Move a copy "
            "out, or number them apart, as in 3a and 3b."
        )


def natural_order(name: str) -> list[str]:
    """A sort key under which `Chapter 2` comes before `chapter 10`, and `3` before `3a`."""
    parts = PurePosixPath(name.casefold()).with_suffix("").parts
    return [re.sub(r"\d+", lambda number: number[0].zfill(20), part) for part in parts]


def manuscript_text(data: bytes, name: str) -> str:
    return read_docx(data, name) if is_docx(data) else read_text(io.BytesIO(data), name)


def join_chapters(texts: Iterable[str]) -> str:
    """Joins them by blank lines. The last one keeps its ending."""
    kept, length = [], 0
    for text in texts:
        if (length := length + len(text)) > MAX_TEXT_BYTES:
            raise PromptError(f"the text is longer than the limit of {MAX_TEXT_BYTES >> 20} MiB.")
        kept.append(text)
    *earlier, last = kept
    return "\n\n".join([*(text.rstrip("\n") for text in earlier if text.strip()), last])


def without_final_newline(text: str) -> str:
    """Editors add one, which would make the model start a new line. Two are deliberate."""
    return text if text.endswith("\n\n") else text.removesuffix("\n")


class Appender:
    """Adds a continuation to a text file, in the file's own encoding and line endings."""

    def __init__(self, path: Path) -> None:
        self._path, self._data = path, read_bytes(path)
        if is_docx(self._data):
            raise PromptError(f"--append writes only to a text file, and {path} is a .docx.")
        check_writable(path)

    def append(self, continuation: str) -> None:
        if read_bytes(self._path) != self._data:
            raise StorageError(f"{self._path} has changed meanwhile, so nothing was added to it.")
        encoding = json.detect_encoding(self._data).removesuffix("-sig")
        if encoding in ("utf-16", "utf-32"):  # With the byte order named, a BOM stays as it is.
            encoding += "-le" if self._data.startswith(b"\xff") else "-be"
        text = self._data.decode(encoding)
        newline = found[0] if (found := re.search(r"\r\n?|\n", text)) else "\n"
        if not text.endswith(newline * 2):
            text = text.removesuffix(newline)
        ending = "" if continuation.endswith("\n") else "\n"
        with write_atomically(self._path) as file:
            file.write((text + (continuation + ending).replace("\n", newline)).encode(encoding))
