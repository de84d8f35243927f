"""A file with one prompt's KV state, so that another process can skip its prefill.

Format 2: the magic line, the SHA-256 of the rest, a line of JSON, the prompt's tokens (int32),
its last logits (float32) if `has_logits`, and libllama's state. libllama trusts that state, so all
is checked here. Format 1 lacks the keys `has_logits` and `salt`.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from entropy_sampler.config.options import LoadOptions
from entropy_sampler.engine.prefix_cache import Prefix
from entropy_sampler.engine.scheduler import Engine
from entropy_sampler.errors import StorageError
from entropy_sampler.files.writing import check_writable, write_atomically
from entropy_sampler.provision.identity import (
    adaptation_fingerprint,
    library_fingerprint,
    model_fingerprint,
)
from entropy_sampler.provision.native import COMMIT
from entropy_sampler.runtime.models import uses_gpu
from entropy_sampler.terminal import notice
from llama_capi import StateError

MAGIC = b"entropy-sampler prompt cache\n"
FORMAT_VERSION = 2
_MAX_HEADER_BYTES = 4096
_DIGEST_BYTES = 32
_AS_IN_FORMAT_1 = {"adaptation": "", "salt": "", "has_logits": True}


class UnusableError(Exception):
    """Its message completes "the prompt cache ..."."""


class DamagedError(UnusableError):
    """No engine could use the file."""


def check_cache_path(path: Path) -> None:
    """Raises unless `path` is a prompt cache, a truncated one, or can be created."""
    check_writable(path)
    if path.exists():
        with path.open("rb") as file:
            if not MAGIC.startswith(file.read(len(MAGIC))):
                raise StorageError(
                    f"{path} is not a prompt cache, so it is left as it is. Give another name."
                )


class CacheFiles:
    """Reads and writes the files of one engine."""

    def __init__(self, engine: Engine, options: LoadOptions) -> None:
        self._engine = engine
        model = engine.context.model
        library = _state_format(library_fingerprint(model.library))
        # Each header key's value, and how a mismatch completes "the prompt cache is from ...".
        self._identity = {
            "model": (model_fingerprint(model.path), "another model"),
            "library": (library, "another build of libllama"),
            "layout": (list(engine.context.cache_layout), "other cache types or attention"),
            "adaptation": (adaptation_fingerprint(options), "other adapters or RoPE flags"),
            "on_gpu": (uses_gpu(model, options), "another device"),
        }

    def header(self, prefix: Prefix) -> bytes:
        identity = {key: value for key, (value, _) in self._identity.items()}
        own = {"tokens": len(prefix.tokens), "salt": prefix.salt}
        header = {"version": FORMAT_VERSION, **identity, **own}
        return json.dumps(header | {"has_logits": prefix.row is not None}).encode() + b"\n"

    def write(self, path: Path, prefix: Prefix) -> None:
        parts: list[bytes | bytearray] = [
            self.header(prefix),
            prefix.tokens.astype("<i4").tobytes(),
            b"" if prefix.row is None else prefix.row.astype("<f4").tobytes(),
            self._engine.context.save_sequence(prefix.sequence.seq_id),
        ]
        digest = hashlib.sha256()
        for part in parts:
            digest.update(part)
        with write_atomically(path, private=True) as file:
            file.writelines([MAGIC, digest.digest(), *parts])

    def length(self, path: Path) -> int:
        """How many tokens the file holds. Only its header is read and checked."""
        with path.open("rb") as file:
            return int(self._parse_header(_read_start(file)[1])["tokens"])

    def load(self, path: Path) -> list[int]:
        """Adds the file's prompt to the prefix cache, and returns its tokens."""
        with path.open("rb") as file:
            stated, line = _read_start(file)
            header = self._parse_header(line)
            body = file.read(os.fstat(file.fileno()).st_size)
        digest = hashlib.sha256(line)
        digest.update(body)
        target, count = self._engine.target, header["tokens"]
        logits = len(target.model.vocab) if header["has_logits"] else 0
        state = memoryview(body)[4 * (count + logits) :]
        if digest.digest() != stated or not state:
            raise DamagedError("is damaged")
        tokens: list[int] = np.frombuffer(body, "<i4", count).tolist()
        row = np.frombuffer(body, "<f4", logits, offset=4 * count) if logits else None
        sequence = target.cache.lease()
        try:
            sequence.restore(tokens, state)
            target.prefixes.insert(sequence, row, header["salt"])
        except StateError as error:
            raise UnusableError(f"does not fit this context ({error})") from error
        finally:
            sequence.release()
        return tokens

    def _parse_header(self, line: bytes) -> dict[str, Any]:
        try:
            header = _AS_IN_FORMAT_1 | json.loads(line)
            if header["version"] not in range(1, FORMAT_VERSION + 1):
                raise UnusableError("is from another release")
            header["library"] = _state_format(str(header["library"]))
            for key, (value, origin) in self._identity.items():
                if header[key] != value:
                    raise UnusableError(f"is from {origin}")
            count = header["tokens"]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise DamagedError("is damaged") from None
        if type(count) is not int or count < 1:
            raise DamagedError("is damaged")
        if count > self._engine.capabilities.max_length:
            raise UnusableError(f"holds {count} tokens, which is more than this context does")
        return dict(header)


class PromptCache:
    """One file, which holds the last prompt."""

    def __init__(self, path: Path, engine: Engine, options: LoadOptions) -> None:
        self._path = path
        self._engine = engine
        self._files = CacheFiles(engine, options)
        self._saved_tokens: list[int] = []

    def load(self) -> None:
        """Loads the file into the engine's prefix cache, or warns if it cannot be used."""
        try:
            if self._path.exists() and self._path.stat().st_size:
                self._saved_tokens = self._files.load(self._path)
        except UnusableError as reason:
            notice(f"warning: the prompt cache {self._path} {reason}. It will be rebuilt.")

    def save(self, tokens: list[int]) -> None:
        """Writes the file, if the prefix cache still has this prompt and the file does not."""
        if tokens != self._saved_tokens and (prefix := self._engine.target.prefixes.find(tokens)):
            check_cache_path(self._path)
            self._files.write(self._path, prefix)
            self._saved_tokens = tokens


def _read_start(file: BinaryIO) -> tuple[bytes, bytes]:
    """The digest and the header's line."""
    file.seek(len(MAGIC))
    return file.read(_DIGEST_BYTES), file.readline(_MAX_HEADER_BYTES)


def _state_format(fingerprint: str) -> str:
    """All builds of our pinned commit save states alike. Any other library counts as its own."""
    return COMMIT if fingerprint.startswith(f"{COMMIT}-") else fingerprint
