"""Downloads from the Hugging Face Hub. huggingface_hub handles HF_TOKEN, locks and retries."""

import os
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2
import huggingface_hub
from huggingface_hub import constants, errors

from entropy_sampler.errors import ModelError
from entropy_sampler.provision.cache import HOME_VARIABLE, cache_home, require_space, storage_errors
from entropy_sampler.terminal import notice

_TIMEOUT_SECONDS = 30


class Repository:
    """One commit of a model repository, or what the download cache has of it when offline."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._cache = _download_cache()
        self._local: Path | None = None
        with self._explained():
            try:
                info = huggingface_hub.model_info(
                    name, files_metadata=True, timeout=_TIMEOUT_SECONDS
                )
            except (httpx2.TransportError, errors.OfflineModeIsEnabled):
                self._local = self._newest_snapshot()
                if self._local is None:
                    raise
                present = (path for path in self._local.rglob("*") if path.is_file())
                self.files = {path.relative_to(self._local).as_posix(): 0 for path in present}
            else:
                self._commit = info.sha
                self.files = {file.rfilename: file.size or 0 for file in info.siblings or ()}

    def fetch(self, names: list[str]) -> Path:
        """Downloads these files, and returns the folder that their names are relative to."""
        if absent := [name for name in names if name not in self.files]:
            cure = "Connect to the network." if self._local else "Choose another model."
            raise ModelError(f"{absent[0]} of {self.name} is missing. {cure}")
        if self._local:
            return self._local
        with self._explained(), storage_errors(self._cache):
            needed = [name for name in names if not self._is_cached(name)]
            require_space(self._cache, sum(self.files[name] for name in needed))
            for name in names:
                if name in needed and name.endswith((".gguf", ".safetensors")):
                    size = f" ({self.files[name] / 1e6:,.0f} MB)" if self.files[name] else ""
                    notice(f"Downloading {name} of {self.name}{size}...")
                path = huggingface_hub.hf_hub_download(
                    self.name, name, revision=self._commit, cache_dir=self._cache
                )
        return Path(path).parents[name.count("/")]

    def _is_cached(self, name: str) -> bool:
        path = huggingface_hub.try_to_load_from_cache(self.name, name, self._cache, self._commit)
        return isinstance(path, str)

    def _newest_snapshot(self) -> Path | None:
        snapshots = self._cache.glob(f"models--{self.name.replace('/', '--')}/snapshots/*")
        usable = (path for path in snapshots if any(path.iterdir()))
        return max(usable, key=lambda path: path.stat().st_mtime, default=None)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as error:
            raise ModelError(
                f"{self.name} is gated. Accept its terms on the Hub, and set HF_TOKEN."
            ) from error
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            status = getattr(getattr(error, "response", None), "status_code", 404)
            if status in (401, 403, 404):
                raise ModelError(
                    f"{self.name} is neither a path nor a repository that the Hub lets you read "
                    f"(HTTP {status}). Check the name, or set HF_TOKEN if it is private."
                ) from error
            raise ModelError(
                f"the Hub answered HTTP {status} for {self.name}. Try again later."
            ) from error
        except (httpx2.HTTPError, OSError, RuntimeError, ValueError) as error:
            reason = textwrap.shorten(str(error), 160, placeholder="...") or type(error).__name__
            raise ModelError(
                f"{self.name} is not in the cache, and downloading it failed ({reason}). "
                "Check the network and try again, or give a GGUF file in its place."
            ) from error


def _download_cache() -> Path:
    """Hugging Face's own cache, shared with other tools, unless the user moved only ours."""
    moved_theirs = os.environ.get("HF_HUB_CACHE") or os.environ.get("HF_HOME")
    if os.environ.get(HOME_VARIABLE) and not moved_theirs:
        return cache_home() / "hub"
    return Path(constants.HF_HUB_CACHE)
