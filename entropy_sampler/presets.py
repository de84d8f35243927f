"""Named groups of settings."""

from collections.abc import Mapping
from typing import Any

from entropy_sampler.errors import SettingsError
from entropy_sampler.settings import Settings

_DEFAULTS = Settings()
_METHOD_SETTINGS = (
    "alpha",
    "wave_period",
    "confidence_threshold",
    "entropy_ceiling",
    "word_depth",
)
_DEFAULT = {name: getattr(_DEFAULTS, name) for name in _METHOD_SETTINGS}

PRESETS: Mapping[str, Mapping[str, Any]] = {
    "default": _DEFAULT,
    "article": {
        "alpha": 0.0,
        "wave_period": 0.0,
        "confidence_threshold": 1.0,
        "entropy_ceiling": 1.0,
        "word_depth": 0,
        "temperature": 1.0,
        "top_p": 1.0,
        "min_p": 0.0,
    },
    "plain": {"alpha": -1.0, "wave_period": 0.0, "confidence_threshold": 1.0},
    "wave": {**_DEFAULT, "wave_period": 40.0, "wave_amplitude": _DEFAULTS.wave_amplitude},
}


def build_settings(
    preset: str | None, changes: Mapping[str, Any], base: Settings = _DEFAULTS
) -> Settings:
    """`changes` win over the preset, which wins over `base`. None is no change."""
    if preset is not None and preset not in PRESETS:
        raise SettingsError(f"there is no preset {preset!r}. There are: {', '.join(PRESETS)}.")
    named = base if preset is None else base.updated(PRESETS[preset])
    return named.updated(changes)
