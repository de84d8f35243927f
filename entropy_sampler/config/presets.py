"""Named groups of settings: built in, from the user's files, or suggested by a model."""

import difflib
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from entropy_sampler.config.foreign_presets import SUFFIXES, translate_preset
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import SettingsError
from entropy_sampler.files.paths import config_folder, user_path
from entropy_sampler.files.reading import read_settings_file
from entropy_sampler.files.toml_text import parse_toml
from entropy_sampler.terminal import notice

FORMAT_VERSION = 2

Preset = Mapping[str, Any]

_DEFAULTS = Settings()
_SUFFIXES = (*SUFFIXES, ".toml")  # Of two files with one name, the later kind wins.
_notice_once = cache(notice)  # A preset is read again for each call that names it.


def _defaults_of(names: str) -> dict[str, Any]:
    return {name: getattr(_DEFAULTS, name) for name in names.split()}


_LOOK_AHEAD = _defaults_of("alpha wave_period confidence_threshold entropy_ceiling word_depth")
_UNSTEERED = _defaults_of("profile_strength contrast_premise negative_prompt style divergence")
_UNGUARDED = _UNSTEERED | {"loop_guard": False, "plain_reasoning": False}
_GUARDED = _UNSTEERED | {"loop_guard": True, "plain_reasoning": True}
_PLAIN = {"alpha": -1.0, "wave_period": 0.0, "confidence_threshold": 1.0, **_UNGUARDED}
_OWN_DRAW_OFF = _defaults_of("strategy mirostat adaptive_target")
# A method that stands alone turns off whatever else the model or the server had on.
_ALONE = {"temperature": 1.0, "min_p": 0.0, **_OWN_DRAW_OFF} | _defaults_of(
    "top_p typical_p tfs_z top_h top_n_sigma xtc_probability dynatemp_range samplers go_back "
    "repeat_penalty frequency_penalty presence_penalty dry_multiplier"
)
_RIVAL = {**_PLAIN, **_ALONE, "top_k": 0}
_FRESH_STYLE = (
    "Write in a plain, concrete style, with specific and surprising details. "
    "Avoid clichés, stock phrases and sentimental morals."
)
_STALE_STYLE = "Write flowery, sentimental prose, full of clichés and stock phrases."

BUILT_IN: Mapping[str, Preset] = {
    "default": _LOOK_AHEAD | _OWN_DRAW_OFF | _GUARDED,
    "article": _LOOK_AHEAD
    | _ALONE
    | {"alpha": 0.0, "confidence_threshold": 1.0, "entropy_ceiling": 1.0, "word_depth": 0}
    | _UNGUARDED,
    "plain": _PLAIN,
    "wave": _LOOK_AHEAD
    | _OWN_DRAW_OFF
    | _defaults_of("wave_amplitude")
    | {"wave_period": 40.0, **_GUARDED},
    "prose": _PLAIN
    | _ALONE
    | {"temperature": 0.8, "top_k": 20, "min_p": 0.05, "style": _FRESH_STYLE}
    | {"negative_prompt": _STALE_STYLE, "contrast_negative": 1.5}
    | {"profile_strength": 1.0, "loop_guard": True, "plain_reasoning": True},
    "min-p": _RIVAL | {"min_p": 0.1},
    "top-p": _RIVAL | {"top_p": 0.9},
    "tail-free": _RIVAL | {"top_k": 1000, "tfs_z": 0.95},
    "top-h": _RIVAL | {"top_k": 100, "top_h": 0.4},
    "xtc": _RIVAL | {"min_p": 0.02, "xtc_probability": 0.5, "xtc_threshold": 0.1},
    "xtc-dry": _RIVAL
    | {"min_p": 0.02, "xtc_probability": 0.5, "xtc_threshold": 0.1, "dry_multiplier": 0.8},
    "asked": _RIVAL | {"min_p": 0.1, "style": _FRESH_STYLE},
    "mirostat": _RIVAL | {"mirostat": 2},
    "entropix": _RIVAL | {"strategy": "entropix"},
    "entropix-attention": _RIVAL
    | {"strategy": "entropix-attention", "temperature": 0.666, "top_p": 0.9, "top_k": 27},
}
PER_RUN_SETTINGS = (
    "seed",
    "max_tokens",
    "fork_width",
    "context_shift",
    "n_keep",
    "n_cache_reuse",
    "earlier_texts",
    "reasoning_budget",
)

# GGUF's keys after `general.sampling.`, where they are not our names.
_MODEL_KEYS = {
    "sequence": "samplers",
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
}
_SAME_KEYS = "top_k top_p min_p xtc_probability xtc_threshold mirostat mirostat_tau mirostat_eta"


def build_settings(
    preset: str | os.PathLike[str] | None, changes: Mapping[str, Any], base: Settings = _DEFAULTS
) -> Settings:
    """`changes` win over the preset, a name or a path, which wins over `base`."""
    return (base if preset is None else base.updated(load_preset(preset))).updated(changes)


def model_defaults(metadata: Callable[[str], str | None]) -> Settings:
    """The built-in defaults, under what a GGUF's `general.sampling` keys suggest."""
    settings = _DEFAULTS
    for key, name in (_MODEL_KEYS | {key: key for key in _SAME_KEYS.split()}).items():
        try:
            if value := metadata(f"general.sampling.{key}"):
                settings = settings.updated({name: value})
        except SettingsError as error:
            notice(f"warning: ignoring the model's general.sampling.{key}: {error}")
    return settings


def load_preset(preset: str | os.PathLike[str]) -> Preset:
    """The user's own wins over a built-in one, so that a later release cannot shadow it."""
    if not isinstance(preset, str | os.PathLike):
        raise SettingsError(f"a preset is a name or a path, not {type(preset).__name__}.")
    name = os.fspath(preset)
    if name.lower().endswith(_SUFFIXES) or Path(name).name != name:
        return _read(user_path(name))
    files = _user_files()
    if name in files:
        return _read(files[name])
    if name in BUILT_IN:
        return BUILT_IN[name]
    names = list({**BUILT_IN, **files})
    hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, names, 1))
    raise SettingsError(
        f"there is no preset {name!r}.{hint} There are: {', '.join(names)}. "
        f"Your own go in {presets_folder()}."
    )


def named_presets() -> dict[str, Preset]:
    """All that have a name. A faulty file is left out, with a warning."""
    presets = dict(BUILT_IN)
    for name, path in _user_files().items():
        try:
            presets[name] = _read(path)
        except SettingsError as error:
            notice(f"warning: {error}")
    return presets


def dump_preset(settings: Settings, description: str, first: Iterable[str] = ()) -> str:
    """It names every setting, so that a model's or a later release's defaults cannot change it.

    Those that belong to a run, such as the seed and the length, are left out unless in `first`.
    """
    import tomli_w

    biases = {str(token): bias for token, bias in settings.logit_bias.items()}
    values = vars(settings) | {"logit_bias": biases}
    names = [*first, *(name for name in values if name not in PER_RUN_SETTINGS)]
    table = {name: values[name] for name in names if name in values}
    return tomli_w.dumps({"version": FORMAT_VERSION, "description": description, **table})


def migrate_settings(stored: Preset, version: int) -> dict[str, Any]:
    """Settings as a preset or a tuning run of that format version stored them, for today.

    Version 1 could not name the loop guard or any steering, so those are off. Both versions may
    name the scout, which no longer exists.
    """
    values = {
        name: value for name, value in stored.items() if name not in ("use_scout", "scout_veto")
    }
    return {**_UNGUARDED, **values} if version == 1 else values


def presets_folder() -> Path:
    return config_folder() / "presets"


def _user_files() -> dict[str, Path]:
    paths = sorted(presets_folder().glob("*"))
    return {path.stem: path for kind in _SUFFIXES for path in paths if path.suffix.lower() == kind}


def _read(path: Path) -> Preset:
    text = read_settings_file(path)
    if path.suffix.lower() not in SUFFIXES:
        return _checked(_own_values(text, path), path)
    values, notices = translate_preset(text, path)
    # In those programs a filter is off unless the preset names it.
    preset = _checked({**_ALONE, "top_k": 0, **values}, path)
    for message in notices:
        _notice_once(message)
    return preset


def _checked(values: Preset, path: Path) -> Preset:
    try:
        _DEFAULTS.updated(values)
    except SettingsError as error:
        raise SettingsError(f"in {path}: {error}") from error
    return values


def _own_values(text: str, path: Path) -> Preset:
    values = parse_toml(text, path)
    if not values:
        raise SettingsError(f"{path} is empty. Give it lines such as `alpha = 0.5`.")
    if str(version := values.pop("version", FORMAT_VERSION)) not in ("1", str(FORMAT_VERSION)):
        raise SettingsError(
            f"{path} has format version {version!r}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade entropy-sampler."
        )
    values.pop("description", None)
    return migrate_settings(values, int(version))
