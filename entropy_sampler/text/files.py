"""Reads text as editors really save it."""

import codecs
from pathlib import Path
from typing import BinaryIO

from entropy_sampler.errors import PromptError

MAX_TEXT_BYTES = 16 * 1024 * 1024


def read_text_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return read_text(file, str(path))
    except OSError as error:
        raise PromptError(f"cannot read {path}: {error.strerror}. Check the path.") from error


def read_lines(path: Path) -> list[str]:
    """Without the space around each line, and without empty lines."""
    return [line for text in read_text_file(path).split("\n") if (line := text.strip())]


def read_text(file: BinaryIO, name: str) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a byte-order mark. Line ends become `\\n`."""
    data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise PromptError(f"{name} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB.")
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise PromptError(
            f"{name} is not valid {encoding.removesuffix('-sig').upper()} at byte {error.start}. "
            "Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise PromptError(
            f"{name} holds NUL bytes: it is binary, or UTF-16 without a byte-order mark. "
            "Save it as UTF-8."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
