"""Takes passages from a folder of novels, for a model to continue."""

import random
import re
from collections.abc import Sequence
from itertools import accumulate, cycle
from pathlib import Path
from xml.etree import ElementTree

from entropy_sampler.errors import PromptError
from entropy_sampler.files.manuscripts import (
    CHAPTER_SUFFIXES,
    is_hidden,
    natural_order,
    read_manuscript,
)
from entropy_sampler.files.reading import read_text_file

_XHTML = "{http://www.w3.org/1999/xhtml}"
_MIN_PARAGRAPHS = 3
_MAX_EXCESS = 1.15
_TRIES = 500

_Chapter = list[str]


def passages(folder: Path, lengths: Sequence[int]) -> list[str]:
    """One of about each length in words, from each book in turn. The choice is seeded."""
    if not folder.is_dir():
        raise PromptError(f"{folder} is not a folder. Give --books a folder of novels.")
    entries = (entry for entry in sorted(folder.iterdir()) if not entry.name.startswith("."))
    books = [(entry, chapters) for entry in entries if (chapters := read_book(entry))]
    if not books:
        raise PromptError(f"{folder} holds no novel as text or .docx, or from Standard Ebooks.")
    chance, found = random.Random(0), list[str]()
    for (path, chapters), length in zip(cycle(books), lengths):
        tries = (_passage(chance, chapters, length) for _ in range(_TRIES))
        if not (passage := next((each for each in tries if each and each not in found), None)):
            raise PromptError(f"{path} has too few passages of {length} words. Remove it.")
        found.append(passage)
    return found


def _passage(chance: random.Random, chapters: list[_Chapter], length: int) -> str | None:
    """Whole paragraphs from a random place, if they have that length and the chapter goes on."""
    (chapter,) = chance.choices(chapters, [len(each) for each in chapters])
    start = chance.randrange(len(chapter))
    totals = accumulate(len(paragraph.split()) for paragraph in chapter[start:-1])
    for count, total in enumerate(totals, 1):
        if total >= length:
            fits = total <= length * _MAX_EXCESS and count >= _MIN_PARAGRAPHS
            return "\n\n".join(chapter[start : start + count]) if fits else None
    return None


def read_book(path: Path) -> list[_Chapter]:
    """A text file, a folder of them, or a checkout from Standard Ebooks."""
    if path.is_dir() and (files := _files_in(path, "chapter*.xhtml")):
        chapters = [_xhtml_paragraphs(file) for file in files]
    else:
        chapters = [_text_paragraphs(read_manuscript(file)) for file in text_files(path)]
    tidied = ([" ".join(each.split()) for each in chapter if each.strip()] for chapter in chapters)
    return [chapter for chapter in tidied if len(chapter) > _MIN_PARAGRAPHS]


def text_files(path: Path) -> list[Path]:
    """The text and .docx files in a folder, or `path` itself if it is one."""
    files = _files_in(path, "*") if path.is_dir() else [path]
    return [file for file in files if file.suffix.lower() in CHAPTER_SUFFIXES]


def _files_in(folder: Path, pattern: str) -> list[Path]:
    """In order, and without hidden ones."""
    files = filter(Path.is_file, folder.rglob(pattern))
    shown = (file for file in files if not is_hidden(file.relative_to(folder)))
    return sorted(shown, key=lambda file: natural_order(file.as_posix()))


def _text_paragraphs(text: str) -> _Chapter:
    """Project Gutenberg's header and licence are left out."""
    text = re.split(r"\*\*\* ?START OF .*", text)[-1]
    text = re.split(r"\*\*\* ?END OF ", text)[0]
    paragraphs = re.split(r"\n\s*\n", text)
    return paragraphs if len(paragraphs) > _MIN_PARAGRAPHS else text.split("\n")


def _xhtml_paragraphs(path: Path) -> _Chapter:
    try:
        root = ElementTree.fromstring(read_text_file(path))
    except ElementTree.ParseError as error:
        raise PromptError(f"{path} is not valid XHTML: {error}.") from None
    paragraphs = root.iterfind(f".//{_XHTML}section/{_XHTML}p")
    # Word joiners stand before their dashes, and a tokenizer would make noise of them.
    return [re.sub("[\u2060\ufeff]", "", "".join(each.itertext())) for each in paragraphs]
