"""Atomic file writes: a reader or a crash sees the old file or the new one, never a part."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import BinaryIO

from entropy_sampler.errors import StorageError

_TEMPORARY_SUFFIX = ".sampler-draft"


def check_writable(path: Path) -> None:
    """Raises if `path` cannot be written. Call it before long work whose result goes there."""
    try:
        folder = path.resolve().parent
        if path.exists() and not path.is_file():
            raise StorageError(f"{path} is not a regular file. Give another name.")
        if not folder.is_dir():
            raise StorageError(f"cannot write {path}: there is no folder {folder}.")
        if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
            raise StorageError(f"cannot write {path}: permission denied.")
    except (OSError, ValueError, RuntimeError) as error:
        raise StorageError(f"cannot write {str(path)[:200]}: {error}") from error


def back_up(path: Path, name_for: Callable[[int], str]) -> Path:
    """Backs the file up under `free_name`, and returns the copy's path."""
    copy = free_name(path, name_for)
    with path.open("rb") as source, write_atomically(copy, private=True) as file:
        shutil.copyfileobj(source, file)
    shutil.copymode(path, copy)
    return copy


def free_name(path: Path, name_for: Callable[[int], str]) -> Path:
    """The first of `name_for(1)`, `name_for(2)`, ... that is unused in the file's folder."""
    names = (path.with_name(name_for(number)) for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


@contextmanager
def write_atomically(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """`private` makes a new file readable by its owner only. An existing file keeps its mode."""
    path = path.resolve()  # Write through a symlink instead of replacing it.
    for other in path.parent.glob(f".*{_TEMPORARY_SUFFIX}"):
        with suppress(OSError), _lock_then_delete(other):  # Deletes what a killed process left.
            pass
    temporary = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}{_TEMPORARY_SUFFIX}")
    try:
        with _lock_then_delete(temporary):
            opener = partial(os.open, mode=0o600 if private else 0o666)
            with open(temporary, "xb", opener=opener) as file:
                if path.exists():
                    shutil.copymode(path, temporary)
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
    except OSError as error:
        error.filename = str(path) if error.errno else None  # A failed write names no file.
        raise


@contextmanager
def _lock_then_delete(temporary: Path) -> Iterator[None]:
    """Locks a temporary file and deletes it afterwards. Raises if it is already locked."""
    from filelock import FileLock

    lock = temporary.with_name(f"{temporary.name}.lock")
    with FileLock(lock, blocking=False):
        try:
            yield
        finally:
            temporary.unlink(missing_ok=True)
            with suppress(OSError):  # Windows removes it on release.
                lock.unlink()
