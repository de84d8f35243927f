"""Runs the tests for Windows under Wine, or for ARM Linux under qemu, on x86-64 Debian.

libllama is cross-compiled, packed as llama.cpp packs its releases, and served on loopback, so
that the first run installs it as a user's would. Python comes from conda-forge.
"""

import asyncio
import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import rattler

from entropy_sampler.provision import machine, native
from entropy_sampler.provision.cache import cache_home, make_once

ROOT = Path(__file__).parents[1]
WORK = ROOT / ".cross-work"
PACKAGES = {
    "windows": ("wine", "wine wine64 g++-mingw-w64-x86-64-posix"),
    "arm": ("qemu-aarch64", "qemu-user g++-aarch64-linux-gnu"),
}
_MINGW = "x86_64-w64-mingw32-{}-posix"
_MINGW_FLAGS = (
    "-Wa,-muse-unaligned-vector-move",  # GCC does not align the stack for AVX on Windows.
    # Debian's headers have these only for processes, where they are the same.
    *(
        f"-DTHREAD_POWER_THROTTLING_{name}=PROCESS_POWER_THROTTLING_{name}"
        for name in ("STATE", "CURRENT_VERSION", "EXECUTION_SPEED")
    ),
)
_MINGW_RUNTIME = ("libstdc++-6.dll", "libgcc_s_seh-1.dll", "libwinpthread-1.dll")
# Rust's standard library calls this, and Wine has it only from 8.15.
_PROCESS_PRNG = """
char SystemFunction036(void *buffer, unsigned long size);
__declspec(dllexport) int ProcessPrng(void *buffer, unsigned long long size) {
    return SystemFunction036(buffer, size);
}
"""


def check_windows(tests: list[str]) -> None:
    compilers = (_MINGW.format("gcc"), _MINGW.format("g++"))
    flags = [f"-DCMAKE_{language}_FLAGS={' '.join(_MINGW_FLAGS)}" for language in ("C", "CXX")]
    flags += [f"-DGGML_{feature}=ON" for feature in ("AVX", "AVX2", "F16C", "FMA")]
    libraries = _cross_compile("Windows", "AMD64", compilers, *flags)
    for name in _MINGW_RUNTIME:
        found = machine.command_output(compilers[1], f"-print-file-name={name}")
        shutil.copy(found, libraries)
    python = _conda_python("win-64")
    shim = [compilers[0], "-shared", "-xc", "-", "-o", f"{python}/bcryptprimitives.dll"]
    subprocess.run(shim, input=_PROCESS_PRNG.encode(), check=True)
    environment = {
        "WINEPREFIX": WORK / "wine",
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml=",  # NumPy needs the real C runtime.
        "WINEPATH": f"Z:{python};Z:{python}/Library/bin",
    }
    checkout = _copy_checkout("windows")
    with _release(libraries, "win-cpu-x64", "zip") as served:
        # With random addresses, Wine 8 now and then fails to start a process.
        run = partial(_run, checkout, environment | served, "setarch", "--addr-no-randomize")
        run("wine", "winecfg", "-v", "win10")
        run("wine", "cmd", "/c", r"scripts\run.cmd", "setup")
        run("wine", "cmd", "/c", r"scripts\test.cmd", *(tests or ["tests/test_first_steps.py"]))


def check_arm(tests: list[str]) -> None:
    compilers = ("aarch64-linux-gnu-gcc", "aarch64-linux-gnu-g++")
    processor = "-DGGML_CPU_ARM_ARCH=armv8.2-a+dotprod+fp16"  # Every Apple chip has these.
    libraries = _cross_compile("Linux", "aarch64", compilers, processor)
    python = _conda_python("linux-aarch64")
    checkout = _copy_checkout("arm")
    packages = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python-version=3.11"]
    packages += ["--python-platform=aarch64-manylinux_2_34", f"--target={WORK / 'arm-packages'}"]
    _run(checkout, {}, *packages, "--requirements=pyproject.toml", "--extra=dev")
    # Without binfmt_misc, a subprocess of `sys.executable` has to go through qemu too.
    launcher = python / "bin/launcher"
    launcher.write_text(f'#!/bin/sh\nexec qemu-aarch64 -0 "$0" "{python}/bin/python" "$@"\n')
    launcher.chmod(0o755)
    environment = {
        "QEMU_LD_PREFIX": "/usr/aarch64-linux-gnu",
        "QEMU_CPU": "neoverse-n1",
        "PYTHONPATH": WORK / "arm-packages",
        "CXX": "absent",
    }
    usual = ["tests/binding/test_binding.py", "tests/engine/test_exactness.py"]
    with _release(libraries, "ubuntu-arm64", "gztar") as served:
        _run(checkout, environment | served, str(launcher), "-m", "pytest", *(tests or usual))


def _cross_compile(system: str, processor: str, compilers: tuple[str, str], *more: str) -> Path:
    project, objects = WORK / "source", WORK / f"build-{system}"

    def fetch(output: Path, _scratch: Path) -> None:
        output.mkdir()
        native.fetch_source(output)

    make_once(project, fetch)
    options = [*native.cmake_options("cpu"), "-DGGML_NATIVE=OFF", "-DGGML_BACKEND_DL=ON", *more]
    options += [f"-DCMAKE_SYSTEM_NAME={system}", f"-DCMAKE_SYSTEM_PROCESSOR={processor}"]
    options += [f"-DCMAKE_C_COMPILER={compilers[0]}", f"-DCMAKE_CXX_COMPILER={compilers[1]}"]
    options += ["-DGGML_OPENMP=OFF", "--log-level=WARNING"]
    tools = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    _run(project, tools, "cmake", "-B", str(objects), "-G", "Ninja", *options)
    _run(objects, tools, "ninja", f"-j{machine.usable_cores()}", "llama", "ggml-cpu")
    return objects / "bin"


def _conda_python(platform: str) -> Path:
    prefix = WORK / f"python-{platform}"

    async def install(output: Path) -> None:
        target = rattler.Platform(platform)
        glibc = rattler.GenericVirtualPackage(
            rattler.PackageName("__glibc"), rattler.Version("2.34"), rattler.BuildString("0")
        )
        records = await rattler.solve(
            ["conda-forge"],
            ["python 3.11.*"],
            platforms=[target, "noarch"],
            virtual_packages=[glibc],
        )
        await rattler.install(records, output, platform=target, alternative_target_prefix=prefix)

    make_once(prefix, lambda output, _: asyncio.run(install(output)))
    return prefix


def _copy_checkout(name: str) -> Path:
    """The other platform needs a .venv of its own."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.gguf")
    return Path(shutil.copytree(ROOT, WORK / name, ignore=ignored, dirs_exist_ok=True))


@contextmanager
def _release(libraries: Path, variant: str, kind: str) -> Iterator[dict[str, object]]:
    """Serves the folder as a release, and yields the variables of a user who has no library."""
    site, home = WORK / f"github-{variant}", WORK / f"home-{variant}"
    listing = site / "repos/ggml-org/llama.cpp/releases/tags" / native.RELEASE_TAG
    listing.parent.mkdir(parents=True, exist_ok=True)
    name = site / f"llama-{native.RELEASE_TAG}-bin-{variant}"
    archive = Path(shutil.make_archive(str(name), kind, libraries))
    shutil.rmtree(home / "libraries", ignore_errors=True)
    if not (home / "models").exists() and (cache_home() / "models").exists():
        small = shutil.ignore_patterns("*.json", "*3B*", "*1.7B*")  # Converting is slow there.
        shutil.copytree(cache_home() / "models", home / "models", ignore=small)
    handler = partial(SimpleHTTPRequestHandler, directory=site)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        asset = {
            "name": archive.name,
            "browser_download_url": f"{url}/{archive.name}",
            "size": archive.stat().st_size,
            "digest": f"sha256:{hashlib.sha256(archive.read_bytes()).hexdigest()}",
        }
        listing.write_text(json.dumps({"assets": [asset]}))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"GITHUB_API_URL": url, "ENTROPY_SAMPLER_HOME": home, "LLAMA_CPP_LIB": ""}
        server.shutdown()


def _run(folder: Path, variables: Mapping[str, object], *command: str) -> None:
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    # Under Wine, Python cannot start if its output is a file of the host's.
    with subprocess.Popen(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
    if process.returncode:
        sys.exit(process.returncode)


if __name__ == "__main__":
    target, *arguments = sys.argv[1:] or [""]
    if target not in PACKAGES:
        sys.exit("usage: scripts/cross-check windows|arm [arguments of pytest]")
    if not shutil.which(PACKAGES[target][0]):
        sys.exit(f"error: run `apt install {PACKAGES[target][1]}` first.")
    {"windows": check_windows, "arm": check_arm}[target](arguments)
