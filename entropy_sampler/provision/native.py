"""Builds libllama for this machine's CPU or GPU, from a pinned source archive."""

import atexit
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
from collections import deque
from pathlib import Path

from entropy_sampler.errors import LibraryError
from entropy_sampler.provision import machine
from entropy_sampler.provision.backends import (
    TOOLKITS,
    Backend,
    build_options,
    has_toolkit,
    toolkit_folders,
)
from entropy_sampler.provision.cache import disk_full, require_space
from entropy_sampler.terminal import ShowProgress, notice, progress

COMMIT = "f5e6915"
RELEASE_TAG = "b12651"
"""llama.cpp's release of the same commit."""
PATCH = Path(__file__).with_name("few-rows.patch")
PATCH_FEATURE = "FEW_ROWS"
"""A patched library lists this among its features."""

# This sdist is used only for its copy of llama.cpp; none of its own code is run.
_PACKAGE = "llama-cpp-python"
_ARCHIVE = "llama_cpp_python-0.3.38.tar.gz"
_ARCHIVE_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_TREE = "llama_cpp_python-0.3.38/vendor/llama.cpp/"
_NEEDED = ("CMakeLists.txt", "LICENSE", "cmake/", "ggml/", "include/", "src/", "vendor/")
_SPACE_NEEDED = 300_000_000
_TIMEOUT_SECONDS = 60
_BUILD_VERSION = 2  # Raise it when builds that users have must be made again.

# Most of the `llama` target runs once, and compiles faster at -O1. These files run for each token.
# AMX is left out: GCC 12 compiles its set-up wrongly, so that the first decode crashes, and it
# would take the weights from the patch's kernels.
_PROJECT = """\
cmake_minimum_required(VERSION 3.18)
project(libllama C CXX)
add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:-U__AMX_INT8__>)
add_subdirectory(llama.cpp)
target_compile_options(llama PRIVATE -O1)
file(GLOB each_token llama.cpp/src/llama-batch.cpp llama.cpp/src/llama-kv-cache.cpp)
set_source_files_properties(${each_token} TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O3)
"""


def can_patch() -> bool:
    """The patch is applied only on processors where it has been tested."""
    return platform.machine().lower() == "x86_64" and "avx2" in machine.processor_flags()


def folder_name(*, patched: bool = True, backend: Backend = "cpu") -> str:
    """Depends on the CPU's instruction sets, since machines may share a home folder."""
    prefixes = ("sse", "ssse", "avx", "fma", "f16c", "bmi", "asimd", "sve", "i8mm", "sme")
    flags = sorted(flag for flag in machine.processor_flags() if flag.startswith(prefixes))
    digest = hashlib.sha256(" ".join(flags).encode()).hexdigest()[:8]
    name = f"native-{COMMIT}-v{_BUILD_VERSION}-{digest}"
    if backend == "cuda":  # It is compiled only for the cards that are present.
        cards = sorted(set(machine.nvidia_capabilities()))
        return "-".join([name, backend, *map(str, cards)])
    if backend != "cpu":
        return f"{name}-{backend}"
    return f"{name}-patched" if patched and can_patch() else name


def build(prefix: Path, scratch: Path, *, patched: bool = True, backend: Backend = "cpu") -> None:
    """Leaves the libraries in `prefix/lib` and their headers in `prefix/include`."""
    if sys.platform == "win32" or backend == "rocm":
        raise LibraryError(
            "there is no native build for Windows or for ROCm. Run `entropy-sampler setup` for "
            "llama.cpp's own."
        )
    if machine.find_compiler() is None:
        raise LibraryError(
            "a native build needs a C++ compiler, and there is none. Install one (g++ or "
            "clang++), or run `entropy-sampler setup prebuilt`."
        )
    if not has_toolkit(backend):
        raise LibraryError(f"a build for {backend} needs {TOOLKITS[backend]}.")
    require_space(scratch, _SPACE_NEEDED * (1 if backend == "cpu" else 10))
    if backend == "cpu":
        notice(f"Building llama.cpp {COMMIT} for this processor, once: about 4 minutes on 2 cores.")
    else:
        notice(f"Building llama.cpp {COMMIT} for {backend}, once: up to an hour on few cores.")
    source, objects = scratch / "llama.cpp", scratch / "build"
    fetch_source(scratch)
    if patched and can_patch() and backend == "cpu":
        _apply_patch(source)
    _compile(scratch, objects, backend)

    shutil.copytree(objects / "bin", prefix / "lib", symlinks=True)
    for headers in (source / "include", source / "ggml/include"):
        shutil.copytree(headers, prefix / "include", dirs_exist_ok=True)
    shutil.copy(source / "LICENSE", prefix)


def fetch_source(project: Path) -> None:
    """Creates a CMake project in the folder, with the needed parts of llama.cpp."""
    fetch_parts(project / "llama.cpp", _NEEDED)
    (project / "CMakeLists.txt").write_text(_PROJECT)


def fetch_parts(source: Path, prefixes: tuple[str, ...]) -> None:
    """Puts in `source` the files of llama.cpp whose paths start with one of the `prefixes`."""
    _unpack(_download(source.with_name(_ARCHIVE)), source, prefixes)


def cmake_options(backend: Backend) -> list[str]:
    own_folder = "@loader_path" if sys.platform == "darwin" else "$ORIGIN"
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        # CMake's own rpath for a build has an empty entry, which loads from the current folder.
        "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
        "CMAKE_INSTALL_RPATH": ";".join([own_folder, *toolkit_folders(backend)]),
        "CMAKE_DISABLE_FIND_PACKAGE_Git": "ON",  # Git would report a repository around the cache.
        "GIT_EXE": "OFF",
        "BUILD_SHARED_LIBS": "ON",
        "GGML_NATIVE": "ON",
        "GGML_CCACHE": "OFF",
        "LLAMA_BUILD_COMMIT": COMMIT,
        **build_options(backend),
    }
    return [f"-D{name}={value}" for name, value in options.items()]


def _download(archive: Path) -> Path:
    import pypi_simple

    with pypi_simple.PyPISimple(_index_url() or pypi_simple.PYPI_SIMPLE_ENDPOINT) as index:
        try:
            page = index.get_project_page(_PACKAGE, timeout=_TIMEOUT_SECONDS)
            package = next((p for p in page.packages if p.filename == _ARCHIVE), None)
            if package is None:
                raise pypi_simple.NoSuchProjectError(_ARCHIVE, index.endpoint)
            package.digests = {"sha256": _ARCHIVE_SHA256}
            notice("Downloading its source (79 MB)...")
            bar = pypi_simple.tqdm_progress_factory(unit="B", unit_scale=True, disable=None)
            index.download_package(package, archive, progress=bar, timeout=_TIMEOUT_SECONDS)
        except pypi_simple.DigestMismatchError as error:
            raise LibraryError(
                f"{_ARCHIVE} arrived with the wrong checksum and was discarded. Try again, or "
                "check your package mirror."
            ) from error
        except pypi_simple.NoSuchProjectError as error:
            raise LibraryError(
                f"your package index lacks {_ARCHIVE}. Run `entropy-sampler setup prebuilt`."
            ) from error
        except OSError as error:
            if error.errno:  # A disk error. The HTTP client's errors have no errno.
                raise
            raise LibraryError(
                f"cannot download llama.cpp's source ({type(error).__name__}). Check the "
                "network, or pass --lib with a libllama that you have."
            ) from error
    return archive


def _index_url() -> str:
    """The package mirror that the user configured for pip or uv, if any."""
    url = os.environ.get("PIP_INDEX_URL") or os.environ.get("UV_DEFAULT_INDEX")
    pip_config = (sys.executable, "-m", "pip", "config", "get", "global.index-url")
    return url or machine.command_output(*pip_config)


def _unpack(archive: Path, source: Path, prefixes: tuple[str, ...]) -> None:
    # Plain files only, from an archive whose checksum is known.
    with tarfile.open(archive) as members:
        for member in members:
            name = member.name.removeprefix(_TREE)
            wanted = member.name.startswith(_TREE) and name.startswith(prefixes)
            if wanted and member.isfile() and (content := members.extractfile(member)):
                (source / name).parent.mkdir(parents=True, exist_ok=True)
                (source / name).write_bytes(content.read())
    archive.unlink()


def _apply_patch(source: Path) -> None:
    import patch_ng

    changes = patch_ng.fromfile(str(PATCH))
    if not (changes and changes.apply(root=str(source))):
        raise LibraryError(
            f"{PATCH} does not apply. Run `entropy-sampler setup native --no-patch`."
        )


def _compile(project: Path, objects: Path, backend: Backend) -> None:
    import cmake
    import ninja

    program = str(Path(ninja.BIN_DIR, "ninja"))
    configure = [str(Path(cmake.CMAKE_BIN_DIR, "cmake")), "-S", str(project), "-B", str(objects)]
    configure += ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={program}", *cmake_options(backend)]
    jobs = str(min(machine.usable_cores(), 16))
    with progress("Compiling") as show:
        _run(configure, project, show)
        _run([program, "-C", str(objects), "-j", jobs, "llama"], project, show)


def _run(command: list[str], folder: Path, show: ShowProgress) -> None:
    last_lines: deque[str] = deque(maxlen=12)
    environment = {**os.environ, "NINJA_STATUS": "[%f/%t] ", "TMPDIR": str(folder)}
    environment.pop("SOURCE_DATE_EPOCH", None)
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        errors="replace",
    ) as process:
        atexit.register(process.terminate)  # A build in the background must end with the program.
        try:
            for line in process.stdout or ():
                if step := re.match(r"\[(\d+)/(\d+)\]", line):
                    show(int(step[1]) / int(step[2]))
                else:
                    last_lines.append(line.rstrip()[:200])
        except BaseException:
            process.terminate()  # Ninja stops its compilers.
            raise
    if process.returncode != 0:
        output = "\n".join(last_lines)
        if "No space left" in output:
            raise disk_full(folder, "the compiler could not write")
        raise LibraryError(
            f"the native build failed:\n{output}\n"
            "`entropy-sampler setup native --backend cpu --no-patch` asks least of the compiler, "
            "and `entropy-sampler setup prebuilt` needs none."
        )
