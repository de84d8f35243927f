"""Reads a process's memory."""

import re
import sys
from pathlib import Path


def peak_megabytes() -> float | None:
    """The most resident memory that this process has had, where the system tells."""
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
