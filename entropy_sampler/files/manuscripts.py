"""Reads a manuscript from a text file, a .docx or a folder of chapters, and appends to one."""

import io
import json
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from entropy_sampler.errors import PromptError, StorageError
from entropy_sampler.files.reading import MAX_TEXT_BYTES, read_bytes, read_text
from entropy_sampler.files.word import is_docx, read_docx
from entropy_sampler.files.writing import check_writable, write_atomically
from entropy_sampler.terminal import counted, notice

CHAPTER_SUFFIXES = (".txt", ".md", ".markdown", ".docx")
_OTHER_DOCUMENTS = (".doc", ".rtf", ".odt", ".pages", ".pdf", ".epub")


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


def chapter_names(names: Iterable[str], folder: str) -> list[str]:
    """Those that are chapters, in order. Hidden files and Word's lock files are not."""
    chapters = []
    for name in names:
        path = PurePosixPath(name)
        if any(part.startswith((".", "~$")) for part in path.parts):
            continue
        if path.suffix.lower() in _OTHER_DOCUMENTS:
            raise PromptError(f"{folder} has {name}. Save it as .docx or text, or move it out.")
        if path.suffix.lower() in CHAPTER_SUFFIXES:
            chapters.append(name)
    if not chapters:
        raise PromptError(f"{folder} has no file that ends in {', '.join(CHAPTER_SUFFIXES)}.")
    unnumbered = (name for name in chapters if not (_place(name) or re.search(r"\d", name)))
    if len(chapters) > 1 and (odd := next(unnumbered, None)):
        raise PromptError(
            f"{folder} has {odd}, whose name does not say where it belongs. Number the chapters "
            "in digits, and move other files out."
        )
    return sorted(chapters, key=lambda name: (_place(name), natural_order(name)))


def _place(name: str) -> int:
    """-1 for a prologue, 1 for an epilogue, and else 0."""
    word = PurePosixPath(name.casefold()).stem
    return -1 if word.startswith("prolog") else 1 if word.startswith("epilog") else 0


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
