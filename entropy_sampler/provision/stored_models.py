"""Lists the models that were downloaded or converted, and removes them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from entropy_sampler.errors import ModelError
from entropy_sampler.provision.cache import OUR_REF, cache_home, download_cache, read_record
from entropy_sampler.provision.filenames import choose_model, parts_of
from entropy_sampler.provision.models import recorded_path
from entropy_sampler.provision.other_apps import app_models, find_app_model


@dataclass(frozen=True)
class StoredModel:
    name: str
    kind: str
    """`converted`, `downloaded`, or the app that it belongs to."""
    files: tuple[Path, ...]

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in {file.resolve() for file in self.files})


def stored_models() -> list[StoredModel]:
    others = (
        StoredModel(each.name, each.app, tuple(filter(Path.is_file, _parts(each.path))))
        for each in app_models()
    )
    return [*_own_models(), *others]


def find_removable(name: str) -> list[StoredModel]:
    """`name` is one that `stored_models` lists, `owner/repo:QUANT`, or a whole `owner/repo`."""
    repository, colon, quant = name.partition(":")
    starts = tuple(repository.lower() + mark for mark in (":" if colon else ":@"))  # @ a branch.
    found = [model for model in _own_models() if model.name.lower().startswith(starts)]
    by_ending = {model.name.partition(":")[2]: model for model in found}
    if colon:
        chosen = quant and choose_model(list(by_ending), quant, repository)
        found = [by_ending[chosen]] if chosen else []
    if not found and (path := recorded_path(name)):  # It may stand for another repository's file.
        found = [model for model in _own_models() if path in model.files]
    if found:
        return found
    if find_app_model(name):
        raise ModelError(f"{name} belongs to Ollama or LM Studio. Remove it there.")
    raise ModelError(f"{name} is not in the cache. `entropy-sampler models` lists what is.")


def remove(model: StoredModel) -> None:
    """In the Hub's cache a file is a link, and other links may share its blob."""
    blobs = {file.resolve() for file in model.files if file.is_symlink()}
    for file in model.files:
        file.unlink(missing_ok=True)
    in_use = {file.resolve() for file in download_cache().glob("*/snapshots/**/*")}
    for blob in blobs - in_use:
        if blob.is_relative_to(download_cache().resolve()):
            blob.unlink(missing_ok=True)


def _own_models() -> Iterator[StoredModel]:
    for file in sorted(cache_home().glob("models/*/v*/*.gguf")):
        repository = unquote(file.parents[1].name.replace("--", "/", 1))
        yield StoredModel(f"{repository}:{file.stem.rpartition('-')[2]}", "converted", (file,))

    records = cache_home().glob("models/*/*.json")
    recorded = {Path(file) for record in records for file in read_record(record, "files") or ()}
    converted = {path.parent.name.partition("@")[0] for path in cache_home().glob("models/*/v*/")}
    for folder in sorted(download_cache().glob("models--*")):
        name = folder.name.removeprefix("models--")
        for ending, files in _downloads(folder, recorded, name in converted).items():
            yield StoredModel(f"{name.replace('--', '/', 1)}:{ending}", "downloaded", tuple(files))


def _downloads(folder: Path, recorded: set[Path], is_converted: bool) -> dict[str, list[Path]]:
    """Our files of one repository, by model, with the versions that an update has replaced.

    Other programs use the Hub's cache too. Our refs and records say what we fetched.
    """
    refs = sorted(folder.glob(f"refs/{OUR_REF}*"))
    snapshots = [folder / "snapshots" / ref.name.removeprefix(OUR_REF) for ref in refs]
    names = {
        file: file.relative_to(snapshot).as_posix()
        for snapshot in snapshots
        for file in sorted(filter(Path.is_file, snapshot.rglob("*")))
    }
    ours = {name for file, name in names.items() if file in recorded}
    downloads = defaultdict[str, list[Path]](list)
    for file, name in names.items():
        if name in ours:
            downloads[parts_of(name)[0]].append(file)
        elif is_converted and name.endswith(".safetensors") and "/" not in name:
            downloads["safetensors"].append(file)
    return downloads


def _parts(first: Path) -> Iterator[Path]:
    return map(first.with_name, parts_of(first.name))
