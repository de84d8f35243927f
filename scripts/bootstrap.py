"""Keeps .venv in step with pyproject.toml, for env.sh and env.cmd: bootstrap.py base|EXTRA."""

import sqlite3
import subprocess
import sys
import venv
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
_MAX_WAIT_SECONDS = 3600


def pip_command() -> list[str]:
    own_pip = [str(PYTHON), "-m", "pip"]
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, symlinks=sys.platform != "win32")
    if subprocess.run([*own_pip, "--version"], capture_output=True, check=False).returncode == 0:
        return own_pip
    if find_spec("ensurepip"):
        subprocess.run([PYTHON, "-m", "ensurepip"], capture_output=True, check=True)
        return own_pip
    if find_spec("pip"):  # Debian's Python leaves ensurepip out.
        return [sys.executable, "-m", "pip", "--python", str(PYTHON)]
    sys.exit("error: this Python has no pip. On Debian or Ubuntu: apt install python3-venv")


def install(extra: str) -> None:
    stamp = ENVIRONMENT / f"installed-{extra}"
    content = bytes(ROOT) + b"\n" + (ROOT / "pyproject.toml").read_bytes()
    ENVIRONMENT.mkdir(exist_ok=True)
    # Nothing is installed yet, and SQLite has the standard library's only portable file lock.
    with closing(sqlite3.connect(ENVIRONMENT / "install.lock", _MAX_WAIT_SECONDS)) as lock:
        lock.execute("BEGIN EXCLUSIVE")
        if PYTHON.exists() and stamp.exists() and stamp.read_bytes() == content:
            return
        print(f"Installing entropy-sampler's dependencies in {ENVIRONMENT}, once...", flush=True)
        target = str(ROOT) if extra == "base" else f"{ROOT}[{extra}]"
        options = ["--quiet", "--disable-pip-version-check", "--editable", target]
        subprocess.run([*pip_command(), "install", *options], check=True)
        for each in (stamp, stamp.with_name("installed-base")):
            each.write_bytes(content)


if __name__ == "__main__":
    try:
        install(sys.argv[1])
    except KeyboardInterrupt:
        sys.exit(130)
    except subprocess.CalledProcessError:
        sys.exit("error: pip failed. Check the network and the free disk space, and try again.")
    except (OSError, sqlite3.Error) as error:
        sys.exit(f"error: cannot make the environment: {error}")
