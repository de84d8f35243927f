"""Makes .venv and installs the project in it, for env.sh: bootstrap.py STAMP CONTENT TARGET."""

import fcntl
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path


def pip_command(environment: Path) -> list[str]:
    python = str(environment / "bin/python")
    own_pip = [python, "-m", "pip"]
    has_ensurepip = find_spec("ensurepip") is not None
    if not Path(python).exists():
        venv.create(environment, symlinks=True)
    if subprocess.run([*own_pip, "--version"], capture_output=True, check=False).returncode == 0:
        return own_pip
    if has_ensurepip:
        subprocess.run([python, "-m", "ensurepip"], capture_output=True, check=True)
        return own_pip
    if find_spec("pip"):  # Debian's Python leaves ensurepip out.
        return [sys.executable, "-m", "pip", "--python", python]
    sys.exit("error: this Python has no pip. On Debian or Ubuntu: apt install python3-venv")


def install(stamp: Path, content: str, target: str) -> None:
    environment = stamp.parent
    environment.mkdir(exist_ok=True)
    with (environment / "install.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (
            stamp.exists()
            and stamp.read_text() == content
            and (environment / "bin/python").exists()
        ):
            return
        print(f"Installing entropy-sampler's dependencies in {environment}, once...", flush=True)
        options = ["--quiet", "--disable-pip-version-check", "--editable", target]
        subprocess.run([*pip_command(environment), "install", *options], check=True)
        stamp.write_text(content)
        stamp.with_name("installed-base").write_text(content)


if __name__ == "__main__":
    try:
        install(Path(sys.argv[1]), sys.argv[2], sys.argv[3])
    except KeyboardInterrupt:
        sys.exit(130)
    except subprocess.CalledProcessError:
        sys.exit("error: pip failed. Check the network and the free disk space, and try again.")
    except OSError as error:
        sys.exit(f"error: cannot make the environment: {error}")
