"""Facts about this machine."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

_GPU_VENDORS = {"0x1002": "AMD", "0x8086": "Intel", "0x10de": "NVIDIA"}

_DEVICES = Path("/sys/devices")
_M_ARENA_MAX = -8  # From malloc.h.
_MALLOC_ARENAS = 2


@cache
def usable_cores() -> int:
    """The physical cores, or fewer if the affinity mask or the container's quota says so.

    ggml's threads spin while they wait for each other, so one too many costs a great deal.
    """
    import loky

    return int(loky.cpu_count(only_physical_cores=True))


@cache
def performance_cores() -> int:
    """`usable_cores` without efficiency cores, which would hold up ggml's other threads."""
    count = 0
    if sys.platform == "darwin":
        count = int(command_output("/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu") or 0)
    elif sys.platform == "linux":
        # Only Intel's hybrid processors have this file, with a list such as 0-7,16.
        spans = re.findall(r"(\d+)(?:-(\d+))?", _read(_DEVICES / "cpu_core/cpus"))
        cpus = {cpu for low, high in spans for cpu in range(int(low), int(high or low) + 1)}
        folders = (_DEVICES / f"system/cpu/cpu{cpu}" for cpu in cpus & os.sched_getaffinity(0))
        count = len({_read(folder / "topology/thread_siblings_list") for folder in folders} - {""})
    return min(count or usable_cores(), usable_cores())


def processor_name() -> str:
    if sys.platform == "darwin":
        return command_output("/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string")
    name = _cpuinfo("model name") or platform.processor() or platform.machine()
    family, model = _cpuinfo("cpu family"), _cpuinfo("model")
    return f"{name} (family {family}, model {model})" if family else name


def processor_flags() -> set[str]:
    """The instruction sets that Linux reports; empty elsewhere."""
    return set((_cpuinfo("flags") or _cpuinfo("Features")).split())


def find_compiler() -> str | None:
    names = [os.environ["CXX"].split()[0]] if os.environ.get("CXX", "").strip() else None
    return next(filter(None, map(shutil.which, names or ["c++", "g++", "clang++"])), None)


def architecture() -> str:
    """Such as x64 or arm64, which are the names in llama.cpp's releases."""
    name = platform.machine().lower()
    return {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64"}.get(name, name)


def has_nvidia_gpu() -> bool:
    return _nvidia_smi("-L").startswith("GPU")


def driver_cuda_version() -> tuple[int, ...]:
    """The newest CUDA that NVIDIA's driver supports, such as (12, 8). Empty if it is unknown."""
    found = re.search(r"CUDA (?:UMD )?Version\s*:\s*(\d+)\.(\d+)", _nvidia_smi())
    return tuple(map(int, found.groups())) if found else ()


def nvidia_capabilities() -> list[float]:
    """Each NVIDIA GPU's compute capability, such as 6.1 for Pascal."""
    output = _nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader")
    return [float(line) for line in re.findall(r"^\d+\.\d+", output, re.MULTILINE)]


def gpu_vendors() -> set[str]:
    """The vendors of the GPUs that have a Linux render node; empty elsewhere."""
    files = Path("/sys/class/drm").glob("renderD*/device/vendor")
    return {_GPU_VENDORS[code] for code in map(_read, files) if code in _GPU_VENDORS}


@cache
def _nvidia_smi(*arguments: str) -> str:
    return command_output("nvidia-smi", *arguments)


def _cpuinfo(key: str) -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        name, _, value = line.partition(":")
        if name.strip() == key:
            return value.strip()
    return ""


def command_output(program: str, *arguments: str) -> str:
    """The program's standard output, or an empty string if it is missing or fails."""
    with suppress(OSError, subprocess.SubprocessError):
        if path := shutil.which(program):
            return subprocess.check_output(
                [path, *arguments], stderr=subprocess.DEVNULL, timeout=20, errors="replace"
            ).strip()
    return ""


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def limit_malloc_arenas() -> None:
    """Caps glibc's per-thread malloc arenas, each of which holds on to its peak memory."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, _MALLOC_ARENAS)
