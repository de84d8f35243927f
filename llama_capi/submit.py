"""Submits a batch with `llama_process` if the build has it, else with `llama_decode`."""

import ctypes
from collections.abc import Callable
from types import SimpleNamespace

from llama_capi.batch import Batch
from llama_capi.declarations import PROCESS_DECODE
from llama_capi.handle import Handle

_INVALID_BATCH = -1


def make_submit(api: SimpleNamespace, context: Handle) -> Callable[[int, Batch], int]:
    """A function of a context pointer and a batch, which returns `llama_decode`'s status codes."""
    if api.llama_process is None:
        return lambda pointer, batch: int(api.llama_decode(pointer, batch.raw))

    # The closures must not refer to `context`, or it would never be collected.
    native = api.llama_batch_ext_init(context.pointer)
    context.on_close(lambda: api.llama_batch_ext_free(native))

    def submit(pointer: int, batch: Batch) -> int:
        api.llama_batch_ext_clear(native)
        for token, position, sequence, wants_logits in batch:
            index = api.llama_batch_ext_add_token(native, sequence, token)
            if not api.llama_batch_ext_set_pos(native, index, ctypes.c_int32(position)):
                return _INVALID_BATCH
            api.llama_batch_ext_set_output_logits(native, index, wants_logits)
        return int(api.llama_process(pointer, PROCESS_DECODE, native))

    return submit
