"""Resolves a model's name to a GGUF's path, downloading and converting as needed."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from entropy_sampler.config.options import DEFAULT_MODEL, MODEL_VARIABLE
from entropy_sampler.errors import ModelError
from entropy_sampler.files.paths import user_path
from entropy_sampler.provision.cache import (
    cache_home,
    download_cache,
    keep_from_pruning,
    make_once,
    read_record,
    storage_errors,
    write_record,
)
from entropy_sampler.provision.filenames import (
    CONFIG_FILES,
    choose_model,
    list_ggufs,
    list_models,
    looks_like_companion,
    parts_of,
)
from entropy_sampler.provision.hub_names import HubName, parse_hub_name
from entropy_sampler.provision.other_apps import find_app_model
from entropy_sampler.terminal import notice
from llama_capi.declarations import FILE_TYPES

if TYPE_CHECKING:
    from entropy_sampler.provision.hub import Repository

_DIRECT_QUANTS = ("Q8_0", "F16", "F32")  # libllama makes the others from F16.
_CONVERTED_QUANTS = tuple(dict.fromkeys([*_DIRECT_QUANTS, *FILE_TYPES]))
_CONVERTER_VERSION = 1
_SPACE_PER_16_BIT_BYTE = {"Q8_0": 0.55, "F16": 1.0, "F32": 2.0}
_SPACE_TO_QUANTISE = 1.5  # The F16 file, and the result.
# GGUFs that are a third of the download, and need no conversion.
_READY_MADE = {
    HubName("HuggingFaceTB/SmolLM3-3B", "Q4_K_M"): HubName("ggml-org/SmolLM3-3B-GGUF", "Q4_K_M")
}


def resolve_model(
    model: str | os.PathLike[str] | None = None,
    lib: str | None = None,
    *,
    update: bool = False,
    on_found: Callable[[], None] = lambda: None,
) -> Path:
    """`model` is a GGUF, a folder, `owner/repo`, a Hub URL, or a name from Ollama or LM Studio.

    `lib` is the libllama to quantise with, if needed. `update` checks the Hub for newer files even
    if the model is cached. `on_found` is called once the Hub has confirmed the name.
    """
    name, location, quant = _parse(model)
    path = _as_path(location)
    if path.is_file():
        if quant:
            raise ModelError(f"{location} is a file, so it takes no quantisation. Drop :{quant}.")
        return _from_file(path)
    if location and path.is_dir():
        return _from_folder(path, quant or None, lib)
    hub_name = parse_hub_name(name)
    if not update and (recorded := recorded_path(name)):
        keep_from_pruning(recorded)
        return recorded
    if not (hub_name and update) and (found := find_app_model(name)):
        return _from_file(found)
    if hub_name:
        return _from_hub(hub_name, lib, update, on_found)
    raise ModelError(
        f"there is no model at {name}. Give a GGUF file, a folder of safetensors, owner/repo, or a "
        "name that `entropy-sampler models` lists."
    )


def portable_name(model: str | None) -> str:
    """A name for this model that does not depend on the working folder or the environment."""
    name, location, quant = _parse(model)
    path = _as_path(location)
    return f"{path.absolute()}{f':{quant}' if quant else ''}" if path.exists() else name


def _parse(model: str | os.PathLike[str] | None) -> tuple[str, str, str | None]:
    """The whole name, the location and the quantisation."""
    name = os.fspath(model or os.environ.get(MODEL_VARIABLE) or DEFAULT_MODEL)
    if ":" in name and "://" not in name and not _as_path(name).exists():
        location, quant = name.rsplit(":", 1)
        return name, location, quant
    return name, name, None


def _as_path(name: str) -> Path:
    # Symlinks are not resolved, because the parts of a split GGUF are found by name.
    path = user_path(name)
    try:
        path.exists()
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the model at {name[:200]}: {error}") from error
    return path


def _from_file(path: Path) -> Path:
    if path.suffix == ".safetensors":
        raise ModelError(f"{path} is not a GGUF file. Give its folder to have it converted.")
    parts = [path.with_name(name) for name in parts_of(path.name)]
    if missing := next((part for part in parts if not part.is_file()), None):
        raise ModelError(f"{missing} is missing. A split GGUF needs all its parts in one folder.")
    return parts[0]


def _from_folder(folder: Path, quant: str | None, lib: str | None) -> Path:
    names = [path.name for path in folder.iterdir()]
    if chosen := _choose_gguf(names, quant, str(folder)):
        return _from_file(folder / chosen)
    stamps = [(n, (stat := (folder / n).stat()).st_size, stat.st_mtime_ns) for n in _sources(names)]
    digest = hashlib.sha256(repr((str(folder.resolve()), stamps)).encode()).hexdigest()[:12]
    target = _converted_path(f"local--{folder.resolve().name}-{digest}", quant)
    return _convert(folder, target, quant, str(folder), lib)


def _record_of(name: HubName) -> Path:
    label = quote((name.quant or "default").upper(), safe="")
    return cache_home() / "models" / name.folder / f"{label}.json"


def _from_hub(name: HubName, lib: str | None, update: bool, on_found: Callable[[], None]) -> Path:
    from entropy_sampler.provision.hub import HubUnavailableError, Repository

    ready = _READY_MADE.get(name)
    if ready and not _converted_path(name.folder, name.quant).exists():
        try:
            path = _from_hub(ready, lib, update, on_found)
        except ModelError as error:
            has_source = any(download_cache().glob(f"models--{name.folder}/**/*.safetensors"))
            if isinstance(error, HubUnavailableError) and not has_source:
                raise  # Trying again is cheaper than the larger download.
            notice(f"The ready GGUF cannot be fetched, so the model is converted here: {error}")
        else:
            write_record(_record_of(name), files=[str(path)])
            return path

    repository = Repository(name.repository, name.revision, newest=update)
    on_found()
    try:
        files = _download(repository, name, lib, update)
    except ModelError as error:
        if not repository.outage:
            raise
        raise ModelError(
            f"the Hub {repository.outage}, and what is in the cache will not do: {error}"
        ) from error
    if repository.is_hub_busy:  # Nothing is recorded, so that the next run asks again.
        notice(f"The Hub {repository.outage}, so {files[0].name} is used from the cache.")
    else:
        write_record(_record_of(name), files=[*map(str, files)])
    return files[0]


def recorded_path(name: str) -> Path | None:
    """The file that was fetched for this Hub name, if it is still there."""
    hub_name = parse_hub_name(name)
    files = [Path(file) for file in (hub_name and read_record(_record_of(hub_name), "files")) or ()]
    return files[0] if files and all(file.is_file() for file in files) else None


def _download(repository: "Repository", name: HubName, lib: str | None, update: bool) -> list[Path]:
    from entropy_sampler.provision.checkpoint import Checkpoint

    if chosen := _choose_gguf(list(repository.files), name.quant, repository.name):
        parts = parts_of(chosen)
        folder = repository.fetch(parts)
        return [folder / part for part in parts]

    target = _converted_path(name.folder, name.quant)
    origin, source = target.with_suffix(".json"), repository.fingerprint(_sources(repository.files))
    if target.exists() and (not update or read_record(origin, "source") == source):
        return [target]
    # The small files tell whether the weights are worth downloading.
    small = [file for file in CONFIG_FILES if file in repository.files]
    checkpoint = Checkpoint(repository.fetch(small or ["config.json"]), repository.name)
    size = sum(repository.files.get(file, 0) for file in checkpoint.weight_files)
    growth = _SPACE_PER_16_BIT_BYTE.get(_converted_quant(name.quant), _SPACE_TO_QUANTISE)
    with storage_errors(target.parent):  # By this folder, `models` knows the weights as ours.
        target.parent.mkdir(parents=True, exist_ok=True)
    folder = repository.fetch([*small, *checkpoint.weight_files], to_convert=int(size * growth))
    _convert(folder, target, name.quant, repository.name, lib, again=update)
    write_record(origin, source=source)
    return [target]


def _sources(names: Iterable[str]) -> list[str]:
    """The files that a conversion depends on."""
    return sorted(n for n in names if n.endswith(".safetensors") or n in CONFIG_FILES)


def _choose_gguf(names: list[str], quant: str | None, where: str) -> str | None:
    """The GGUF to use, or None if safetensors are to be converted."""
    ggufs = list_ggufs(names)
    is_named = quant and (looks_like_companion(quant) or quant.lower().endswith(".gguf"))
    if chosen := choose_model(ggufs if is_named else list_models(names), quant, where):
        return chosen
    if any(name.endswith(".safetensors") for name in names):
        if quant is None or quant.upper() in _CONVERTED_QUANTS:
            return None
        raise ModelError(
            f"{where} holds safetensors, which convert to {', '.join(_CONVERTED_QUANTS)} only. "
            f"For {quant}, use a GGUF of this model."
        )
    if ggufs:
        raise ModelError(
            f"{where} has no {quant or 'default'} model. After a colon, give the quantisation "
            f"or the name of one of: {', '.join(ggufs)}"
        )
    raise ModelError(f"{where} holds no GGUF and no safetensors. Use a GGUF of this model.")


def _converted_path(key: str, quant: str | None) -> Path:
    file = f"{key.rpartition('--')[2]}-{_converted_quant(quant)}.gguf"
    return cache_home() / "models" / key / f"v{_CONVERTER_VERSION}" / file


def _converted_quant(quant: str | None) -> str:
    return (quant or _CONVERTED_QUANTS[0]).upper()


def _convert(
    folder: Path, target: Path, quant: str | None, name: str, lib: str | None, again: bool = False
) -> Path:
    def make(output: Path, scratch: Path) -> None:
        from entropy_sampler.provision.checkpoint import Checkpoint
        from entropy_sampler.provision.convert import write_gguf
        from entropy_sampler.provision.libraries import require_library
        from entropy_sampler.provision.quantise import quantise

        checkpoint, wanted = Checkpoint(folder, name), _converted_quant(quant)
        if wanted in _DIRECT_QUANTS:
            write_gguf(checkpoint, output, wanted)
            return
        write_gguf(checkpoint, scratch / "f16.gguf", "F16")
        quantise(require_library(lib).path, scratch / "f16.gguf", output, wanted, name)

    make_once(target, make, again=again)
    return target
