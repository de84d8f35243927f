"""A `llama_context`: a KV cache, and decoding into it."""

import ctypes
import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llama_capi.attention import AttentionTap
from llama_capi.batch import Batch
from llama_capi.declarations import GGML_TYPES, ROPE_NEOX, ROPE_NORMAL, ROPE_SCALINGS
from llama_capi.errors import (
    CacheFullError,
    ContextError,
    DecodeError,
    LibraryError,
    ModelError,
    StateError,
)
from llama_capi.handle import Handle
from llama_capi.layout import write_fields
from llama_capi.model import Model
from llama_capi.submit import make_submit
from llama_capi.windows import SharedWindows

MAX_SEQUENCES = 256
_MAX_THREADS = 512
_MAX_CELLS = 1 << 24
_CACHE_FULL = 1
_DECODE_FAILURES = {
    2: "the decode was aborted",
    -1: "libllama refused the batch",
    -2: "libllama ran out of memory",
    -3: "the computation failed",
}


@dataclass(frozen=True, kw_only=True)
class Rope:
    """RoPE overrides, under llama.h's names. None keeps the model's own value."""

    rope_scaling_type: str | None = None
    rope_freq_base: float | None = None
    rope_freq_scale: float | None = None
    yarn_ext_factor: float | None = None
    yarn_attn_factor: float | None = None
    yarn_beta_fast: float | None = None
    yarn_beta_slow: float | None = None
    yarn_orig_ctx: int | None = None


class Context(Handle):
    """A context with a unified KV cache: sequences share `n_ctx` cells, so copying one is cheap.

    Not thread-safe. libllama may round the sizes; the attributes hold the actual values.
    `cache_type` is a name such as `q8_0`, or a pair for keys and values.

    `windows` sizes a sliding-window cache for that many sequences, which is then also the limit per
    batch. `max_rows` limits the logit rows per batch, which saves memory. `taps_attention` captures
    the last layer's attention in `attention`, and needs `flash_attn` off.
    """

    def __init__(
        self,
        model: Model,
        *,
        n_ctx: int = 4096,
        n_batch: int = 512,
        n_seq_max: int = 1,
        n_threads: int = 4,
        flash_attn: bool | None = None,
        cache_type: str | tuple[str, str] = "f16",
        n_ubatch: int = 512,
        rope: Rope | None = None,
        windows: int | None = None,
        max_rows: int | None = None,
        taps_attention: bool = False,
    ) -> None:
        type_k, type_v = (cache_type, cache_type) if isinstance(cache_type, str) else cache_type
        if unknown := {type_k, type_v} - GGML_TYPES.keys():
            raise ValueError(f"a cache type is one of {', '.join(GGML_TYPES)}, not {unknown.pop()}")
        if "q" in type_k + type_v:
            # Without flash attention, libllama aborts if the block size does not fit.
            if flash_attn is False:
                raise ValueError("a quantised cache needs flash attention")
            flash_attn = True
        self.cache_layout = (type_k, type_v, flash_attn)
        """A saved state can be restored only with the same layout, model and build."""
        _check_range("n_ctx", n_ctx, 1, _MAX_CELLS)
        _check_range("n_batch", n_batch, 1, _MAX_CELLS)
        _check_range("n_seq_max", n_seq_max, 1, min(MAX_SEQUENCES, n_batch, n_ctx))
        _check_range("n_ubatch", n_ubatch, 1, _MAX_CELLS)
        self.max_rows = min(n_batch, max(max_rows or n_batch, n_seq_max))
        if windows is not None:
            _check_range("windows", windows, 1, n_seq_max)
            _check_range("n_seq_max", n_seq_max, 1, MAX_SEQUENCES - SharedWindows.SPARE_IDS)
        self.windows = windows
        _check_range("n_threads", n_threads, 1, _MAX_THREADS)
        self.model = model
        self._api = api = model.library.api
        if api.llama_model_has_encoder(model.pointer):
            raise _cannot_generate(model, "an encoder or encoder-decoder")
        if api.llama_model_is_diffusion(model.pointer):
            raise _cannot_generate(model, "a diffusion")

        self.attention = AttentionTap(model) if taps_attention else None
        params, layout = api.llama_context_default_params(), model.library.context_layout
        fields = {
            "n_ctx": n_ctx,
            "n_batch": n_batch,
            "n_ubatch": min(n_batch, n_ubatch),
            "n_seq_max": windows or n_seq_max,
            "n_outputs_max": self.max_rows if "n_outputs_max" in layout else None,
            "n_threads": n_threads,
            "n_threads_batch": n_threads,
            "flash_attn_type": -1 if flash_attn is None else int(flash_attn),
            "type_k": GGML_TYPES[type_k],
            "type_v": GGML_TYPES[type_v],
            "kv_unified": True,
            "swa_full": windows is None,
            "cb_eval": self.attention.address if self.attention else None,
        }
        write_fields(params, layout, fields | _rope_fields(rope or Rope()))
        log = model.library.log
        with log.capturing():
            pointer = api.llama_init_from_model(model.pointer, params)
            if not pointer:
                raise ContextError(f"cannot create a context: {log.take_errors()}")
            super().__init__(pointer, api.llama_free, parent=model)

        self.n_ctx: int = api.llama_n_ctx(pointer)
        self.n_batch: int = api.llama_n_batch(pointer)
        self.n_seq_max = n_seq_max
        self.n_threads: int = api.llama_n_threads(pointer)
        self.decode_seconds = 0.0
        self._has_logits: list[int] = []
        self._row_type = ctypes.c_float * len(model.vocab)
        self._memory_pointer: int = api.llama_get_memory(pointer)
        if not self._memory_pointer:
            self.close()
            raise _cannot_generate(model, "an encoder-only")
        threads = (self.n_threads, api.llama_n_threads_batch(pointer))
        unified = api.llama_n_ctx_seq(pointer) == self.n_ctx
        sequences = api.llama_n_seq_max(pointer)
        if threads != (n_threads, n_threads) or sequences != (windows or n_seq_max) or not unified:
            self.close()
            raise LibraryError(f"{model.library.path} did not take the parameters that we set")
        self._submit = make_submit(api, self)
        self._windows = SharedWindows(model, pointer, n_seq_max, windows) if windows else None
        self._apply_adapters()
        has_only_cells = api.llama_memory_can_shift(self._memory) and not model.has_recurrent_state
        # Shifting aborts with multi-dimensional RoPE, and is impossible with learned positions.
        has_plain_rope = api.llama_model_rope_type(model.pointer) in (ROPE_NORMAL, ROPE_NEOX)
        self.can_shift: bool = has_only_cells and has_plain_rope
        self.can_copy_tail: bool = has_only_cells and not model.sliding_window

    def decode(self, batch: Batch) -> None:
        """Decodes the batch and waits for it. Invalidates the previous decode's logits."""
        pointer = self.pointer
        _check_range("the batch's length", len(batch), 1, self.n_batch)
        self._check_sequence(max(batch.sequences))
        self.model.vocab.check_token(max(batch.tokens))
        if self.max_rows < len(batch):
            _check_range("the batch's rows", sum(batch.wants_logits), 0, self.max_rows)
        self._has_logits = []
        started = time.perf_counter()
        if self.attention:
            self.attention.begin()
        code = self._submit(pointer, self._windows.remap(batch) if self._windows else batch)
        self._api.llama_synchronize(pointer)
        self.decode_seconds += time.perf_counter() - started
        if code == _CACHE_FULL:
            raise CacheFullError(f"the cache has no room for {len(batch)} more tokens", code)
        if code != 0:
            failure = _DECODE_FAILURES.get(code, f"the decode returned {code}")
            raise DecodeError(f"{failure}: {self.model.library.log.take_errors()}", code)
        self._has_logits = batch.wants_logits

    def logits(self, index: int) -> NDArray[np.float32]:
        """The logits of the last batch's token at `index`.

        This is a read-only view of libllama's buffer: copy it before the next decode or `close`.
        """
        pointer = self.pointer
        if not (0 <= index < len(self._has_logits) and self._has_logits[index]):
            raise ValueError(f"the last decode made no logits for index {index}")
        address = self._api.llama_get_logits_ith(pointer, index)
        if not address:
            raise DecodeError(f"no logits came back: {self.model.library.log.take_errors()}", 0)
        memory = self._row_type.from_address(address)
        memory.owner = self  # type: ignore[attr-defined]  # The view keeps us from being collected.
        row = np.frombuffer(memoryview(memory), dtype=np.float32)
        row.flags.writeable = False
        return row

    def set_threads(self, count: int) -> None:
        _check_range("n_threads", count, 1, _MAX_THREADS)
        self._api.llama_set_n_threads(self.pointer, count, count)
        self.n_threads = self._api.llama_n_threads(self.pointer)

    def copy_sequence(self, source: int, target: int, start: int = 0) -> None:
        """Makes `target` a copy of `source`. It must hold just the positions before `start`."""
        if not start:
            self._check_empty(target)
        elif not self.can_copy_tail:
            raise ValueError("this model's sequences can be copied only whole")
        elif self.positions(target) != range(start):
            raise ValueError(f"sequence {target} does not end at position {start}")
        if self._windows:
            self._windows.offer_slot(target)
        ids = self._id(source), self._id(target)
        self._api.llama_memory_seq_cp(self._memory, *ids, start or -1, -1)

    def remove_sequence(self, sequence: int, start: int = 0) -> bool:
        """Removes positions from `start` on. Fails for a recurrent model, unless `start` is 0."""
        _check_range("start", start, 0, 2**31 - 1)
        seq_id = self._id(sequence)
        return bool(self._api.llama_memory_seq_rm(self._memory, seq_id, start or -1, -1))

    def trim_window(self, sequence: int, margin: int) -> bool:
        """Frees the sliding-window cells that the last `margin` tokens do not attend to.

        Returns whether any were freed, which needs a context with `windows`.
        """
        held = self.positions(sequence)
        start = held.stop - margin - self.model.sliding_window
        if self._windows is None or start <= held.start:
            return False
        self._windows.trim(sequence, start, held.stop)
        return True

    def remove_span(self, sequence: int, start: int, stop: int) -> None:
        """Removes positions from `start` up to `stop`, and shifts the later ones down.

        A shifted cell moves for every sequence that shares it, so the later cells must be unshared.
        """
        if not self.can_shift:
            raise ValueError("this model's cache cannot be shifted")
        length = self.positions(sequence).stop
        _check_range("stop", stop, 1, length - 1)
        _check_range("start", start, 0, stop - 1)
        self._api.llama_memory_seq_rm(self._memory, self._id(sequence), start, stop)
        self._api.llama_memory_seq_add(self._memory, self._id(sequence), stop, -1, start - stop)
        if self.positions(sequence).stop != length - (stop - start):
            raise StateError("libllama did not shift the cache")

    def state_size(self, sequence: int) -> int:
        """The bytes that `save_sequence` gives."""
        if not self.positions(sequence):
            raise ValueError(f"sequence {sequence} is empty")
        if self._windows:
            self._windows.assign_slots({sequence})
        return int(self._api.llama_state_seq_get_size(self.pointer, self._id(sequence)))

    def save_sequence(self, sequence: int) -> bytearray:
        """The sequence's KV or recurrent state, without logits, in a build-specific format."""
        log = self.model.library.log
        with log.capturing():
            state, seq_id = bytearray(self.state_size(sequence)), self._id(sequence)
            address = np.frombuffer(state, np.uint8).ctypes.data
            size = self._api.llama_state_seq_get_data(self.pointer, address, len(state), seq_id)
            if not 0 < size == len(state):
                raise StateError(f"cannot save the state: {log.take_errors()}")
        return state

    def restore_sequence(self, sequence: int, state: bytes | bytearray | memoryview) -> None:
        """Restores a saved state into an empty sequence, which stays empty on failure.

        libllama validates little: `state` must be intact, and from this model and build.
        """
        self._check_empty(sequence)
        data, log = np.frombuffer(state, np.uint8), self.model.library.log
        with log.capturing():
            read = self._api.llama_state_seq_set_data(
                self.pointer, data.ctypes.data, len(data), self._id(sequence)
            )
            if not 0 < read == len(data):
                self.remove_sequence(sequence)
                raise StateError(f"cannot restore the state: {log.take_errors()}")

    def positions(self, sequence: int) -> range:
        """The positions of `sequence` that the cache still holds."""
        seq_id, memory = self._id(sequence), self._memory
        last = self._api.llama_memory_seq_pos_max(memory, seq_id)
        if last < 0:
            return range(0)
        return range(self._api.llama_memory_seq_pos_min(memory, seq_id), last + 1)

    @property
    def _memory(self) -> int:
        self.pointer  # noqa: B018 - raises if the context is closed
        return self._memory_pointer

    def _id(self, sequence: int) -> int:
        """The id under which libllama holds the sequence."""
        self._check_sequence(sequence)
        return self._windows.ids[sequence] if self._windows else sequence

    def _check_sequence(self, sequence: int) -> None:
        _check_range("a sequence id", sequence, 0, self.n_seq_max - 1)

    def _check_empty(self, sequence: int) -> None:
        if self.positions(sequence):
            raise ValueError(f"sequence {sequence} is not empty")

    def _apply_adapters(self) -> None:
        api, adapters = self._api, self.model.adapters
        if adapters and api.llama_set_adapters_lora:
            pointers = (ctypes.c_void_p * len(adapters))(*(each for each, _ in adapters))
            scales = (ctypes.c_float * len(adapters))(*(scale for _, scale in adapters))
            api.llama_set_adapters_lora(self.pointer, pointers, len(adapters), scales)
        else:
            for adapter, scale in adapters:
                api.llama_set_adapter_lora(self.pointer, adapter, scale)


def _rope_fields(rope: Rope) -> dict[str, float | None]:
    given = {name: value for name, value in vars(rope).items() if value is not None}
    if (scaling := given.pop("rope_scaling_type", None)) not in (None, *ROPE_SCALINGS):
        raise ValueError(f"RoPE scaling is one of {', '.join(ROPE_SCALINGS)}, not {scaling}")
    fields = {name: (int if name == "yarn_orig_ctx" else float)(v) for name, v in given.items()}
    return {**fields, "rope_scaling_type": ROPE_SCALINGS.get(scaling)}


def _check_range(name: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")


def _cannot_generate(model: Model, kind: str) -> ModelError:
    return ModelError(f"{model.path} is {kind} model, which cannot generate token by token")
