"""Keeps a whole prefix cache across a restart, as a folder with one file for each prefix."""

import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from entropy_sampler.config.options import LoadOptions
from entropy_sampler.engine.prefix_cache import Prefix
from entropy_sampler.engine.scheduler import Engine
from entropy_sampler.errors import StorageError
from entropy_sampler.files.paths import user_path
from entropy_sampler.files.writing import check_writable
from entropy_sampler.runtime.prompt_cache import CacheFiles, DamagedError, UnusableError
from entropy_sampler.terminal import notice, with_progress
from llama_capi import StateError

_FILE_NAME = re.compile(r"[0-9a-f]{32}\.prompt-cache")
_HEADER_BYTES = 1024


def make_cache_folder(name: str) -> Path:
    folder = user_path(name)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise StorageError(f"--prompt-cache takes a folder, and cannot make it: {error}") from error
    check_writable(folder / ".prompt-cache")
    return folder


class PromptCacheFolder:
    """A file's time is that of its last use. Other models' files stay while there is room."""

    def __init__(self, folder: Path, max_bytes: int, engine: Engine, options: LoadOptions) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._target = engine.target
        self._files = CacheFiles(engine, options)
        self._loaded: set[Path] = set()

    def load(self) -> None:
        """Loads the most recently used files that fit in the KV cache."""
        chosen: list[Path] = []
        target = self._target
        cells, windows = target.cache.free_cells, target.context.windows
        count = min(target.prefixes.capacity, windows - 1) if windows else target.prefixes.capacity
        for path in self._sizes():
            with suppress(UnusableError, OSError):
                length = self._files.length(path)
                if length <= cells and len(chosen) < count:
                    chosen.append(path)
                    cells -= length
        for path in with_progress("Reading the prompt cache", chosen[::-1], len(chosen)):
            try:
                self._files.load(path)
                self._loaded.add(path)
            except (UnusableError, OSError) as reason:
                notice(f"warning: the prompt cache {path} is not used: {reason}.")
                if isinstance(reason, DamagedError):
                    with suppress(OSError):
                        path.unlink()

    def save(self) -> None:
        """A failure is only a warning."""
        try:
            self._save()
        except (OSError, StorageError, StateError) as error:
            notice(f"warning: the prompt cache was not saved: {error}")

    def _save(self) -> None:
        wanted: dict[Path, Prefix] = {}
        room = self._max_bytes
        for prefix in self._target.prefixes.worth_saving():
            if (size := self._size(prefix)) <= room:
                wanted[self._path(prefix)], room = prefix, room - size
            elif size > self._max_bytes:
                notice(f"warning: a prompt of {size >> 20:,} MiB exceeds --prompt-cache-size.")
        # Delete first, so that the folder is never over its limit.
        for path, size in self._sizes().items():
            if path not in wanted and (room := room - size) < 0:
                path.unlink(missing_ok=True)
        now, order = time.time(), enumerate(wanted.items())
        for age, (path, prefix) in with_progress("Saving the prompt cache", order, len(wanted)):
            if path not in self._loaded or not path.exists():
                self._files.write(path, prefix)
            os.utime(path, (now, now - age / 1000))

    def _sizes(self) -> dict[Path, int]:
        """Those of our files, the most recently used first."""
        found = []
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):  # Another server may share the folder.
                if _FILE_NAME.fullmatch(path.name):
                    found.append((path.stat(), path))
        found.sort(key=lambda pair: pair[0].st_mtime, reverse=True)
        return {path: status.st_size for status, path in found}

    def _path(self, prefix: Prefix) -> Path:
        digest = hashlib.sha256(self._files.header(prefix) + prefix.tokens.tobytes())
        return self._folder / f"{digest.hexdigest()[:32]}.prompt-cache"

    def _size(self, prefix: Prefix) -> int:
        state = self._target.context.state_size(prefix.sequence.seq_id)
        logits = 0 if prefix.row is None else prefix.row.nbytes
        return _HEADER_BYTES + prefix.tokens.nbytes + logits + state
