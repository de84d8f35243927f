"""Finds the libllama to use, and installs one if there is none."""

import os
import shutil
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llama_capi
from entropy_sampler.config.options import LIBRARY_VARIABLE
from entropy_sampler.errors import EntropySamplerError, LibraryError
from entropy_sampler.files.paths import user_path
from entropy_sampler.provision import builds, machine
from entropy_sampler.provision.builds import Build
from entropy_sampler.provision.probe import library_problem
from entropy_sampler.terminal import notice

PATCH_ADVICE = (
    "`entropy-sampler setup native` builds a faster library than this one. A seed may then give "
    "different output."
)
_installing = threading.Lock()
_notice_once = cache(notice)


@dataclass(frozen=True)
class FoundLibrary:
    path: Path
    source: str
    """`given`, `system`, or the kind of a build in the cache."""
    build: Build | None = None


def open_library(given: str | os.PathLike[str] | None = None) -> llama_capi.Library:
    """Says why, if the library leaves an NVIDIA GPU or the GPU that it was built for idle."""
    found = require_library(given)
    library = load_found(found)
    is_for_gpu = found.build is not None and found.build.backend != "cpu"
    is_chosen = found.source == "given" or builds.is_choice_named()
    if not library.has_gpu and (is_for_gpu or (not is_chosen and machine.has_nvidia_gpu())):
        _notice_once(f"warning: {idle_gpu_advice(library, found)}")
    return library


def require_library(given: str | os.PathLike[str] | None = None) -> FoundLibrary:
    """Installs a library if there is none."""
    while not _installing.acquire(timeout=0.2):  # On Windows, Ctrl-C cannot end a longer wait.
        pass
    try:
        return find_library(given) or _found(builds.install_best_build())
    finally:
        _installing.release()


def start_installing() -> None:
    """Calls `require_library` in the background. A later call waits, and reports any failure."""

    def install() -> None:
        with suppress(EntropySamplerError, OSError):
            require_library()

    threading.Thread(target=install, daemon=True).start()


def idle_gpu_advice(library: llama_capi.Library, found: FoundLibrary) -> str | None:
    """Why a library that has no GPU runs on the CPU, if this machine has one."""
    if library.gpu_error or (found.build and found.build.backend != "cpu"):
        return (
            f"the GPU is not used, since {library.gpu_error or 'the library finds none'}. Check "
            "its driver, or run `entropy-sampler setup` for a build that suits this machine."
        )
    if machine.has_nvidia_gpu():
        return "this library is not built for your NVIDIA GPU. Run `entropy-sampler setup`."
    if vendors := sorted(machine.gpu_vendors()):
        return (
            f"this library is not built for your {' or '.join(vendors)} GPU. "
            "`entropy-sampler setup prebuilt --backend vulkan` gets one that is."
        )
    return None


def load_found(found: FoundLibrary) -> llama_capi.Library:
    try:
        return llama_capi.load_library(found.path)
    except llama_capi.LibraryError as error:
        raise LibraryError(f"{error}. `entropy-sampler setup --force` gets a new one.") from error


def find_library(given: str | os.PathLike[str] | None = None) -> FoundLibrary | None:
    """The given library, else the cache's, else the system's."""
    if given := given or os.environ.get(LIBRARY_VARIABLE):
        file = llama_capi.find_library_file(user_path(given))
        problem = library_problem(file) if file else f"there is no libllama at {given}"
        if file is None or problem:
            raise LibraryError(
                f"{problem}. Point --lib or {LIBRARY_VARIABLE} at llama.cpp's libllama, or leave "
                "both out to have one set up."
            )
        return FoundLibrary(file, "given")
    if build := builds.cached_build():
        return _found(build)
    for file in dict.fromkeys(filter(None, map(llama_capi.find_library_file, _system_folders()))):
        if (problem := library_problem(file)) is None:
            return FoundLibrary(file, "system")
        _notice_once(f"Skipping a library: {problem}.")
    return None


def _found(build: Build) -> FoundLibrary:
    if (file := build.file) is None:
        raise LibraryError(
            f"{build.prefix} holds no libllama. Run `entropy-sampler setup --force`."
        )
    return FoundLibrary(file, build.kind, build)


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
