"""Reads a process's memory use."""

import re
import sys
from pathlib import Path


def peak_megabytes() -> float | None:
    """This process's peak resident memory, or None if the OS does not report it."""
    if sys.platform == "linux":  # getrusage would count the parent's peak too.
        return status_megabytes("self", "VmHWM")
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return None


def status_megabytes(process: int | str, key: str) -> float | None:
    status = Path(f"/proc/{process}/status")
    line = status.exists() and re.search(rf"{key}:\s*(\d+) kB", status.read_text())
    return int(line[1]) / 1024 if line else None
