"""A sweep's configurations: a reference, the user's grid, and equally many for each rival."""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_origin

from entropy_sampler.config.presets import BUILT_IN, build_settings
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import SettingsError

LOOK_AHEAD = "look-ahead"
REFERENCE = "reference"
GRID = "grid"  # The family of grid points that do not look ahead.
MAX_GRID = 1000
DEFAULT_GRID = ("alpha=-0.5,0,0.5,1", "confidence_threshold=0.5,0.9")

# Each rival starts from the preset of its name. These ranges are sampled on a log scale.
RIVALS: Mapping[str, Mapping[str, tuple[float, float]]] = {
    "min-p": {"temperature": (0.7, 3.0), "min_p": (0.025, 0.2)},
    "top-p": {"temperature": (0.7, 1.6), "top_p": (0.6, 0.98)},
    "tail-free": {"temperature": (0.7, 2.5), "tfs_z": (0.7, 0.99)},
    "xtc": {
        "xtc_probability": (0.1, 1.0),
        "temperature": (0.6, 1.4),
        "xtc_threshold": (0.08, 0.3),
        "min_p": (0.03, 0.1),
    },
    "top-h": {"temperature": (0.7, 3.0), "top_h": (0.25, 0.8)},
    "entropix": {"entropix_entropy": (0.5, 6.0), "entropix_varentropy_high": (2.0, 12.0)},
    "xtc-dry": {
        "xtc_probability": (0.1, 1.0),
        "temperature": (0.6, 1.4),
        "xtc_threshold": (0.08, 0.3),
        "dry_multiplier": (0.4, 1.6),
    },
    "asked": {"temperature": (0.6, 1.5), "min_p": (0.04, 0.2)},
}
_ONLY_BY_NAME = ("xtc-dry", "asked")  # Not in `all`, or a resumed run would gain rivals.
_HALTON_BASES = (2, 3, 5, 7)
# These settings work with any sampler, so giving them to only one side would be unfair.
_SHARED_WITH_RIVALS = re.compile(
    r"\w+_penalty|repeat_last_n|dry_\w+|banned_strings|grammar|json_schema|logit_bias|max_tokens"
    r"|stop|ignore_eos"
)

Axes = Mapping[str, Sequence[Any]]


@dataclass(frozen=True, slots=True)
class Configuration:
    family: str
    point: Mapping[str, Any]
    """The swept values that distinguish it within its family."""
    settings: Settings

    @property
    def label(self) -> str:
        return " ".join(f"{name}={show_value(value)}" for name, value in self.point.items())


def show_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def parse_axes(grids: Sequence[str]) -> Axes:
    """From `NAME=A,B,C`, or `NAME=[JSON list]` for values that hold commas."""
    axes: dict[str, list[Any]] = {}
    for grid in grids:
        name, _, listed = grid.partition("=")
        name = name.strip().lstrip("-").lower().replace("-", "_")
        if name == "seed":
            raise SettingsError("seeds are not a grid. --seeds says how many each prompt gets.")
        if name in axes:
            raise SettingsError(f"there are two grids for {name}. Give its values in one.")
        if not (values := _parse_values(name, listed)):
            raise SettingsError(f"--grid takes NAME=A,B,C, not {grid[:80]!r}.")
        axes[name] = list({show_value(value): value for value in values}.values())
    if (size := math.prod(map(len, axes.values()))) > MAX_GRID:
        raise SettingsError(f"the grid has {size:,} configurations; the limit is {MAX_GRID:,}.")
    return axes


def parse_rivals(listed: str) -> list[str]:
    names = [name for text in listed.lower().split(",") if (name := text.strip().replace("_", "-"))]
    if names == ["none"]:
        return []
    if names == ["all"]:
        return [name for name in RIVALS if name not in _ONLY_BY_NAME]
    if unknown := [name for name in names if name not in RIVALS]:
        raise SettingsError(
            f"there is no rival {unknown[0]!r}. Give all, none, or some of: {', '.join(RIVALS)}."
        )
    return [name for name in RIVALS if name in names]


def plan_configurations(base: Settings, axes: Axes, rivals: Sequence[str]) -> list[Configuration]:
    """The reference comes first: plain sampling, with the filters of `base`."""
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    grid = [(point, _settings_at(point, base)) for point in points]
    # Use BUILT_IN directly, since a user's preset could shadow one of these names.
    planned = [Configuration(REFERENCE, {"preset": "plain"}, base.updated(BUILT_IN["plain"]))]
    planned += [Configuration(family_of(settings), point, settings) for point, settings in grid]
    for rival in rivals:
        start = base.updated(BUILT_IN[rival])
        for point, (_, ours) in zip(spread(RIVALS[rival], len(grid)), grid, strict=True):
            shared = {n: v for n, v in vars(ours).items() if _SHARED_WITH_RIVALS.fullmatch(n)}
            swept = {name: value for name, value in shared.items() if value != getattr(base, name)}
            settings = dataclasses.replace(start, **shared).updated(point)
            planned.append(Configuration(rival, point | swept, settings))
    return planned


def family_of(settings: Settings) -> str:
    """A grid may hold alpha -1 or a rival's preset, which must not be credited to look-ahead."""
    return LOOK_AHEAD if settings.looks_ahead else GRID


def spread(ranges: Mapping[str, tuple[float, float]], count: int) -> list[dict[str, float]]:
    """A Halton sequence: evenly spread at any count, and a larger count only adds points."""
    return [
        {
            name: float(f"{low * (high / low) ** _radical_inverse(index, base):.3g}")
            for (name, (low, high)), base in zip(ranges.items(), _HALTON_BASES, strict=False)
        }
        for index in range(1, count + 1)
    ]


def _radical_inverse(index: int, base: int) -> float:
    return (index % base + _radical_inverse(index // base, base)) / base if index else 0.0


def _settings_at(point: Mapping[str, Any], base: Settings) -> Settings:
    changes = dict(point)
    return build_settings(changes.pop("preset", None), changes, base)


def _parse_values(name: str, listed: str) -> list[Any]:
    """Validates the values, and converts them to the setting's type."""
    if listed.lstrip().startswith("["):
        try:
            values = json.loads(listed)
        except (ValueError, RecursionError):
            raise SettingsError(f"the grid for {name} starts with [, but is not JSON.") from None
    else:
        values = [value for text in listed.split(",") if (value := text.strip())]
    if len(values) > MAX_GRID:
        raise SettingsError(f"the grid for {name} has more values than the limit of {MAX_GRID:,}.")
    if None in values:
        raise SettingsError(f"the grid for {name} holds a null. Give values only.")
    if name == "preset":
        for value in values:
            build_settings(str(value), {})
        return [str(value) for value in values]
    checked = [getattr(Settings().updated({name: value}), name) for value in values]
    kinds = {field.name: get_origin(field.type) for field in dataclasses.fields(Settings)}
    return json.loads(json.dumps(checked)) if kinds.get(name) else checked
