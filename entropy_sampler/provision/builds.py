"""The builds of libllama that can be put in the cache, and the choice among them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import llama_capi
from entropy_sampler.errors import LibraryError
from entropy_sampler.provision import machine, native
from entropy_sampler.provision.backends import Backend, can_compile, gpu_backends, needs_cuda_12
from entropy_sampler.provision.cache import cache_home, make_once, read_fields, write_record
from entropy_sampler.provision.probe import library_problem
from entropy_sampler.terminal import notice

Kind = Literal["cuda", "native", "prebuilt"]
_GPU_BACKENDS: tuple[Backend, ...] = ("cuda", "rocm", "metal", "vulkan")


class _NoGpuError(LibraryError):
    """The build works and finds no GPU, so another for the same backend would find none either."""


@dataclass(frozen=True)
class Build:
    origin: Literal["native", "release", "conda-forge"]
    backend: Backend = "cpu"
    patched: bool = False

    def __str__(self) -> str:
        return f"the {self.origin} build for {self.backend}"

    @property
    def kind(self) -> Kind:
        """Its name in `setup` and `doctor`."""
        if self.origin == "native":
            return "native"
        return "cuda" if self.backend == "cuda" else "prebuilt"

    @property
    def lacks_patch(self) -> bool:
        """Whether it is a native build that `setup native` would make faster."""
        return self == Build("native") and native.can_patch()

    @property
    def prefix(self) -> Path:
        name: str = self.kind
        if self.origin == "native":
            name = native.folder_name(patched=self.patched, backend=self.backend)
        elif self.origin == "release":
            version = "12" if self.backend == "cuda" and needs_cuda_12() else ""
            name = f"{native.RELEASE_TAG}-{machine.architecture()}-{self.backend}{version}"
        return cache_home() / "libraries" / name

    @property
    def file(self) -> Path | None:
        """Its libllama, if it is installed."""
        return llama_capi.find_library_file(self.prefix)

    def install(self, *, force: bool = False, needs_gpu: bool = False) -> None:
        """With `needs_gpu`, a new build that finds no GPU is not kept."""
        if needs_gpu and not force and (file := self.file):
            _require_gpu(file)
        make_once(self.prefix, partial(self._make, needs_gpu), again=force)

    def _make(self, needs_gpu: bool, output: Path, scratch: Path) -> None:
        if self.origin == "native":
            native.build(output, scratch, patched=self.patched, backend=self.backend)
        elif self.origin == "release":
            from entropy_sampler.provision import releases

            releases.install(self.backend, output)
        else:
            from entropy_sampler.provision import conda_forge

            spec = conda_forge.package_spec(cuda=self.backend == "cuda")
            conda_forge.install(spec, output, scratch, self.prefix)
        if (file := llama_capi.find_library_file(output)) is None:
            raise LibraryError(f"{self} holds no libllama.")
        if problem := library_problem(file):
            raise LibraryError(problem)
        if needs_gpu:
            _require_gpu(file)


def _require_gpu(file: Path) -> None:
    if problem := library_problem(file, needs_gpu=True):
        raise _NoGpuError(f"{problem}.")


def native_build(backend: Backend = "cpu", *, patched: bool = True) -> Build:
    return Build("native", backend, patched and backend == "cpu" and native.can_patch())


def prebuilt_builds(backend: Backend) -> list[Build]:
    """The builds that need no compiler, best first."""
    fallback = [] if backend in ("rocm", "vulkan") else [Build("conda-forge", backend)]
    return [Build("release", backend), *fallback]


def cached_build() -> Build | None:
    """The build that `setup` last chose, or else the fastest that is installed."""
    kind, backend, patched = map(read_fields(_choice_file()).get, ("kind", "backend", "patched"))

    def rank(build: Build) -> tuple[bool, ...]:
        has_no_card = build.backend == "cuda" and not machine.has_nvidia_gpu()
        is_other = build.kind != kind
        return is_other, build.backend != backend, has_no_card, build.lacks_patch is patched

    builds = [b for each in _GPU_BACKENDS for b in (Build("native", each), Build("release", each))]
    builds += [Build("conda-forge", "cuda"), native_build(), Build("native")]
    builds += prebuilt_builds("cpu")
    return min((build for build in builds if build.file), key=rank, default=None)


def prefer_build(build: Build, *, is_named: bool) -> None:
    """Records the choice for `cached_build`. `is_named` is whether the user made it."""
    choice = {"kind": build.kind, "backend": build.backend, "patched": not build.lacks_patch}
    write_record(_choice_file(), is_named=is_named, **choice)


def is_choice_named() -> bool:
    return bool(read_fields(_choice_file()).get("is_named"))


def install_best_build(*, force: bool = False, patched: bool = True) -> Build:
    """A build for a GPU if one works, and otherwise the fastest for the CPU."""
    for backend in gpu_backends():
        release, *fallback = prebuilt_builds(backend)
        compiled = [native_build(backend)] if can_compile(backend) else []
        try:
            return install_first([release, *compiled, *fallback], force=force, needs_gpu=True)
        except LibraryError as error:
            notice(f"warning: {backend} is not used: {error}")

    release, fallback_build = prebuilt_builds("cpu")
    if not can_compile("cpu"):
        return install_first([release, fallback_build], force=force)
    # Only the patch makes a native build faster. An old compiler may fail on the patch alone.
    fastest = [native_build()] if patched and native.can_patch() else []
    return install_first([*fastest, release, Build("native"), fallback_build], force=force)


def install_first(
    builds: Iterable[Build], *, force: bool = False, needs_gpu: bool = False
) -> Build:
    """The first of them that can be installed."""
    *others, last = builds
    for build in others:
        try:
            build.install(force=force, needs_gpu=needs_gpu)
            return build
        except _NoGpuError:
            raise
        except LibraryError as error:
            notice(f"Installing {build} failed: {error}\nTrying another build.")
    last.install(force=force, needs_gpu=needs_gpu)
    return last


def _choice_file() -> Path:
    return cache_home() / "libraries" / "choice.json"
