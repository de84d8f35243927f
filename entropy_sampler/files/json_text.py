"""Parses JSON that a person wrote or pasted, and says what is wrong with it."""

import json
from typing import Any

from entropy_sampler.files.reading import pasted_character


def parse_json(text: str, *, nan: float | None = None) -> Any:
    """NaN, which pandas writes for an empty cell, is `nan`. Raises ValueError with the cause."""
    try:
        return json.loads(text, parse_constant=lambda name: nan if name == "NaN" else float(name))
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, " * ("\n" in text) + f"column {error.colno}"
        raise ValueError(f"{_cause(error)}, at {place}") from None
    except (ValueError, RecursionError):
        raise ValueError("it is nested too deeply, or a number is too long") from None


def _cause(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not (before or after):
        return "it is empty"
    if after.startswith(("//", "/*", "#")):
        return "JSON allows no comments"
    if before.endswith(",") and after.startswith(("]", "}")):
        return f"JSON allows no comma before {after[0]}"
    if after.startswith(("'", "\N{LEFT DOUBLE QUOTATION MARK}")):
        return "JSON takes straight double quotes only"
    return pasted_character(after[:1]) or error.msg.removesuffix(" at")
