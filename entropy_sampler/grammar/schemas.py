"""Refuses the JSON schemas on which llguidance would crash, or compute for minutes."""

import json
import math
from typing import Any

from entropy_sampler.errors import SettingsError

_LOWEST = -(2.0**63)  # It negates a negative constant, and recurses for ever on this one.
_MAX_REMAINDERS = 1024  # It may visit each remainder of a `multipleOf`, once for every zero too.


def check_schema(schema: str) -> None:
    remainders = 1

    def number(text: str) -> float:
        if not _LOWEST < (value := float(text)) < math.inf:
            raise SettingsError(
                f"json_schema: {text[:40]} is out of range. Numbers are above -2^63."
            )
        return value

    def members(pairs: list[tuple[str, Any]]) -> None:
        nonlocal remainders
        for name, value in pairs:
            if name == "multipleOf" and isinstance(value, float):
                # Several can apply to one number, through `allOf` and `$ref`.
                remainders = math.lcm(remainders, _significant_part(value))
        if remainders > _MAX_REMAINDERS:
            raise SettingsError(
                "json_schema: the digits of its `multipleOf` values have no common multiple up to "
                f"{_MAX_REMAINDERS:,}. Use rounder ones."
            )

    hooks: dict[str, Any] = dict.fromkeys(("parse_int", "parse_float", "parse_constant"), number)
    try:
        json.loads(schema, object_pairs_hook=members, **hooks)
    except json.JSONDecodeError as error:
        raise SettingsError(f"json_schema is not valid: {error}.") from None
    except RecursionError:
        raise SettingsError("json_schema is not valid: it is nested too deeply.") from None


def _significant_part(value: float) -> int:
    """25 for 0.25, and for 2500."""
    return int(f"{abs(value):.14e}".partition("e")[0].replace(".", "").rstrip("0") or 1)
