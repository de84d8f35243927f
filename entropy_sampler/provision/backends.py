"""Finds the GPU toolkit, if any, with which llama.cpp can be built on this machine."""

import os
import re
import shutil
import sys
from pathlib import Path
from typing import Literal

from entropy_sampler.provision import machine

Backend = Literal["cpu", "cuda", "metal", "vulkan"]

TOOLKITS: dict[Backend, str] = {
    "cuda": "the CUDA toolkit, with nvcc on the PATH",
    "metal": "macOS with Xcode's command line tools",
    "vulkan": "the Vulkan SDK: glslc on the PATH, with Vulkan's and SPIR-V's headers",
}
_CUDA_13_MIN_CAPABILITY = 7.5  # CUDA 13 dropped Maxwell, Pascal and Volta.


def best_backend() -> Backend:
    if has_toolkit("metal"):
        return "metal"
    nvcc = _nvcc_version() if machine.has_nvidia_gpu() else 0
    if nvcc and not (nvcc > 12 and needs_cuda_12()):
        return "cuda"
    return "vulkan" if machine.gpu_vendors() and has_toolkit("vulkan") else "cpu"


def has_toolkit(backend: Backend) -> bool:
    if backend == "metal":
        return sys.platform == "darwin"
    return bool({"cuda": find_nvcc(), "vulkan": shutil.which("glslc")}.get(backend, True))


def needs_cuda_12() -> bool:
    return (
        min(machine.nvidia_capabilities(), default=_CUDA_13_MIN_CAPABILITY)
        < _CUDA_13_MIN_CAPABILITY
    )


def find_nvcc() -> str | None:
    default_bin = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")
    return shutil.which(os.environ.get("CUDACXX", "nvcc")) or shutil.which("nvcc", path=default_bin)


def build_options(backend: Backend) -> dict[str, str]:
    """CMake options. Metal is always set, since llama.cpp turns it on by default on macOS."""
    options = {"GGML_METAL": "ON" if backend == "metal" else "OFF"}
    if backend == "cuda":
        options |= {"GGML_CUDA": "ON", "CMAKE_CUDA_COMPILER": str(find_nvcc())}
    return options | ({"GGML_VULKAN": "ON"} if backend == "vulkan" else {})


def _nvcc_version() -> int:
    """nvcc's major version, or 0 if it is not installed."""
    output = machine.command_output(find_nvcc() or "nvcc", "--version")
    return int(release[1]) if (release := re.search(r"release (\d+)", output)) else 0
