"""Writes a file so that a reader, or a crash, finds the old one or the new one whole."""

import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import BinaryIO

from entropy_sampler.errors import StorageError

if sys.platform != "win32":
    import fcntl

_DRAFT_SUFFIX = ".sampler-draft"


def check_writable(path: Path) -> None:
    """For a file that the user named, before the work that is to be saved in it."""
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


def copy_aside(path: Path, name_for: Callable[[int], str]) -> Path:
    """Copies the file to `free_name`, and returns that."""
    copy = free_name(path, name_for)
    with path.open("rb") as source, write_atomically(copy, private=True) as file:
        shutil.copyfileobj(source, file)
    shutil.copymode(path, copy)
    return copy


def free_name(path: Path, name_for: Callable[[int], str]) -> Path:
    """The first of `name_for(1)`, `name_for(2)` and so on that is free in the file's folder."""
    names = (path.with_name(name_for(number)) for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


@contextmanager
def write_atomically(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """A new `private` file is for its owner alone. An old one keeps its permissions."""
    path = path.resolve()  # A link stays a link.
    _clear_abandoned_drafts(path.parent)
    draft = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}{_DRAFT_SUFFIX}")
    try:
        with _open_draft(draft, 0o600 if private else 0o666) as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # It renames no open file.
                file.close()
            draft.replace(path)
    except OSError as error:
        error.filename = str(path) if error.errno else None  # A failed write names no file.
        raise
    finally:
        draft.unlink(missing_ok=True)


def _open_draft(draft: Path, mode: int) -> BinaryIO:
    """It is locked while it is open, which tells it from one whose writer was killed."""
    while True:
        file = open(draft, "xb", opener=partial(os.open, mode=mode))  # noqa: SIM115
        if sys.platform != "win32":
            with suppress(OSError):  # Where there are no locks, nothing is cleared either.
                fcntl.flock(file, fcntl.LOCK_EX)
        if draft.exists():  # Another writer may have cleared it just before it was locked.
            return file
        file.close()


def _clear_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(f".*{_DRAFT_SUFFIX}"):
        with suppress(OSError):
            if sys.platform == "win32":
                draft.unlink()  # It fails on an open file.
            elif draft.is_file():
                with draft.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    draft.unlink()
