"""Reads text as editors really save it."""

import json
import re
import unicodedata
from pathlib import Path
from typing import BinaryIO

from entropy_sampler.errors import PromptError, SettingsError

MAX_TEXT_BYTES = 16 * 1024 * 1024
_FENCE = re.compile(r"\A(\s*+)```\w*+[ \t]*+$|^[ \t]*+```\s*+\Z", re.MULTILINE)
_CURES = {"Zs": "be a plain space", "Cf": "go"} | dict.fromkeys(("Pi", "Pf"), "be a straight quote")
_DOCUMENTS = {
    b"{\\rtf": "an RTF document",
    b"%PDF-": "a PDF document",
    b"PK\3\4": "a ZIP-based file, such as Word's .docx, Excel's .xlsx, .odt, .pages or .epub",
    b"\xd0\xcf\x11\xe0": "an Office document, such as Word's .doc or Excel's .xls",
}


def read_text_file(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    try:
        with path.open("rb") as file:
            return read_text(file, str(path), max_bytes)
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


def read_text(file: BinaryIO, name: str, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """UTF-8, UTF-16 or UTF-32. Line ends become `\\n`."""
    data = bytearray()
    while len(data) <= max_bytes and (block := file.read(MAX_TEXT_BYTES + 1)):
        data += block
    if len(data) > max_bytes:
        raise PromptError(f"{name} is larger than the limit of {max_bytes >> 20:,} MiB.")
    for signature, document in _DOCUMENTS.items():
        if data.startswith(signature):
            raise PromptError(f"{name} is {document}. Save it as plain text, or a table as CSV.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise PromptError(f"{name} {_decoding_fault(error)}") from None
    if "\0" in text:
        raise PromptError(f"{name} holds NUL bytes, so it is not text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decoding_fault(error: UnicodeDecodeError) -> str:
    before = error.object[: error.start].decode(error.encoding, errors="replace")
    line, last_words = before.count("\n") + 1, before.rpartition("\n")[2][-30:]
    place = f"line {line}, after {last_words!r}" if last_words else f"the start of line {line}"
    damage = "Its last character is cut off" if error.end == len(error.object) else "It is damaged"
    return (
        f"is not valid {error.encoding.upper()} at {place}. {damage}, or it is in an older "
        "encoding such as Windows-1252. Save it as UTF-8 (in Excel: CSV UTF-8)."
    )
