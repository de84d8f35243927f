"""Translates the presets of SillyTavern (JSON) and text-generation-webui (YAML) to our settings."""

import json
import math
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from entropy_sampler.config.settings import BAN, Settings
from entropy_sampler.config.stages import STAGES, stage_named
from entropy_sampler.errors import SettingsError
from entropy_sampler.files.json_text import parse_json
from entropy_sampler.files.phrase_lists import parse_phrase_list, phrase_warnings
from entropy_sampler.files.reading import explain_odd_character

SUFFIXES = (".json", ".yaml", ".yml")

# PyYAML is slow, more so when deeply nested. Real presets have a few hundred characters.
_MAX_YAML_CHARACTERS = 100_000
_MAX_YAML_DEPTH = 50
_ODD_SPACE_AFTER_KEY = re.compile(r"^[\w-]*+(?:: *+)?([\xa0\u202f])", re.MULTILINE)
_RENAMED = {
    "temp": "temperature",
    "rep_pen": "repeat_penalty",
    "repetition_penalty": "repeat_penalty",
    "rep_pen_range": "repeat_last_n",
    "repetition_penalty_range": "repeat_last_n",
    "freq_pen": "frequency_penalty",
    "presence_pen": "presence_penalty",
    "tfs": "tfs_z",
    "typical": "typical_p",
    "nsigma": "top_n_sigma",
    "mirostat_mode": "mirostat",
    "ban_eos_token": "ignore_eos",
    "grammar_string": "grammar",
    "stopping_strings": "stop",
    "dynatemp": "dynamic_temperature",
    "min_temp": "dynatemp_low",
    "max_temp": "dynatemp_high",
}
# Unsupported keys that are harmless: those that are off at 1, and those that have no effect.
_OFF_AT_ONE = re.compile(
    r"guidance_scale|num_beams|length_penalty|encoder_rep\w+|rep_pen_slope|smoothing_curve|n"
)
_NO_EFFECT = re.compile(
    r"name|description|version|add_bos_token|\w+_special_tokens|samplers_priorities"
)
# Their 0 is no limit for the ranges, and off for the target.
_ZERO_IS_MINUS_ONE = ("repeat_last_n", "dry_penalty_last_n", "adaptive_target")
_SWITCHES = (*_ZERO_IS_MINUS_ONE, "do_sample", "dynamic_temperature", "temperature_last")
_WEBUI_ORDER = "penalties dry top_n_sigma temperature top_k top_p typ_p tfs_z min_p xtc"

# Indexed by KoboldCpp's sampler id. 1 is top-a, which we lack; min-p runs with top-p.
_KOBOLD_STAGES: tuple[list[str], ...] = (
    ["top_k"],
    [],
    ["top_p", "min_p"],
    ["tfs_z"],
    ["typ_p"],
    ["temperature"],
    ["penalties"],
)
_KOBOLD_DEFAULT = [6, 0, 1, 3, 4, 2, 5]


def translate_preset(text: str, path: Path) -> tuple[dict[str, Any], list[str]]:
    """The preset's settings, and notices about what was ignored."""
    is_yaml = path.suffix.lower() != ".json"
    table = _load_yaml(text, path) if is_yaml else _load_json(text, path)
    if isinstance(table, dict) and isinstance(table.get("preset"), dict):
        table = table["preset"]  # SillyTavern's master export also holds templates.
    if not isinstance(table, dict):
        raise SettingsError(f"{path} is not a preset: it has no keys, such as temperature.")
    keys = {str(key).lower().replace("-", "_"): value for key, value in table.items()}
    rest = {_RENAMED.get(key, key): value for key, value in keys.items() if value is not None}
    try:
        rest |= {key: _unquoted(key, rest[key]) for key in _SWITCHES if key in rest}
        values = _order(rest, is_yaml) | _temperature(rest) | _bans(rest, path)
        if isinstance(rest.get("dry_sequence_breakers"), str):
            values["dry_sequence_breakers"] = _breakers(rest.pop("dry_sequence_breakers"))
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise SettingsError(f"{path} has a value of the wrong kind: {error}.") from error
    values = _take_settings(rest) | values
    if not values.keys() - {"samplers"}:
        raise SettingsError(
            f"{path} has no sampling settings. It may be a template or a character's card."
        )
    if is_yaml:
        values.setdefault("repeat_last_n", 1024)  # text-generation-webui omits its default, 1024.
    notices = [
        *phrase_warnings(values.get("banned_strings", []), str(path)),
        *_ignored_key_notices(rest, path),
    ]
    return values, notices


def kobold_order(numbers: Sequence[int]) -> list[str]:
    """KoboldCpp's `sampler_order` as our `samplers`."""
    if not all(type(number) is int and 0 <= number < len(_KOBOLD_STAGES) for number in numbers):
        raise SettingsError("sampler_order must be a list of numbers from 0 to 6")
    return ["dry", "top_n_sigma", *(name for n in numbers for name in _KOBOLD_STAGES[n]), "xtc"]


def _load_json(text: str, path: Path) -> Any:
    try:
        return parse_json(text, nan=math.nan)
    except ValueError as error:
        raise SettingsError(f"{path} is not valid JSON: {error}.") from None


def _load_yaml(text: str, path: Path) -> Any:
    import yaml

    _check_yaml_text(text, path)
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            if isinstance(event, yaml.AliasEvent):  # Aliases can expand to gigabytes.
                raise SettingsError(f"{path} uses a YAML alias. Write its value out.")
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_YAML_DEPTH:
                raise SettingsError(f"{path} is nested deeper than {_MAX_YAML_DEPTH}.")
        table = yaml.safe_load(text)
        repr(table)  # Rejects integers too long for an error message to quote.
    except SettingsError:
        raise
    except Exception as error:  # Tag constructors can raise anything.
        cause = " ".join(str(error).split())[:400]
        raise SettingsError(f"{path} is not valid YAML: {cause}.") from error
    return table


def _check_yaml_text(text: str, path: Path) -> None:
    if len(text) > _MAX_YAML_CHARACTERS:
        raise SettingsError(
            f"{path} is longer than the limit of {_MAX_YAML_CHARACTERS:,} characters for YAML."
        )
    # YAML would read a no-break space as part of the key.
    if (found := _ODD_SPACE_AFTER_KEY.search(text)) and (cause := explain_odd_character(found[1])):
        line = text.count("\n", 0, found.start()) + 1
        raise SettingsError(f"{path} is not valid YAML: {cause}, at line {line}.")


def _unquoted(key: str, value: Any) -> Any:
    """`Settings` converts values in quotes too, but these are tested before it sees them."""
    try:
        return json.loads(value.lower()) if isinstance(value, str) else value
    except ValueError:
        raise ValueError(f"{key} is {value[:40]!r}") from None


def _take_settings(rest: dict[str, Any]) -> dict[str, Any]:
    """Removes from `rest`, and returns, the keys that correspond to our settings."""
    # Their negative prompt depends on guidance_scale, and their files must not name code to run.
    names = vars(Settings()).keys() - {"negative_prompt", "future_score"}
    if isinstance(rest.get("logit_bias"), list):  # SillyTavern's is keyed by text, not by ids.
        names.remove("logit_bias")
    values = {name: rest.pop(name) for name in list(rest) if name in names}
    values |= {name: -1 for name in _ZERO_IS_MINUS_ONE if values.get(name) == 0}
    if not values.get("json_schema"):
        values.pop("json_schema", None)
    if not rest.pop("do_sample", True):
        values["top_k"] = 1
    return values


def _order(rest: dict[str, Any], is_yaml: bool) -> dict[str, Any]:
    """The stage order. `samplers` wins over the other order keys, as it does in SillyTavern."""
    own, priority = rest.pop("samplers", None), rest.pop("sampler_priority", None)
    is_last = rest.pop("temperature_last", False if is_yaml else None)
    if rest.get("sampler_order") == _KOBOLD_DEFAULT and (own or priority or is_last is not None):
        del rest["sampler_order"]  # SillyTavern saves it for every backend.
    if not (own or priority) and (numbers := rest.pop("sampler_order", None)):
        return {"samplers": kobold_order(numbers)}
    if not (own or priority) and is_last is None:
        return {}
    given = own or priority or _WEBUI_ORDER
    names = re.findall(r"[\w-]+", given if isinstance(given, str) else " ".join(given))
    named = (stage_named(name.replace("repetition_penalty", "penalties")) for name in names)
    order = [stage for stage in named if stage]
    # An older preset does not list newer stages, but does not mean to turn them off.
    first = [stage for stage in STAGES[:3] if stage not in order]
    order = list(dict.fromkeys([*first, *order, "top_k", "typ_p", "top_p", "min_p", "xtc"]))
    if "temperature" not in order or (is_last and not own):
        order = [stage for stage in order if stage != "temperature"] + ["temperature"]
    return {"samplers": order}


def _temperature(rest: dict[str, Any]) -> dict[str, Any]:
    low, high = rest.pop("dynatemp_low", 1), rest.pop("dynatemp_high", 1)
    if not rest.pop("dynamic_temperature", False):
        return {}
    low, high = float(low), float(high)
    return {"temperature": (low + high) / 2, "dynatemp_range": abs(high - low) / 2}


def _bans(rest: dict[str, Any], path: Path) -> dict[str, Any]:
    lists = [rest.pop(key, "") for key in ("banned_strings", "banned_tokens")]
    texts = (each if isinstance(each, str) else json.dumps(each) for each in lists)
    bans = [parse_phrase_list(text, str(path)) for text in texts]
    values = {
        "banned_strings": [phrase for each in bans for phrase in each.phrases],
        "logit_bias": {token: BAN for each in bans for token in each.token_ids},
    }
    return {name: value for name, value in values.items() if value}


def _breakers(text: str) -> Any:
    """Parses a JSON list in a string. text-generation-webui omits its brackets."""
    try:
        return json.loads(text if text.lstrip().startswith("[") else f"[{text}]")
    except ValueError:
        return text.split(",")


def _ignored_key_notices(rest: dict[str, Any], path: Path) -> list[str]:
    def is_on(key: str, value: Any) -> bool:
        return bool(value) and not (
            _NO_EFFECT.fullmatch(key) or (value == 1 and _OFF_AT_ONE.fullmatch(key))
        )

    overruled = ["sampler_order"] if rest.pop("sampler_order", None) else []
    on = [key for key, value in rest.items() if is_on(key, value)]
    off = [key for key, value in rest.items() if not is_on(key, value)]
    kinds = {"that have no match here": on, "that are off or change nothing": off}
    kinds["that samplers or sampler_priority overrules"] = overruled
    return [
        f"In {path}, left out the keys {kind}: {textwrap.shorten(', '.join(keys), 4000)}."
        for kind, keys in kinds.items()
        if keys
    ]
