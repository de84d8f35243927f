"""Downloads from the Hugging Face Hub. huggingface_hub handles HF_TOKEN, locks and retries."""

import hashlib
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2
import huggingface_hub
import tenacity
from huggingface_hub import errors

from entropy_sampler.errors import ModelError
from entropy_sampler.provision.cache import (
    cache_home,
    download_cache,
    keep_from_pruning,
    require_space_in,
    storage_errors,
)
from entropy_sampler.terminal import megabytes, notice

_TIMEOUT_SECONDS = 30
_LISTING_ATTEMPTS = 3
_MAX_WAIT_SECONDS = 10


class HubUnavailableError(ModelError):
    """The network or the Hub failed, and may work later."""


class Repository:
    """One commit of a model repository, or its cached files if the Hub is unavailable."""

    def __init__(self, name: str, revision: str | None = None, *, newest: bool = False) -> None:
        """`newest` disables the fallback to the cache."""
        self.name, self._revision, self._newest = name, revision, newest
        self.outage: str | None = None
        """Why the cache is used instead of the Hub, if it is."""
        self.is_hub_busy = False
        self._cache = download_cache()
        self._blobs: dict[str, str | None] = {}
        with self._hub_errors():
            try:
                info = _list_files(name, revision)
            except (httpx2.HTTPError, errors.OfflineModeIsEnabled) as error:
                status = _status(error)
                self.is_hub_busy = _is_transient(status)
                self.files = {
                    path.relative_to(snapshot).as_posix(): 0
                    for snapshot in self._snapshots()
                    for path in snapshot.rglob("*")
                    if path.is_file()
                }
                if newest or not self.files or (status and not self.is_hub_busy):
                    raise
                self.outage = f"answered HTTP {status}" if status else "cannot be reached"
            else:
                self._commit = info.sha
                self.files = {file.rfilename: file.size or 0 for file in info.siblings or ()}
                self._blobs = {f.rfilename: f.blob_id or info.sha for f in info.siblings or ()}

    def fingerprint(self, names: Iterable[str]) -> str:
        """A hash of these files' versions, unaffected by changes to other files."""
        blobs = [(name, self._blobs.get(name)) for name in sorted(names)]
        return hashlib.sha256(repr(blobs).encode()).hexdigest()

    def fetch(self, names: list[str], *, to_convert: int = 0) -> Path:
        """Downloads these files, and returns the folder that their names are relative to.

        It first checks that there is also room for `to_convert` bytes in our own cache.
        """
        if absent := [name for name in names if name not in self.files]:
            advice = "Connect to the network." if self.outage else "Choose another model."
            raise ModelError(f"{absent[0]} of {self.name} is missing. {advice}")
        if self.outage:
            for snapshot in self._snapshots():
                if all((snapshot / name).is_file() for name in names):
                    return snapshot
            raise ModelError(f"the files of {self.name} are from different commits.")
        with self._hub_errors(), storage_errors(self._cache):
            needed = [name for name in names if not self._is_cached(name)]
            size = sum(self.files[name] for name in needed)
            require_space_in({self._cache: size, cache_home(): to_convert})
            if weights := [name for name in needed if name.endswith((".gguf", ".safetensors"))]:
                what = weights[0] if len(weights) == 1 else f"{len(weights)} files"
                more = f", and converting it takes {megabytes(to_convert)}" if to_convert else ""
                sizes = f": {megabytes(size)}{more}" if size else ""  # A mirror may give none.
                notice(f"Downloading {what} of {self.name}{sizes}.")
            for name in names:
                path = huggingface_hub.hf_hub_download(
                    self.name, name, revision=self._commit, cache_dir=self._cache
                )
                keep_from_pruning(Path(path))
        return Path(path).parents[name.count("/")]

    def _is_cached(self, name: str) -> bool:
        path = huggingface_hub.try_to_load_from_cache(self.name, name, self._cache, self._commit)
        return isinstance(path, str)

    def _snapshots(self) -> list[Path]:
        """The newest first."""
        found = self._cache.glob(f"models--{self.name.replace('/', '--')}/snapshots/*")
        usable = (path for path in found if self._revision in (None, path.name))
        return sorted(usable, key=lambda path: path.stat().st_mtime, reverse=True)

    @contextmanager
    def _hub_errors(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as error:
            raise ModelError(
                f"{self.name} is gated. Accept its terms on the Hub, and set HF_TOKEN."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise ModelError(f"{self.name} has no branch or commit {self._revision}.") from error
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            status = _status(error) or 404
            if status in (401, 403, 404):
                raise ModelError(
                    f"{self.name} is neither a path nor a repository that the Hub lets you read "
                    f"(HTTP {status}). Check the name, or set HF_TOKEN if it is private."
                ) from error
            raise HubUnavailableError(
                f"the Hub answered HTTP {status} for {self.name}. Try again later."
            ) from error
        except (httpx2.HTTPError, OSError, RuntimeError, ValueError) as error:
            reason = textwrap.shorten(str(error), 160, placeholder="...") or type(error).__name__
            task = "updating it" if self._newest else "it is not in the cache, and downloading it"
            raise HubUnavailableError(
                f"{self.name}: {task} failed ({reason}). "
                "Check the network and try again, or give a GGUF file in its place."
            ) from error


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _is_transient(status: int | None) -> bool:
    return status is not None and (status in (408, 429) or status >= 500)


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    """Follows Retry-After, up to a limit, since the cache may serve as a fallback."""
    error = state.outcome.exception() if state.outcome else None
    headers = error.response.headers if isinstance(error, errors.HfHubHTTPError) else {}
    if (asked := headers.get("Retry-After", "")).isdecimal():
        return min(float(asked), _MAX_WAIT_SECONDS)
    return tenacity.wait_exponential()(state)


@tenacity.retry(
    # Retry a dropped connection. A failure to connect means that we are offline.
    retry=tenacity.retry_if_exception(lambda error: _is_transient(_status(error)))
    | tenacity.retry_if_exception_type((httpx2.ReadError, httpx2.RemoteProtocolError)),
    stop=tenacity.stop_after_attempt(_LISTING_ATTEMPTS),
    wait=_seconds_to_wait,
    reraise=True,
)
def _list_files(name: str, revision: str | None) -> huggingface_hub.ModelInfo:
    return huggingface_hub.model_info(
        name, revision=revision, files_metadata=True, timeout=_TIMEOUT_SECONDS
    )
