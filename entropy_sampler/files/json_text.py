"""Parses hand-written or pasted JSON, with helpful error messages."""

import json
from typing import Any

from entropy_sampler.files.reading import explain_odd_character


def parse_json(text: str, *, nan: float | None = None) -> Any:
    """Raises ValueError with the cause. NaN, which pandas writes for empty cells, becomes `nan`."""
    try:
        return json.loads(text, parse_constant=lambda name: nan if name == "NaN" else float(name))
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        raise ValueError(f"{_cause(error)}, at {line}column {error.colno}") from None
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
    return explain_odd_character(after[:1]) or error.msg.removesuffix(" at")
