"""`python -m llama_capi FILE [--gpu]` exits with 0 if this binding can use the library.

Loading a foreign or damaged library cannot be undone and may crash, so try it here first.
"""

import sys
from pathlib import Path

from llama_capi.errors import LibraryError
from llama_capi.library import Library, load_library


def require_gpu(library: Library) -> None:
    if not library.has_gpu:
        raise LibraryError(library.gpu_error or "it finds no GPU")
    gpus = (device for device in library.devices if device.is_gpu)
    # Nearly every laptop has such a GPU, and it has no faster memory than the CPU.
    if all(gpu.is_integrated and gpu.name.startswith("Vulkan") for gpu in gpus):
        raise LibraryError("the only GPU is an integrated one")


if __name__ == "__main__":
    try:
        if "--gpu" in sys.argv:
            require_gpu(load_library(sys.argv[1]))
        else:
            Library(Path(sys.argv[1]))
    except LibraryError as error:
        print(error)
        sys.exit(1)
