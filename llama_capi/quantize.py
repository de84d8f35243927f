"""Quantises a GGUF.

Run `python -m llama_capi.quantize LIBRARY SOURCE TARGET TYPE THREADS` as a subprocess, since the
call takes minutes and cannot be interrupted. It prints its progress as one fraction per line.
"""

import logging
import os
import re
import struct
import sys
from pathlib import Path

from llama_capi.declarations import FILE_TYPES
from llama_capi.errors import LibraryError, LlamaError, ModelError
from llama_capi.library import Library, load_library

_TENSOR_LINE = re.compile(r"\[ *(\d+)/ *(\d+)\]")


def quantize(library: Library, source: Path, target: Path, file_type: str, threads: int) -> None:
    """`source` has F16 or F32 weights, and `file_type` is a name such as Q4_K_M."""
    params = library.api.llama_model_quantize_default_params()
    # Every supported build starts the struct with the threads and the type, but defaults differ.
    if struct.unpack_from("=ii", params) not in [(0, FILE_TYPES[t]) for t in ("Q5_1", "Q8_0")]:
        raise LibraryError(f"cannot identify the quantisation parameters of {library.path}")
    struct.pack_into("=ii", params, 0, threads, FILE_TYPES[file_type])
    with library.log.capturing():
        if library.api.llama_model_quantize(os.fsencode(source), os.fsencode(target), params):
            raise ModelError(library.log.take_errors())


class _ProgressPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if line := _TENSOR_LINE.match(record.getMessage()):
            print(int(line[1]) / int(line[2]), flush=True)


if __name__ == "__main__":
    library_path, source_path, target_path, wanted, thread_count = sys.argv[1:]
    logging.getLogger("llama_capi").setLevel(logging.DEBUG)
    logging.getLogger("llama_capi").addHandler(_ProgressPrinter())
    try:
        paths = Path(source_path), Path(target_path)
        quantize(load_library(library_path), *paths, wanted, int(thread_count))
    except LlamaError as error:
        sys.exit(str(error))
