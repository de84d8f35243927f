"""Presets: named groups of settings that are built in, in the user's files, or in a GGUF."""

import difflib
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from entropy_sampler.config.foreign_presets import SUFFIXES, translate_preset
from entropy_sampler.config.settings import Settings
from entropy_sampler.config.stages import STAGES_OFF
from entropy_sampler.errors import SettingsError
from entropy_sampler.files.paths import config_folder, user_path
from entropy_sampler.files.reading import read_settings_file
from entropy_sampler.files.toml_text import parse_toml
from entropy_sampler.terminal import notice

FORMAT_VERSION = 2

Preset = Mapping[str, Any]

_DEFAULTS = Settings()
_SUFFIXES = (*SUFFIXES, ".toml")  # If two files share a name, the later suffix wins.
_notice_once = cache(notice)  # A preset is read on every use, but should warn once.


def _defaults_of(names: str) -> dict[str, Any]:
    return {name: getattr(_DEFAULTS, name) for name in names.split()}


_LOOK_AHEAD = _defaults_of(
    "alpha future_score wave_period confidence_threshold entropy_ceiling word_depth depth"
)
_NO_STEERING = _defaults_of(
    "profile_strength contrast_premise negative_prompt contrast_manuscript style divergence"
)
_GUARDS_OFF = _NO_STEERING | {"loop_guard": False, "plain_reasoning": False}
_GUARDS_ON = _NO_STEERING | {"loop_guard": True, "plain_reasoning": True}
_PLAIN = _defaults_of("future_score wave_period") | _GUARDS_OFF
_PLAIN |= {"alpha": -1.0, "confidence_threshold": 1.0}
_STANDARD_SAMPLING = _defaults_of("strategy mirostat adaptive_target")
# Presets for a single method reset whatever else the model or the server turned on.
_NEUTRAL = _defaults_of("samplers go_back") | _STANDARD_SAMPLING
_NEUTRAL |= {name: float(off) for name, off in STAGES_OFF.items() if name != "top_k"}
_BASELINE = {**_PLAIN, **_NEUTRAL, "top_k": 0}
_FRESH_STYLE = (
    "Write in a plain, concrete style, with specific and surprising details. "
    "Avoid clichés, stock phrases and sentimental morals."
)
_STALE_STYLE = "Write flowery, sentimental prose, full of clichés and stock phrases."

BUILT_IN: Mapping[str, Preset] = {
    "default": _LOOK_AHEAD | _STANDARD_SAMPLING | _GUARDS_ON,
    "article": _LOOK_AHEAD
    | _NEUTRAL
    | {"alpha": 0.0, "confidence_threshold": 1.0, "entropy_ceiling": 1.0, "word_depth": 0}
    | _GUARDS_OFF,
    "plain": _PLAIN,
    "wave": _LOOK_AHEAD
    | _STANDARD_SAMPLING
    | _defaults_of("wave_amplitude")
    | {"alpha": -0.5, "wave_period": 40.0, **_GUARDS_ON},
    "prose": _PLAIN
    | _NEUTRAL
    | {"temperature": 0.8, "top_k": 20, "min_p": 0.05, "style": _FRESH_STYLE}
    | {"negative_prompt": _STALE_STYLE, "contrast_negative": 1.5, "contrast_manuscript": False}
    | {"profile_strength": 1.0, "loop_guard": True, "plain_reasoning": True},
    "min-p": _BASELINE | {"min_p": 0.1},
    "top-p": _BASELINE | {"top_p": 0.9},
    "tail-free": _BASELINE | {"top_k": 1000, "tfs_z": 0.95},
    "top-h": _BASELINE | {"top_k": 100, "top_h": 0.4},
    "xtc": _BASELINE | {"min_p": 0.02, "xtc_probability": 0.5, "xtc_threshold": 0.1},
    "xtc-dry": _BASELINE
    | {"min_p": 0.02, "xtc_probability": 0.5, "xtc_threshold": 0.1, "dry_multiplier": 0.8},
    "asked": _BASELINE | {"min_p": 0.1, "style": _FRESH_STYLE},
    "mirostat": _BASELINE | {"mirostat": 2},
    "entropix": _BASELINE | {"strategy": "entropix"},
    "entropix-attention": _BASELINE
    | {"strategy": "entropix-attention", "temperature": 0.666, "top_p": 0.9, "top_k": 27},
}
PER_RUN_SETTINGS = (
    "seed", "max_tokens", "fork_width", "context_shift", "n_keep", "n_cache_reuse",
    "earlier_texts", "reasoning_budget", "direction", "rewrite", "notes", "recall",
)  # fmt: skip

# The GGUF keys under `general.sampling.` whose names differ from ours.
_GGUF_KEYS = {
    "sequence": "samplers",
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
}
_SAME_KEYS = "top_k top_p min_p xtc_probability xtc_threshold mirostat mirostat_tau mirostat_eta"


def build_settings(
    preset: str | os.PathLike[str] | None, changes: Mapping[str, Any], base: Settings = _DEFAULTS
) -> Settings:
    """Applies the preset (a name or a path) to `base`, and then `changes`."""
    return (base if preset is None else base.updated(load_preset(preset))).updated(changes)


def model_defaults(metadata: Callable[[str], str | None]) -> Settings:
    """The default settings, overridden by a GGUF's `general.sampling` metadata."""
    settings = _DEFAULTS
    for key, name in (_GGUF_KEYS | {key: key for key in _SAME_KEYS.split()}).items():
        try:
            if value := metadata(f"general.sampling.{key}"):
                settings = settings.updated({name: value})
        except SettingsError as error:
            notice(f"warning: ignoring the model's general.sampling.{key}: {error}")
    return settings


def load_preset(preset: str | os.PathLike[str]) -> Preset:
    """Loads by name or path. User presets shadow built-in ones, so upgrades cannot replace them."""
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
    """The built-in and user presets. An invalid file is skipped with a warning."""
    presets = dict(BUILT_IN)
    for name, path in _user_files().items():
        try:
            presets[name] = _read(path)
        except SettingsError as error:
            notice(f"warning: {error}")
    return presets


def dump_preset(settings: Settings, description: str, first: Iterable[str] = ()) -> str:
    """TOML with every setting, so that changed defaults cannot alter the preset.

    Per-run settings, such as the seed and the length, are omitted unless they are in `first`.
    """
    import tomli_w

    biases = {str(token): bias for token, bias in settings.logit_bias.items()}
    values = vars(settings) | {"logit_bias": biases}
    names = [*first, *(name for name in values if name not in PER_RUN_SETTINGS)]
    table = {name: values[name] for name in names if name in values}
    return tomli_w.dumps({"version": FORMAT_VERSION, "description": description, **table})


def migrate_settings(stored: Preset, version: int) -> dict[str, Any]:
    """Upgrades settings stored by a preset or a tuning run of that format version.

    Version 1 had no loop guard or steering, so those are off. The scout's keys are obsolete.
    """
    values = {
        name: value for name, value in stored.items() if name not in ("use_scout", "scout_veto")
    }
    return {**_GUARDS_OFF, **values} if version == 1 else values


def presets_folder() -> Path:
    return config_folder() / "presets"


def _user_files() -> dict[str, Path]:
    paths = sorted(presets_folder().glob("*"))
    return {path.stem: path for kind in _SUFFIXES for path in paths if path.suffix.lower() == kind}


def _read(path: Path) -> Preset:
    text = read_settings_file(path)
    if path.suffix.lower() not in SUFFIXES:
        return _validated(_parse_toml_preset(text, path), path)
    values, notices = translate_preset(text, path)
    # In SillyTavern and text-generation-webui, a filter that a preset omits is off.
    preset = _validated({**_NEUTRAL, "top_k": 0, **values}, path)
    for message in notices:
        _notice_once(message)
    return preset


def _validated(values: Preset, path: Path) -> Preset:
    try:
        _DEFAULTS.updated(values)
    except SettingsError as error:
        raise SettingsError(f"in {path}: {error}") from error
    return values


def _parse_toml_preset(text: str, path: Path) -> Preset:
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
