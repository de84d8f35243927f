"""Rewrites a JSON schema into one that llguidance can enforce."""

import json
import math
from functools import partial
from typing import Any

from entropy_sampler.errors import SettingsError
from entropy_sampler.files.json_text import parse_json
from entropy_sampler.files.reading import without_fence
from entropy_sampler.grammar.closing import close_objects
from entropy_sampler.grammar.one_of import has_overlapping_one_of
from entropy_sampler.grammar.rewriting import rewrite_unsupported, unenforced_key_counts
from entropy_sampler.text.subschemas import below, walk

_LOWEST = -(2.0**63)  # llguidance recurses for ever when it negates this.
_MAX_REMAINDERS = 1024  # llguidance may visit every remainder of a `multipleOf`.


def adapt_schema(text: str) -> str:
    try:
        schema = parse_json(without_fence(text), nan=math.nan)
        if isinstance(schema, dict):
            _adapt(schema)
        text = json.dumps({} if schema is True else schema)
        _check_numbers(text)
    except SettingsError:
        raise
    except ValueError as error:
        raise SettingsError(f"json_schema is not valid: {error}.") from None
    except RecursionError:
        raise SettingsError("json_schema is not valid: it is nested too deeply.") from None
    return text


def _adapt(schema: dict[str, Any]) -> None:
    originals = {id(each): dict(each) for each in walk([schema], partial(below, root=schema))}
    unenforced = rewrite_unsupported(schema)
    close_objects(schema)
    unenforced += unenforced_key_counts(schema)
    if has_overlapping_one_of(schema, originals):
        unenforced.append("a oneOf whose alternatives may overlap (anyOf allows that)")
    if unenforced:
        raise SettingsError(
            f"in the JSON schema, this cannot be enforced: {', '.join(unenforced)[:400]}. "
            "Take it out, and check the reply for it yourself."
        )


def _check_numbers(schema: str) -> None:
    """Rejects numbers that would crash llguidance, or keep it busy for minutes."""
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
    json.loads(schema, object_pairs_hook=members, **hooks)


def _significant_part(value: float) -> int:
    """25 for 0.25, and for 2500."""
    return int(f"{abs(value):.14e}".partition("e")[0].replace(".", "").rstrip("0") or 1)
