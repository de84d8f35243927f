"""Tries a library in a subprocess, since loading a bad one may crash and cannot be undone."""

import os
import subprocess
import sys
from pathlib import Path

import llama_capi


def child_environment() -> dict[str, str]:
    """The environment for `python -P -m llama_capi...`, so that it imports this binding."""
    search_path = [str(Path(llama_capi.__file__).parents[1]), *filter(None, sys.path)]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(search_path), "PYTHONUTF8": "1"}


def library_problem(file: Path, *, needs_gpu: bool = False) -> str | None:
    """Why the binding cannot use this file, or why it has no GPU. None if all is well."""
    probe = subprocess.run(
        [sys.executable, "-P", "-m", "llama_capi", str(file), *(["--gpu"] if needs_gpu else [])],
        env=child_environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if probe.returncode == 0:
        return None
    return probe.stdout.strip() or (
        f"{file} crashed while loading: it is damaged, or built for another processor"
    )
