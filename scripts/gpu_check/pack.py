"""Gathers the wheels and the part of llama.cpp that the steps need."""

import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from entropy_sampler.provision import native
from scripts.gpu_check import PACK, ROOT

_MAX_BYTES = 64 << 20
_NEEDED = {
    "filelock", "gguf", "jinja2", "loky", "ninja", "numpy", "platformdirs", "pydantic", "regex",
    "rich", "typer",
}  # fmt: skip
_PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_17", "manylinux2014")


def pack(pythons: list[str]) -> None:
    """The wheels are for x86-64 Linux."""
    shutil.rmtree(PACK, ignore_errors=True)
    PACK.mkdir()
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    needed = [each for each in declared if re.split("[<>=]", each)[0] in _NEEDED]
    needed.append("nvidia-nvml-dev==13.0.*")  # A header that a minimal CUDA toolkit lacks.
    (requirements := PACK / "requirements.txt").write_text("\n".join(needed) + "\n")
    for version in dict.fromkeys(pythons):
        print(f"Downloading the wheels for Python {version}...", flush=True)
        command = [sys.executable, "-m", "pip", "download", "-qq", "--only-binary=:all:"]
        command += ["--python-version", version, *(f"--platform={p}_x86_64" for p in _PLATFORMS)]
        command += ["--dest", str(PACK / "wheels"), "-r", str(requirements)]
        if subprocess.run(command, check=False).returncode:
            sys.exit(f"error: pip cannot download the wheels for Python {version}.")
    with tempfile.TemporaryDirectory() as project:
        native.fetch_source(Path(project))
        with tarfile.open(PACK / "source.tar.xz", "w:xz") as archive:
            archive.add(project, ".")

    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    files = [*PACK.rglob("*"), *(ROOT / name for name in tracked)]
    size = sum(file.stat().st_size for file in files if file.is_file())
    print(f"{PACK} is ready. With the project it comes to {size / 2**20:.1f} MiB.")
    if size >= _MAX_BYTES:
        sys.exit(f"error: that is over {_MAX_BYTES >> 20} MiB. Name one --python.")
