"""Loads libllama and its backends."""

import ctypes
import os
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from llama_capi.declarations import (
    DEVICE_GPU,
    DEVICE_INTEGRATED_GPU,
    NEW_DECODING,
    OLD_DECODING,
    OPTIONAL,
    SIGNATURES,
    DeviceProps,
)
from llama_capi.errors import LibraryError
from llama_capi.layout import locate_context_fields, locate_model_fields
from llama_capi.log import NativeLog

_FILE_PATTERNS = ("libllama.so", "libllama.so.*", "libllama.dylib", "llama.dll", "libllama.dll")
_GPU_BACKENDS = ("cuda", "hip", "vulkan")
_SUBFOLDERS = (".", "lib", "lib64", "bin", "build/bin", "Library/bin")


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    is_gpu: bool
    memory_bytes: int
    free_bytes: int = 0
    is_integrated: bool = False
    bus_id: str | None = None
    """The same for every backend that lists this card, if they know it."""


class Library:
    """A loaded libllama. Get it from `load_library`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.api = api = _bind(path)
            self.context_layout = locate_context_fields(bytes(api.llama_context_default_params()))
            self.model_layout = locate_model_fields(bytes(api.llama_model_default_params()))
        except (OSError, LibraryError) as error:
            reason = str(error).removeprefix(f"{path}: ")
            raise LibraryError(f"{path} is not a usable libllama: {reason}") from error
        self.log = NativeLog()
        self.gpu_error: str | None = None
        """Why there is no GPU, if the library has a backend for one that failed."""

    @property
    def commit(self) -> str:
        return str(self.api.ggml_commit().decode(errors="replace"))

    @property
    def features(self) -> list[str]:
        """What the backends were compiled with, such as AVX2 or NEON."""
        info = self.api.llama_print_system_info().decode(errors="replace")
        entries = (entry.rpartition(":")[2].partition("=") for entry in info.split("|"))
        return [name.strip() for name, _, value in entries if value.strip() == "1"]

    @property
    def devices(self) -> list[Device]:
        return [self._device(index) for index in range(self.api.ggml_backend_dev_count())]

    @property
    def has_gpu(self) -> bool:
        return any(device.is_gpu for device in self.devices)

    def require(self, feature: str, *functions: str) -> None:
        if missing := [name for name in functions if getattr(self.api, name) is None]:
            raise LibraryError(
                f"{self.path} lacks {missing[0]}. For {feature}, use build 7880 or later"
            )

    def _device(self, index: int) -> Device:
        props = DeviceProps()
        self.api.ggml_backend_dev_get_props(self.api.ggml_backend_dev_get(index), props)
        return Device(
            name=props.name.decode(errors="replace"),
            description=props.description.decode(errors="replace"),
            is_gpu=props.type in (DEVICE_GPU, DEVICE_INTEGRATED_GPU),
            memory_bytes=props.memory_total,
            free_bytes=props.memory_free,
            is_integrated=props.type == DEVICE_INTEGRATED_GPU,
            bus_id=props.device_id and props.device_id.decode(errors="replace"),
        )

    def _start_backends(self) -> None:
        self.api.llama_log_set(self.log.callback, None)
        if sys.platform == "win32":  # ggml loads a backend without searching the backend's folder.
            ctypes.windll.kernel32.SetDllDirectoryW(str(self.path.parent))
        with self.log.capturing():
            for folder in _backend_folders(self.path):
                if not self.api.ggml_backend_reg_count():
                    self.api.ggml_backend_load_all_from_path(os.fsencode(folder))
            # With none registered, llama_backend_init would load code from the current directory.
            if not self.api.ggml_backend_reg_count():
                raise LibraryError(f"found no ggml backend (libggml-cpu) beside {self.path}")
            self.api.llama_backend_init()
            if not self.has_gpu:
                self.gpu_error = self.log.take_errors(default="") or _gpu_backend_error(self.path)


_loaded: Library | None = None
_loading = threading.Lock()


def load_library(path: str | os.PathLike[str]) -> Library:
    """Loads the library at `path`, which is a file or its folder.

    A process can load only one, since a second would be linked to the first one's ggml.
    """
    global _loaded
    file = find_library_file(Path(path))
    if file is None:
        raise LibraryError(f"there is no libllama at {path}")
    with _loading:
        if _loaded is None:
            library = Library(file)
            library._start_backends()
            _loaded = library
        elif _loaded.path.resolve() != file.resolve():
            raise LibraryError(f"cannot load {file}: this process already uses {_loaded.path}")
        return _loaded


def find_library_file(path: Path) -> Path | None:
    """`path` if it is a file, else the libllama in that folder, install prefix or checkout."""
    if path.is_file():
        return path.absolute()
    for subfolder in _SUBFOLDERS:
        for pattern in _FILE_PATTERNS:
            for file in sorted((path / subfolder).glob(pattern)):
                if file.is_file():
                    return file.absolute()
    return None


def _bind(path: Path) -> SimpleNamespace:
    if ctypes.sizeof(ctypes.c_void_p) != 8:
        raise LibraryError("this binding needs a 64-bit Python")
    if sys.platform == "win32":  # Windows finds a DLL's dependencies only in such folders.
        for folder in (path.parent, *_cuda_folders()):
            os.add_dll_directory(str(folder))
    modules = [ctypes.CDLL(str(path))]
    if sys.platform == "win32":  # Elsewhere, symbol lookup covers the library's dependencies.
        modules += [ctypes.CDLL(str(path.with_name(n))) for n in ("ggml.dll", "ggml-base.dll")]
    api = SimpleNamespace()
    for group in (SIGNATURES, OLD_DECODING, NEW_DECODING):
        found = {name: _declare(modules, name, *signature) for name, signature in group.items()}
        if missing := [name for name, function in found.items() if function is None]:
            if group is SIGNATURES or (group is NEW_DECODING and api.llama_decode is None):
                raise LibraryError(
                    f"it lacks {missing[0]}, so it is another library or too old a build"
                )
            found = dict.fromkeys(group)
        vars(api).update(found)
    vars(api).update({name: _declare(modules, name, *each) for name, each in OPTIONAL.items()})
    return api


def _cuda_folders() -> list[Path]:
    """Where CUDA's installer for Windows puts the libraries that a CUDA build needs."""
    root = Path(os.environ.get("CUDA_PATH", ""))
    return [f for f in (root / "bin", root / "bin/x64") if f.is_absolute() and f.is_dir()]


def _declare(modules: list[ctypes.CDLL], name: str, result: Any, *arguments: Any) -> Any:
    function = next((getattr(module, name) for module in modules if hasattr(module, name)), None)
    if function is not None:
        function.restype, function.argtypes = result, arguments
    return function


def _gpu_backend_error(library: Path) -> str | None:
    """ggml skips a backend that it cannot load without a word, so load it again to learn why."""
    names = [name for gpu in _GPU_BACKENDS for name in (f"libggml-{gpu}.so", f"ggml-{gpu}.dll")]
    for file in (folder / name for folder in _backend_folders(library) for name in names):
        try:
            if file.is_file():
                ctypes.CDLL(str(file))
        except OSError as error:
            return f"{file.name} cannot be loaded: {error}"
    return None


def _backend_folders(library: Path) -> list[Path]:
    own = library.resolve().parent
    folders = [own, own.parent / "bin", own.parent / "libexec"]
    folders += [
        cellar.parent / "opt/ggml/libexec" for cellar in own.parents if cellar.name == "Cellar"
    ]
    folders += [*own.glob("ggml/backends*"), *own.parent.glob("ggml/backends*")]
    return [folder for folder in folders if folder.is_dir()]
