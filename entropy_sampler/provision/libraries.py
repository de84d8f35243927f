"""Finds the libllama to use, and installs one if there is none."""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import llama_capi
from entropy_sampler.config.options import LIBRARY_VARIABLE
from entropy_sampler.errors import LibraryError
from entropy_sampler.files.paths import user_path
from entropy_sampler.provision import machine, native
from entropy_sampler.provision.backends import TOOLKITS, Backend, best_backend
from entropy_sampler.provision.cache import cache_home, make_once, read_record, write_record
from entropy_sampler.terminal import notice

PATCH_ADVICE = (
    "`entropy-sampler setup native` builds a faster library than this one. A seed may then give "
    "different output."
)
Kind = Literal["cuda", "native", "prebuilt"]
_FASTEST_FIRST: list[tuple[Kind, Backend]] = [
    ("native", "cuda"), ("cuda", "cpu"), ("native", "metal"), ("native", "vulkan"),
    ("native", "cpu"), ("prebuilt", "cpu"),
]  # fmt: skip


@dataclass(frozen=True)
class FoundLibrary:
    path: Path
    source: Kind | Literal["given", "system"]
    backend: Backend = "cpu"
    """The backend that a native build targets."""

    @property
    def lacks_patch(self) -> bool:
        """Whether it is a native build that `setup native` would make faster."""
        is_for_cpu = self.source == "native" and self.backend == "cpu"
        return is_for_cpu and not self.path.is_relative_to(_prefix("native"))


def open_library(given: str | os.PathLike[str] | None = None) -> llama_capi.Library:
    if (found := find_library(given)) is None:
        found = install_best_library()
        for advice in idle_gpu_advice(load_found(found)):
            notice(advice)
    return load_found(found)


def idle_gpu_advice(library: llama_capi.Library) -> list[str]:
    """Advice for when the machine has a GPU that this library cannot use."""
    if library.has_gpu:
        return []
    if machine.has_nvidia_gpu():
        kind = "native" if best_backend() == "cuda" else "cuda"
        return [f"This library cannot use your NVIDIA GPU. Run `entropy-sampler setup {kind}`."]
    return [
        f"This library cannot use your {vendor} GPU. With {TOOLKITS['vulkan']}, "
        "`entropy-sampler setup native` builds one that can."
        for vendor in sorted(machine.gpu_vendors())
    ]


def load_found(found: FoundLibrary) -> llama_capi.Library:
    try:
        return llama_capi.load_library(found.path)
    except llama_capi.LibraryError as error:
        raise LibraryError(f"{error}. `entropy-sampler setup --force` gets a new one.") from error


def find_library(given: str | os.PathLike[str] | None = None) -> FoundLibrary | None:
    """The given library, else the cache's, else the system's."""
    if given := given or os.environ.get(LIBRARY_VARIABLE):
        file = llama_capi.find_library_file(user_path(given))
        problem = _probe(file) if file else f"there is no libllama at {given}"
        if file is None or problem:
            raise LibraryError(
                f"{problem}. Point --lib or {LIBRARY_VARIABLE} at llama.cpp's libllama, or leave "
                "both out to have one set up."
            )
        return FoundLibrary(file, "given")

    chosen = read_record(_choice_file(), "kind"), read_record(_choice_file(), "backend") or "cpu"
    for kind, backend in sorted(_FASTEST_FIRST, key=lambda build: build != chosen):
        for patched in (_wants_patch(), not _wants_patch()):
            if file := llama_capi.find_library_file(_prefix(kind, patched, backend)):
                return FoundLibrary(file, kind, backend)

    for file in dict.fromkeys(filter(None, map(llama_capi.find_library_file, _system_folders()))):
        if (problem := _probe(file)) is None:
            return FoundLibrary(file, "system")
        notice(f"Skipping a library: {problem}.")
    return None


def best_kinds() -> list[Kind]:
    """The kinds of library that suit this machine, best first."""
    kinds: list[Kind] = ["cuda"] if machine.has_nvidia_gpu() else []
    if sys.platform == "linux" and machine.find_compiler():
        kinds.append("native")
    return [*kinds, "prebuilt"]


def install_best_library(*, force: bool = False, patched: bool = True) -> FoundLibrary:
    *better, last = best_kinds()
    backend = best_backend()
    # For NVIDIA's GPUs, conda-forge's CUDA build is faster than one for Vulkan.
    if backend != "cpu" and machine.find_compiler() and (backend == "cuda" or "cuda" not in better):
        try:
            return install_library("native", force=force, backend=backend)
        except LibraryError as error:
            notice(f"The build for {backend} failed: {error}\nTrying another kind.")
    for kind in better:
        # An old compiler may fail on the patch alone, and the prebuilt library is far slower.
        tries_patch = kind == "native" and patched and native.can_patch()
        for with_patch in (True, False) if tries_patch else (False,):
            try:
                return install_library(kind, force=force, patched=with_patch)
            except LibraryError as error:
                notice(f"Installing the {kind} library failed: {error}\nTrying another kind.")
    return install_library(last, force=force)


def install_library(
    kind: Kind, *, force: bool = False, patched: bool = True, backend: Backend = "cpu"
) -> FoundLibrary:
    """Puts a library of this kind in the cache, unless it is there."""
    prefix = _prefix(kind, patched, backend)

    def make(output: Path, scratch: Path) -> None:
        if kind == "native":
            native.build(output, scratch, patched=patched, backend=backend)
        else:
            from entropy_sampler.provision import prebuilt

            prebuilt.install(prebuilt.package_spec(cuda=kind == "cuda"), output, scratch, prefix)
        if problem := _probe(_library_in(output)):
            raise LibraryError(problem)

    make_once(prefix, make, again=force)
    return FoundLibrary(_library_in(prefix), kind, backend)


def prefer_library(found: FoundLibrary) -> None:
    """Records this library as the one to prefer among those in the cache."""
    write_record(
        _choice_file(), kind=found.source, patched=not found.lacks_patch, backend=found.backend
    )


def _wants_patch() -> bool:
    return read_record(_choice_file(), "patched") is not False


def _prefix(kind: Kind, patched: bool = True, backend: Backend = "cpu") -> Path:
    name = native.folder_name(patched=patched, backend=backend) if kind == "native" else kind
    return cache_home() / "libraries" / name


def _choice_file() -> Path:
    return cache_home() / "libraries" / "choice.json"


def _library_in(prefix: Path) -> Path:
    file = llama_capi.find_library_file(prefix)
    if file is None:
        raise LibraryError(f"{prefix} holds no libllama. Run `entropy-sampler setup --force`.")
    return file


def _system_folders() -> Iterator[Path]:
    for variable in ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "CONDA_PREFIX", "HOMEBREW_PREFIX"):
        folders = map(Path, os.environ.get(variable, "").split(os.pathsep))
        # A relative entry would run code from the current directory.
        yield from (folder for folder in folders if folder.is_absolute())
    yield Path(sys.base_prefix)
    if (server := shutil.which("llama-server")) and Path(server).is_absolute():
        yield from Path(server).resolve().parents[:2]
    yield from map(Path, ("/opt/homebrew", "/home/linuxbrew/.linuxbrew", "/usr/local", "/usr"))
    if triplet := sysconfig.get_config_var("MULTIARCH"):
        yield from (Path("/usr/lib", triplet), Path("/usr/lib", triplet, "llama"))


def child_environment() -> dict[str, str]:
    """The environment for `python -P -m llama_capi...`, so that it imports this binding."""
    search_path = [str(Path(llama_capi.__file__).parents[1]), *filter(None, sys.path)]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(search_path)}


def _probe(file: Path) -> str | None:
    """Why the binding cannot use this file, or None. Probes in a subprocess, as it may crash."""
    probe = subprocess.run(
        [sys.executable, "-P", "-m", "llama_capi", str(file)],
        env=child_environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        check=False,
    )
    if probe.returncode == 0:
        return None
    return probe.stdout.strip() or (
        f"{file} crashed while loading: it is damaged, or built for another processor"
    )
