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

_M_ARENA_MAX = -8  # From malloc.h.
_MALLOC_ARENAS = 2


@cache
def usable_cores() -> int:
    """The physical cores, or fewer if the affinity mask or the container's quota says so.

    ggml's threads spin while they wait for each other, so one too many costs a great deal.
    """
    import loky

    return int(loky.cpu_count(only_physical_cores=True))


def processor_name() -> str:
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string")
    name = _cpuinfo("model name") or platform.processor() or platform.machine()
    family, model = _cpuinfo("cpu family"), _cpuinfo("model")
    return f"{name} (family {family}, model {model})" if family else name


def processor_flags() -> set[str]:
    """The instruction sets that Linux reports; empty elsewhere."""
    return set((_cpuinfo("flags") or _cpuinfo("Features")).split())


def find_compiler() -> str | None:
    names = [os.environ["CXX"].split()[0]] if os.environ.get("CXX", "").strip() else None
    return next(filter(None, map(shutil.which, names or ["c++", "g++", "clang++"])), None)


def has_nvidia_gpu() -> bool:
    return _nvidia_smi("-L").startswith("GPU")


def nvidia_capabilities() -> list[float]:
    """Each NVIDIA GPU's compute capability, such as 6.1 for Pascal."""
    said = _nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader")
    return [float(line) for line in re.findall(r"^\d+\.\d+", said, re.MULTILINE)]


def gpu_vendors() -> set[str]:
    """The makers of the GPUs that Linux can render with; empty elsewhere."""
    files = Path("/sys/class/drm").glob("renderD*/device/vendor")
    return {_GPU_VENDORS[code] for code in map(_read, files) if code in _GPU_VENDORS}


def _cpuinfo(key: str) -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        name, _, value = line.partition(":")
        if name.strip() == key:
            return value.strip()
    return ""


def _nvidia_smi(*arguments: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        if tool := shutil.which("nvidia-smi"):
            return subprocess.check_output([tool, *arguments], timeout=20, errors="replace")
    return ""


def _sysctl(key: str) -> str:
    command = ["/usr/sbin/sysctl", "-n", key]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def limit_malloc_arenas() -> None:
    """glibc gives threads arenas of their own, each of which keeps the most that it ever held."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, _MALLOC_ARENAS)
