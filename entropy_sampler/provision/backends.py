"""Finds which of llama.cpp's backends suit this machine, and which it can compile."""

import ctypes.util
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Literal

from entropy_sampler.provision import machine

Backend = Literal["cpu", "cuda", "metal", "rocm", "vulkan"]

TOOLKITS: dict[Backend, str] = {
    "cuda": "the CUDA toolkit, with nvcc on the PATH",
    "metal": "macOS with Xcode's command line tools",
    "vulkan": "the Vulkan SDK: glslc on the PATH, with Vulkan's and SPIR-V's headers",
}
_CUDA_13_MIN_CAPABILITY = 7.5  # CUDA 13 dropped Maxwell, Pascal and Volta.


def gpu_backends() -> list[Backend]:
    """Those that may work here, best first. Only loading a build shows whether one does."""
    if sys.platform == "darwin":
        return ["metal"] if machine.architecture() == "arm64" else []
    has_vulkan = ctypes.util.find_library("vulkan-1") if sys.platform == "win32" else None
    signs: dict[Backend, object] = {
        "cuda": machine.has_nvidia_gpu(),
        "rocm": shutil.which("hipconfig"),  # The build does not include ROCm's libraries.
        "vulkan": has_vulkan or machine.gpu_vendors(),
    }
    return [backend for backend, sign in signs.items() if sign]


def best_backend() -> Backend:
    """The backend for a native build."""
    return next((backend for backend in gpu_backends() if can_compile(backend)), "cpu")


def can_compile(backend: Backend) -> bool:
    is_too_new = backend == "cuda" and _nvcc_version() > 12 and needs_cuda_12()
    has_compiler = sys.platform != "win32" and machine.find_compiler() is not None
    return has_compiler and has_toolkit(backend) and not is_too_new


def has_toolkit(backend: Backend) -> bool:
    if backend == "metal":
        return sys.platform == "darwin"
    return bool({"cpu": True, "cuda": find_nvcc(), "vulkan": shutil.which("glslc")}.get(backend))


def needs_cuda_12() -> bool:
    return (
        min(machine.nvidia_capabilities(), default=_CUDA_13_MIN_CAPABILITY)
        < _CUDA_13_MIN_CAPABILITY
    )


def find_nvcc() -> str | None:
    default_bin = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")
    return shutil.which(os.environ.get("CUDACXX", "nvcc")) or shutil.which("nvcc", path=default_bin)


def toolkit_folders(backend: Backend) -> list[str]:
    """Where CUDA's libraries are. Not every toolkit's installer tells the system's loader."""
    if backend != "cuda" or not (nvcc := find_nvcc()):
        return []
    toolkit = Path(nvcc).resolve().parents[1]
    return [str(file.parent) for file in sorted(toolkit.glob("lib*/libcudart.so"))]


def build_options(backend: Backend) -> dict[str, str]:
    """CMake options. Metal is always set, since llama.cpp turns it on by default on macOS."""
    options = {"GGML_METAL": "ON" if backend == "metal" else "OFF"}
    if backend == "cuda":
        options |= {"GGML_CUDA": "ON", "CMAKE_CUDA_COMPILER": str(find_nvcc())}
        # CMake's `native` leaves out cards that CUDA_VISIBLE_DEVICES hides during the build.
        if cards := sorted(set(machine.nvidia_capabilities())):
            options["CMAKE_CUDA_ARCHITECTURES"] = ";".join(f"{10 * c:.0f}-real" for c in cards)
    return options | ({"GGML_VULKAN": "ON"} if backend == "vulkan" else {})


def _nvcc_version() -> int:
    """nvcc's major version, or 0 if it is not installed."""
    output = machine.command_output(find_nvcc() or "nvcc", "--version")
    return int(release[1]) if (release := re.search(r"release (\d+)", output)) else 0
