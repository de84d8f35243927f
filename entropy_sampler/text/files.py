"""Reads text as editors really save it."""

import math
import re
import unicodedata
from pathlib import Path
from typing import BinaryIO

from entropy_sampler.errors import PromptError, SettingsError
from entropy_sampler.terminal import notice

MAX_TEXT_BYTES = 16 * 1024 * 1024
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]  # The first that fits is taken.
_MAX_CHAOS = 1.0  # Read as Windows-1252, Western prose scores less and other scripts more.
_MISREAD_UNICODE = ("ÿþ", "þÿ", "ï»¿", "â€")  # Byte-order marks, and UTF-8's curly quotes.
_FENCE = re.compile(r"\A(\s*+)```\w*+[ \t]*+$|^[ \t]*+```\s*+\Z", re.MULTILINE)
_CURES = {"Zs": "be a plain space", "Cf": "go"} | dict.fromkeys(("Pi", "Pf"), "be a straight quote")
_DOCUMENTS = {
    b"{\\rtf": "an RTF document",
    b"%PDF-": "a PDF document",
    b"PK\3\4": "a ZIP-based file, such as Word's .docx, Excel's .xlsx, .odt, .pages or .epub",
    b"\xd0\xcf\x11\xe0": "an Office document, such as Word's .doc or Excel's .xls",
}


def read_text_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return read_text(file, str(path))
    except OSError as error:
        raise PromptError(f"cannot read {path}: {error.strerror}. Check the path.") from error


def read_settings_file(path: Path) -> str:
    """A preset's or a profile's text, without a fence."""
    try:
        return without_fence(read_text_file(path))
    except PromptError as error:
        raise SettingsError(str(error)) from error


def without_fence(text: str) -> str:
    """For data that was pasted from a chat with its ``` lines. Line numbers stay as they were."""
    return _FENCE.sub(r"\1", text)


def pasted_character(character: str) -> str | None:
    """The cause, if a parser stopped at a character that web pages put in place of a plain one."""
    if character.isascii() or not (cure := _CURES.get(unicodedata.category(character))):
        return None
    return f"the {unicodedata.name(character).lower()} has to {cure}"


def read_text(file: BinaryIO, name: str) -> str:
    """UTF-8, Windows-1252, or UTF-16 or UTF-32 with a byte-order mark. Line ends become `\\n`."""
    data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise PromptError(f"{name} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB.")
    for signature, document in _DOCUMENTS.items():
        if data.startswith(signature):
            raise PromptError(f"{name} is {document}. Save it as plain text, or a table as CSV.")
    return _decode(data, name).replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes, name: str) -> str:
    import charset_normalizer

    # Its own threshold and ranking take valid UTF-8 such as "a → b" for Windows-1252.
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda each: _ENCODINGS.index(each.encoding), default=None)
    text = "" if match is None else str(match)
    if "\0" in text:
        raise PromptError(
            f"{name} holds NUL bytes: it is binary, or UTF-16 that is damaged or has no "
            "byte-order mark. Save it as UTF-8."
        )
    if match is not None and match.encoding != "cp1252":
        return text
    if match is None or match.chaos >= _MAX_CHAOS or any(m in text for m in _MISREAD_UNICODE):
        raise PromptError(
            f"{name} is damaged, or is not in UTF-8, UTF-16, UTF-32 or Windows-1252. "
            "Save it as UTF-8."
        )
    # Nothing tells it from its neighbours, such as Windows-1250, for certain.
    notice(f"{name} is not UTF-8, so it is read as Windows-1252.")
    return text
