"""Parses hand-written or pasted TOML, with helpful error messages."""

import re
import tomllib
from pathlib import Path
from typing import Any

from entropy_sampler.errors import SettingsError
from entropy_sampler.files.reading import explain_odd_character

_PLACE = re.compile(r"\(at line (\d+), column (\d+)\)$")
_MAX_KEY_PARTS = 100  # tomllib is quadratic in the number of parts.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{_MAX_KEY_PARTS}}}", re.MULTILINE)


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    """Top-level keys are normalised to lower case, with `_` for `-`."""
    if _LONG_KEY.search(text):
        raise SettingsError(f"{path} has a key with more than {_MAX_KEY_PARTS} dotted parts.")
    try:
        parsed = tomllib.loads(text)
        repr(parsed)  # Rejects integers too long for an error message to quote.
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path} is not valid TOML: {_cause(str(error), text)}.") from None
    except (ValueError, RecursionError):
        raise SettingsError(
            f"{path} is not valid TOML: it is nested too deeply, or a number is too long."
        ) from None
    table = {key.lower().replace("-", "_"): value for key, value in parsed.items()}
    if len(table) < len(parsed):
        raise SettingsError(f"{path} has a key twice, in different spellings. Keep one.")
    return table


def _cause(message: str, text: str) -> str:
    if place := _PLACE.search(message):
        line, column = map(int, place.groups())
        if cause := explain_odd_character(text.split("\n")[line - 1][column - 1 : column]):
            return f"{cause} {place[0]}"
    return message
