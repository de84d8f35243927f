"""Reads Unicode text files, and names the binary documents that it refuses."""

import json
import re
import unicodedata
from pathlib import Path
from typing import BinaryIO

from entropy_sampler.errors import PromptError, SettingsError

MAX_TEXT_BYTES = 16 * 1024 * 1024
_FENCE = re.compile(r"\A(\s*+)```\w*+[ \t]*+$|^[ \t]*+```\s*+\Z", re.MULTILINE)
_FIXES = {"Zs": "a plain space", "Cf": "removed"} | dict.fromkeys(("Pi", "Pf"), "a straight quote")
_DOCUMENTS = {
    b"{\\rtf": "an RTF document",
    b"%PDF-": "a PDF document",
    b"PK\3\4": "a ZIP-based file, such as Word's .docx, Excel's .xlsx, .odt, .pages or .epub",
    b"\xd0\xcf\x11\xe0": "an Office document, such as a .doc or .xls, or one with a password",
}


def read_text_file(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    return _decode(read_bytes(path, max_bytes), str(path))


def read_bytes(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            return _read_up_to(file, str(path), max_bytes)
    except OSError as error:
        raise PromptError(f"cannot read {path}: {error.strerror}. Check the path.") from error


def read_settings_file(path: Path) -> str:
    """The text of a preset or a profile, without any Markdown code fence."""
    try:
        return without_fence(read_text_file(path))
    except PromptError as error:
        raise SettingsError(str(error)) from error


def without_fence(text: str) -> str:
    """Strips a Markdown code fence from pasted data, keeping the line numbers."""
    return _FENCE.sub(r"\1", text)


def explain_odd_character(character: str) -> str | None:
    """Names the fix if a parser stopped at a typographic space or quote, or an invisible mark."""
    if character.isascii() or not (fix := _FIXES.get(unicodedata.category(character))):
        return None
    return f"the {unicodedata.name(character).lower()} has to be {fix}"


def read_text(file: BinaryIO, name: str) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, and normalises line endings."""
    return _decode(_read_up_to(file, name, MAX_TEXT_BYTES), name)


def _read_up_to(file: BinaryIO, name: str, max_bytes: int) -> bytes:
    data = bytearray()
    while len(data) <= max_bytes and (block := file.read(MAX_TEXT_BYTES + 1)):
        data += block
    if len(data) > max_bytes:
        raise PromptError(f"{name} is larger than the limit of {max_bytes >> 20:,} MiB.")
    return bytes(data)


def _decode(data: bytes, name: str) -> str:
    for signature, document in _DOCUMENTS.items():
        if data.startswith(signature):
            raise PromptError(f"{name} is {document}. Save it as plain text, or a table as CSV.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise PromptError(f"{name} {_describe_decode_error(error)}") from None
    if "\0" in text:
        raise PromptError(f"{name} holds NUL bytes, so it is not text. Save it as UTF-8.")
    # Files that were joined keep each one's byte order mark.
    return re.sub("(?:\r\n?|\n)\ufeff?", "\n", text)


def _describe_decode_error(error: UnicodeDecodeError) -> str:
    before = error.object[: error.start].decode(error.encoding, errors="replace")
    line, last_words = before.count("\n") + 1, before.rpartition("\n")[2][-30:]
    place = f"line {line}, after {last_words!r}" if last_words else f"the start of line {line}"
    damage = "Its last character is cut off" if error.end == len(error.object) else "It is damaged"
    return (
        f"is not valid {error.encoding.upper()} at {place}. {damage}, or it is in an older "
        "encoding such as Windows-1252. Save it as UTF-8 (in Excel: CSV UTF-8)."
    )
