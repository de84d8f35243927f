"""Writes a run's preset files, without overwriting any that the user has edited."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from entropy_sampler.config.presets import PER_RUN_SETTINGS, build_settings, dump_preset
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import SettingsError
from entropy_sampler.terminal import notice
from entropy_sampler.tuning.exports import write_file
from entropy_sampler.tuning.findings import Findings, Row
from entropy_sampler.tuning.preferences import favourites
from entropy_sampler.tuning.store import Store

RECOMMENDED = "recommended"
PREFERRED = "preferred"
_WRITTEN_FACT = "written presets"


def write_presets(findings: Findings, store: Store) -> dict[str, Path]:
    """Returns each preset's path, by name."""
    rows = {f"best-{row.configuration.family}": row for row in findings.best[1:]}
    if findings.recommended:
        rows[RECOMMENDED] = findings.recommended
    if findings.has_favourites:
        rows[PREFERRED] = favourites(findings, store)[0]
    texts = [_as_preset(findings, row).encode(errors="replace") for row in findings.rows]
    written = store.fact(_WRITTEN_FACT) or _digests_of_unedited(findings, store.folder)
    unedited = {*written, *map(_digest, texts)}
    store.set_fact(_WRITTEN_FACT, sorted(unedited))

    def is_unedited(path: Path) -> bool:
        return not path.exists() or _digest(path.read_bytes()) in unedited

    paths = {}
    for name, row in rows.items():
        usual = store.folder / f"{name}.toml"
        numbered = (usual.with_suffix(f".{number}.toml") for number in count(1))
        paths[name] = usual if is_unedited(usual) else next(filter(is_unedited, numbered))
        write_file(paths[name], [_as_preset(findings, row)])
        if paths[name] != usual:
            notice(f"{usual} was edited, so it is kept. This run's preset is {paths[name]}.")
    for pattern in ("best-*.toml", f"{RECOMMENDED}.toml"):
        for path in store.folder.glob(pattern):
            if path.name.partition(".")[0] not in rows and is_unedited(path):
                path.unlink()
    return paths


def _digests_of_unedited(findings: Findings, folder: Path) -> list[str]:
    """For a run that stored none: the files that have a row's settings, and no comment."""
    expected, digests = [_preset_settings(row) for row in findings.rows], []
    for path in folder.glob("*.toml"):
        with suppress(SettingsError):
            data = path.read_bytes()
            if b"#" not in data and build_settings(path, {}) in expected:
                digests.append(_digest(data))
    return digests


def _preset_settings(row: Row) -> Settings:
    """What the row's preset loads as."""
    chosen, defaults = row.configuration, vars(Settings())
    left_out = (name for name in PER_RUN_SETTINGS if name not in chosen.point)
    return replace(chosen.settings, **{name: defaults[name] for name in left_out})


def _as_preset(findings: Findings, row: Row) -> str:
    chosen = row.configuration
    description = f"Tuned for {findings.generated_by}: {chosen.family}, {chosen.label}"
    return dump_preset(chosen.settings, description, first=chosen.point)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
