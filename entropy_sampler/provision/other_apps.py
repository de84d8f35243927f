"""Finds the models that Ollama and LM Studio have downloaded, so that no second copy is needed."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from entropy_sampler.files.paths import user_path
from entropy_sampler.provision.filenames import choose_model, list_models

_OLLAMA_FOLDERS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
_OLLAMA_HOSTS = ("ollama.com", "registry.ollama.ai")
_OLLAMA_WEIGHTS = "application/vnd.ollama.image.model"
_BAD_FILE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class AppModel:
    app: str
    name: str
    """As `--model` takes it."""
    path: Path


def app_models() -> list[AppModel]:
    return [
        *(AppModel("Ollama", name, path) for name, path in _ollama_models().items()),
        *(
            AppModel("LM Studio", f"{repository}:{name}", folder / name)
            for repository, (folder, names) in _lm_studio_repositories().items()
            for name in names
        ),
    ]


def find_app_model(name: str) -> Path | None:
    """Takes Ollama's `model[:tag]`, or LM Studio's `[owner/]repo[:QUANT]`, in any letter case."""
    location, _, quant = name.partition(":")
    location = location.lower()
    # An owner/repo is also the Hub's name, where it does not mean whichever file there is.
    wanted = quant or ("Q4_K_M" if "/" in location else None)
    for known, path in _ollama_models().items():
        if known.lower() == f"{location}:{quant.lower() or 'latest'}":
            return path
    for repository, (folder, names) in _lm_studio_repositories().items():
        short = folder.name.lower()
        is_meant = location in (repository.lower(), short, short.removesuffix("-gguf"))
        if is_meant and (chosen := choose_model(names, wanted, repository)):
            return folder / chosen
    return None


def _ollama_models() -> dict[str, Path]:
    given = os.environ.get("OLLAMA_MODELS")
    found: dict[str, Path] = {}
    for root in map(user_path, [given] if given else _OLLAMA_FOLDERS):
        for manifest in _files(root, "manifests-v2/*/*/*/*") + _files(root, "manifests/*/*/*/*"):
            host, owner, model, tag = manifest.parts[-4:]
            name = f"{host}/{owner}/{model}:{tag}"
            if host in _OLLAMA_HOSTS:
                name = name.removeprefix(f"{host}/").removeprefix("library/")
            if weights := next(_ollama_weights(root, manifest), None):
                found.setdefault(name, weights)
    return found


def _ollama_weights(root: Path, manifest: Path) -> Iterator[Path]:
    """A manifest has layers, or lists other manifests of which one was pulled."""

    def blob(entry: dict[str, str]) -> Path:
        return root / "blobs" / Path(entry["digest"].replace(":", "-")).name

    with suppress(*_BAD_FILE):
        content = json.loads(manifest.read_bytes())
        for child in content.get("manifests") or ():
            yield from _ollama_weights(root, blob(child))
        for layer in content.get("layers") or ():
            if layer["mediaType"] == _OLLAMA_WEIGHTS and blob(layer).is_file():
                yield blob(layer)


def _lm_studio_repositories() -> dict[str, tuple[Path, list[str]]]:
    """Each `owner/repo`, with its folder and the names of its models."""
    home = user_path("~/.lmstudio")
    with suppress(*_BAD_FILE):
        home = Path(user_path("~/.lmstudio-home-pointer").read_text("utf-8-sig").strip())
    root = home / "models"
    with suppress(*_BAD_FILE):
        root = user_path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"])
    return {
        f"{folder.parent.name}/{folder.name}": (
            folder,
            list_models([file.name for file in _files(folder, "*.gguf")]),
        )
        for folder in _files(root, "*/*")
    }


def _files(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except OSError:  # Another user's folder, such as that of Ollama's service.
        return []
