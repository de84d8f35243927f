"""Writes a file so that a reader, or a crash, finds the old one or the new one whole."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from entropy_sampler.errors import StorageError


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


@contextmanager
def write_atomically(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """A new `private` file is for its owner alone. An old one keeps its permissions."""
    path = path.resolve()  # A link stays a link.
    draft = path.with_name(f".{path.name[:50]}.{os.getpid()}")
    try:
        with open(draft, "wb", opener=partial(os.open, mode=0o600 if private else 0o666)) as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
