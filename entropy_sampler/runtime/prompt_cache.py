"""A file with one prompt's KV state, so that another process can skip its prefill.

Format 1: the magic line, the SHA-256 of the rest, a line of JSON, the prompt's tokens (int32),
its last logits (float32), and libllama's state. libllama trusts that state, so all is checked here.
"""

import hashlib
import json
import os
from pathlib import Path

import numpy as np

from entropy_sampler.config.options import LoadOptions
from entropy_sampler.engine.scheduler import Engine
from entropy_sampler.errors import StorageError
from entropy_sampler.files.writing import check_writable, write_atomically
from entropy_sampler.provision.identity import (
    adaptation_fingerprint,
    library_fingerprint,
    model_fingerprint,
)
from entropy_sampler.runtime.models import uses_gpu
from entropy_sampler.terminal import notice
from llama_capi import StateError

MAGIC = b"entropy-sampler prompt cache\n"
FORMAT_VERSION = 1
_MAX_HEADER_BYTES = 4096
_DIGEST_BYTES = 32


class _UnusableError(Exception):
    """Its message completes "the prompt cache ..."."""


def check_cache_path(path: Path) -> None:
    """Raises unless `path` is a prompt cache, a truncated one, or can be created."""
    check_writable(path)
    if path.exists():
        with path.open("rb") as file:
            if not MAGIC.startswith(file.read(len(MAGIC))):
                raise StorageError(
                    f"{path} is not a prompt cache, so it is left as it is. Give another name."
                )


class PromptCache:
    def __init__(self, path: Path, engine: Engine, options: LoadOptions) -> None:
        self._path = path
        self._engine = engine
        self._saved_tokens: list[int] = []
        model = engine.context.model
        # Each header key's value, and how a mismatch completes "the prompt cache is from ...".
        self._identity = {
            "version": (FORMAT_VERSION, "another release"),
            "model": (model_fingerprint(model.path), "another model"),
            "library": (library_fingerprint(model.library), "another build of libllama"),
            "layout": (list(engine.context.cache_layout), "other cache types or attention"),
            "adaptation": (adaptation_fingerprint(options), "other adapters or RoPE flags"),
            "on_gpu": (uses_gpu(model, options), "another device"),
        }

    def load(self) -> None:
        """Loads the file into the engine's prefix cache, or warns if it cannot be used."""
        try:
            if self._path.exists() and self._path.stat().st_size:
                self._load()
        except _UnusableError as reason:
            notice(f"warning: the prompt cache {self._path} {reason}. It will be rebuilt.")

    def save(self, tokens: list[int]) -> None:
        """Writes the file, if the prefix cache still has this prompt and the file does not."""
        if (
            tokens == self._saved_tokens
            or (found := self._engine.target.prefixes.find(tokens)) is None
        ):
            return
        sequence, row = found
        header = {key: value for key, (value, _) in self._identity.items()}
        parts: list[bytes | bytearray] = [
            json.dumps(header | {"tokens": len(tokens)}).encode() + b"\n",
            np.array(tokens, dtype="<i4").tobytes(),
            row.astype("<f4").tobytes(),
            self._engine.context.save_sequence(sequence.seq_id),
        ]
        digest = hashlib.sha256()
        for part in parts:
            digest.update(part)
        check_cache_path(self._path)
        with write_atomically(self._path, private=True) as file:
            file.writelines([MAGIC, digest.digest(), *parts])
        self._saved_tokens = tokens

    def _load(self) -> None:
        context = self._engine.context
        with self._path.open("rb") as file:
            file.seek(len(MAGIC))
            stated, header = file.read(_DIGEST_BYTES), file.readline(_MAX_HEADER_BYTES)
            count = self._check_header(header)
            body = file.read(os.fstat(file.fileno()).st_size)
        digest = hashlib.sha256(header)
        digest.update(body)
        vocab_size = len(context.model.vocab)
        state = memoryview(body)[4 * (count + vocab_size) :]
        if digest.digest() != stated or not state:
            raise _UnusableError("is damaged")
        tokens = np.frombuffer(body, "<i4", count).tolist()
        row = np.frombuffer(body, "<f4", vocab_size, offset=4 * count)
        sequence = self._engine.target.cache.lease()
        try:
            sequence.restore(tokens, state)
            self._engine.target.prefixes.insert(sequence, row)
        except StateError as error:
            raise _UnusableError(f"does not fit this context ({error})") from error
        finally:
            sequence.release()
        self._saved_tokens = tokens

    def _check_header(self, line: bytes) -> int:
        """Returns the number of tokens."""
        try:
            header = {"adaptation": "", **json.loads(line)}
            for key, (value, origin) in self._identity.items():
                if header[key] != value:
                    raise _UnusableError(f"is from {origin}")
            count = header["tokens"]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise _UnusableError("is damaged") from None
        if type(count) is not int or count < 1:
            raise _UnusableError("is damaged")
        if count > self._engine.capabilities.max_length:
            raise _UnusableError(f"holds {count} tokens, which is more than this context does")
        return count
