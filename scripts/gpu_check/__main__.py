"""Checks and times the sampler on a GPU, on a machine that may have no network.

  scripts/gpu-check --pack     with a network: gathers wheels and source in .gpu-pack
  scripts/gpu-check            on the GPU's machine, with that folder: runs every step
  scripts/gpu-check build      one step; .gpu-work keeps what the earlier ones made
  scripts/gpu-check --cpu      a dry run on the CPU, with a small model

The machine needs Python with pip, CMake, a C++ compiler and the GPU's toolkit. A step is stopped
after 9.5 minutes. Run a stopped build again to resume it.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time

from scripts.gpu_check import PACK, ROOT, WORK

STEPS = ("build", "models", "check", "bench")
_STEP_SECONDS = 570


def main() -> None:
    parser = argparse.ArgumentParser(
        "scripts/gpu-check", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("steps", nargs="*", help=f"some of: {', '.join(STEPS)}")
    parser.add_argument("--cpu", action="store_true", help="a dry run on the CPU")
    parser.add_argument("--pack", action="store_true", help="gather what the steps need")
    parser.add_argument(
        "--python",
        action="append",
        metavar="3.N",
        help="for --pack: the other machine's Python. Default: 3.12 and this one",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - set(STEPS):
        parser.error(f"there is no step {min(unknown)}")
    if arguments.pack:
        from scripts.gpu_check.pack import pack

        pack(arguments.python or ["3.12", "{}.{}".format(*sys.version_info)])
        return
    site = _install_wheels()
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests"), site]),
        "PYTHONUNBUFFERED": "1",
        "PATH": os.pathsep.join([f"{site}/bin", os.environ.get("PATH", "")]),
        "ENTROPY_SAMPLER_HOME": str(WORK / "cache"),
        "OPENBLAS_NUM_THREADS": "1",
    }
    for step in arguments.steps or STEPS:
        _run_step(step, "cpu" if arguments.cpu else "gpu", environment)


def _install_wheels() -> str:
    if not (wheels := PACK / "wheels").is_dir():
        sys.exit(f"error: there is no {PACK}. Run --pack with a network, and bring that folder.")
    site, requirements = WORK / f"site-{sys.implementation.cache_tag}", PACK / "requirements.txt"
    stamp, wanted = site / "installed", repr(sorted(path.name for path in wheels.iterdir()))
    if not (stamp.exists() and stamp.read_text() == wanted):
        shutil.rmtree(site, ignore_errors=True)
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--isolated", "--no-index"]
        command += ["--find-links", str(wheels), "--target", str(site), "-r", str(requirements)]
        if subprocess.run(
            [*command, "--no-warn-conflicts", "--root-user-action=ignore"], check=False
        ).returncode:
            version = "{}.{}".format(*sys.version_info)
            sys.exit(f"error: pip cannot install the wheels. Were they packed --python {version}?")
        stamp.write_text(wanted)
    return str(site)


def _run_step(step: str, device: str, environment: dict[str, str]) -> None:
    print(f"== {step}", flush=True)
    started = time.monotonic()
    command = [sys.executable, "-P", "-m", "scripts.gpu_check.steps", step, device]
    with subprocess.Popen(command, env=environment, process_group=0) as process:
        try:
            process.wait(_STEP_SECONDS)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            os.killpg(process.pid, signal.SIGTERM)
            sys.exit(f"error: {step} was stopped before it finished. Run it again.")
    if process.returncode:
        sys.exit(f"error: {step} failed.")
    print(f"== {step} took {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
