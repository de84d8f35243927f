"""Finds the GPU toolkit, if any, with which llama.cpp can be built on this machine."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

from entropy_sampler.provision import machine

Backend = Literal["cpu", "cuda", "metal", "vulkan"]

TOOLKITS: dict[Backend, str] = {
    "cuda": "the CUDA toolkit, with nvcc on the PATH",
    "metal": "macOS with Xcode's command line tools",
    "vulkan": "the Vulkan SDK: glslc on the PATH, with Vulkan's and SPIR-V's headers",
}
_OLDEST_FOR_CUDA_13 = 7.5  # It dropped Maxwell, Pascal and Volta.


def best_backend() -> Backend:
    if has_toolkit("metal"):
        return "metal"
    if (
        machine.has_nvidia_gpu()
        and _nvcc_version()
        and not (needs_cuda_12() and _nvcc_version() > 12)
    ):
        return "cuda"
    return "vulkan" if machine.gpu_vendors() and has_toolkit("vulkan") else "cpu"


def has_toolkit(backend: Backend) -> bool:
    if backend == "metal":
        return sys.platform == "darwin"
    return bool({"cuda": find_nvcc(), "vulkan": shutil.which("glslc")}.get(backend, True))


def needs_cuda_12() -> bool:
    return min(machine.nvidia_capabilities(), default=_OLDEST_FOR_CUDA_13) < _OLDEST_FOR_CUDA_13


def find_nvcc() -> str | None:
    usual = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")
    return shutil.which(os.environ.get("CUDACXX", "nvcc")) or shutil.which("nvcc", path=usual)


def build_options(backend: Backend) -> dict[str, str]:
    """For CMake. Metal is named either way, since llama.cpp turns it on by itself on macOS."""
    options = {"GGML_METAL": "ON" if backend == "metal" else "OFF"}
    if backend == "cuda":
        options |= {"GGML_CUDA": "ON", "CMAKE_CUDA_COMPILER": str(find_nvcc())}
    return options | ({"GGML_VULKAN": "ON"} if backend == "vulkan" else {})


def _nvcc_version() -> int:
    """Its major version, or 0 if there is none."""
    with suppress(OSError, subprocess.SubprocessError):
        said = (nvcc := find_nvcc()) and subprocess.check_output([nvcc, "--version"], text=True)
        if release := re.search(r"release (\d+)", said or ""):
            return int(release[1])
    return 0
