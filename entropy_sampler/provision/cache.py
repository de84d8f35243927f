"""The cache folder. Entries are made atomically, so one under its final name is complete."""

import errno
import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from entropy_sampler.errors import StorageError
from entropy_sampler.files.paths import user_path
from entropy_sampler.files.writing import write_atomically
from entropy_sampler.terminal import megabytes, notice

HOME_VARIABLE = "ENTROPY_SAMPLER_HOME"
OUR_REF = "entropy-sampler-"
_RECORD_VERSION = 1
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cache_home() -> Path:
    if home := os.environ.get(HOME_VARIABLE):
        return user_path(home)
    import platformdirs

    return platformdirs.user_cache_path("entropy-sampler", appauthor=False)


def download_cache() -> Path:
    """Hugging Face's shared cache, unless the user relocated our cache and not that one."""
    from huggingface_hub.constants import HF_HUB_CACHE

    is_hf_cache_set = os.environ.get("HF_HUB_CACHE") or os.environ.get("HF_HOME")
    if os.environ.get(HOME_VARIABLE) and not is_hf_cache_set:
        return cache_home() / "hub"
    return Path(HF_HUB_CACHE)


def make_once(target: Path, make: Callable[[Path, Path], None], *, again: bool = False) -> None:
    """Unless `target` exists, calls `make(output, scratch)` and renames `output` to `target`.

    A second process waits for the first and uses its result. Leftovers of a killed process are
    removed. `again` replaces an existing target, once the new one is complete.
    """
    if target.exists() and not again:
        return
    with storage_errors(target.parent), _locked(target):
        if target.exists() and not again:
            return
        scratch = target.with_name(f".{target.name}.partial")
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            output = scratch / "draft"
            make(output, scratch)
            _flush(output)
            if target.is_dir():  # A rename cannot replace a folder.
                target.rename(scratch / "replaced")
            output.replace(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def keep_from_pruning(file: Path) -> None:
    """Adds a ref for the file's commit in Hugging Face's cache, so that pruning keeps it."""
    snapshot = next((each for each in file.parents if each.parent.name == "snapshots"), None)
    if snapshot and snapshot.parent.parent.name.startswith("models--"):
        ref = snapshot.parent.with_name("refs") / f"{OUR_REF}{snapshot.name}"
        with suppress(OSError):  # A shared cache may be read-only.
            if not ref.exists():
                ref.parent.mkdir(exist_ok=True)
                with write_atomically(ref) as written:
                    written.write(snapshot.name.encode())


def require_space(folder: Path, size: int) -> None:
    require_space_in({folder: size})


def require_space_in(sizes: Mapping[Path, int]) -> None:
    """Adds up the needs of folders that are on the same disk."""
    by_disk = Counter[int]()
    for folder, size in sizes.items():
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        by_disk[disk := existing.stat().st_dev] += size
        if (free := shutil.disk_usage(existing).free) < by_disk[disk]:
            detail = f"{megabytes(by_disk[disk])} are needed and {megabytes(free)} are free"
            raise disk_full(folder, detail)


def disk_full(folder: Path, detail: str) -> StorageError:
    return StorageError(
        f"not enough disk space in {folder}: {detail}. "
        f"Free some, or set {HOME_VARIABLE} to a folder on another disk."
    )


@contextmanager
def storage_errors(folder: Path) -> Iterator[None]:
    """Turns a full or unwritable disk into a StorageError. Other errors pass through."""
    try:
        yield
    except OSError as error:
        # NumPy reports a short write without an errno.
        if error.errno in _OUT_OF_SPACE or "requested and" in str(error):
            raise disk_full(folder, "a write failed") from error
        if error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            raise StorageError(
                f"cannot use {error.filename or folder}: {error.strerror}. "
                f"Fix that, or set {HOME_VARIABLE} to a folder that you can write to."
            ) from error
        raise


def read_fields(path: Path) -> dict[str, Any]:
    """What `write_record` stored, or nothing if the record is missing or damaged."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        return record if record["version"] == _RECORD_VERSION else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def read_record(path: Path, key: str) -> Any:
    return read_fields(path).get(key)


def write_record(path: Path, **values: object) -> None:
    with storage_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as file:
            file.write(json.dumps({"version": _RECORD_VERSION, **values}).encode())


def _locked(target: Path) -> AbstractContextManager[object]:
    from filelock import FileLock, Timeout

    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        notice(f"Waiting for another process that is making {target}...")
        return lock.acquire()


def _flush(output: Path) -> None:
    """Syncs to disk before the rename, so that a power cut cannot leave an incomplete entry."""
    if output.is_file():
        with output.open("r+b") as file:
            os.fsync(file.fileno())
    elif hasattr(os, "sync"):
        os.sync()
