"""Fingerprints of models and libraries, independent of their paths and cheap to compute."""

import hashlib
from pathlib import Path

from entropy_sampler.config.options import ADAPTATION, LoadOptions
from entropy_sampler.files.paths import user_path
from entropy_sampler.provision.filenames import parts_of
from entropy_sampler.provision.native import PATCH_FEATURE
from llama_capi import Library

_HEAD_BYTES = 16 << 20  # The metadata and the vocabulary.
_PROBES = 1024
_PROBE_BYTES = 4096


def model_fingerprint(path: Path) -> str:
    """A hash of each part's size, its head, and blocks spread evenly over its weights."""
    digest = hashlib.sha256()
    for name in parts_of(path.name):
        size = path.with_name(name).stat().st_size
        with path.with_name(name).open("rb") as file:
            digest.update(b"%d:%b" % (size, file.read(_HEAD_BYTES)))
            for probe in range(1, _PROBES + 1):
                file.seek(max(0, size * probe // _PROBES - _PROBE_BYTES))
                digest.update(file.read(_PROBE_BYTES))
    return digest.hexdigest()[:32]


def adaptation_fingerprint(options: LoadOptions) -> str:
    """A hash of the LoRA adapters and RoPE overrides, or an empty string if there are none."""
    adapters = [(model_fingerprint(user_path(path)), scale) for path, scale in options.adapters]
    rope = {name: getattr(options, name) for name in ADAPTATION if not name.startswith("lora")}
    changed = [(name, value) for name, value in rope.items() if value != getattr(LoadOptions, name)]
    if not (adapters or changed):
        return ""
    return hashlib.sha256(repr((adapters, changed)).encode()).hexdigest()[:32]


def library_fingerprint(library: Library) -> str:
    """Includes the file's hash, since a build from a source archive may not know its commit."""
    with library.path.open("rb") as file:
        name = f"{library.commit}-{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}"
    # The patch changes only the CPU backend, which is another file.
    return f"{name}-patched" if PATCH_FEATURE in library.features else name
