"""Runs single ggml operations on a library's CPU backend, with and without our kernels."""

import ctypes
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p

import numpy as np

F32, F16, I32 = 0, 1, 26
QUANTISED = {"Q4_0": 2, "Q8_0": 8, "Q4_K": 12, "Q5_K": 13, "Q6_K": 14}
_TYPES = {"float32": F32, "float16": F16, "int32": I32}
_P = c_void_p


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", _P), ("no_alloc", c_bool))


_SIGNATURES = {
    "ggml_init": (_P, _InitParams),
    "ggml_free": (None, _P),
    "ggml_new_tensor": (_P, _P, c_int, c_int, _P),
    "ggml_nbytes": (c_size_t, _P),
    "ggml_row_size": (c_size_t, c_int, c_int64),
    "ggml_quantize_chunk": (c_size_t, c_int, _P, _P, c_int64, c_int64, c_int64, _P),
    "ggml_mul_mat": (_P, _P, _P, _P),
    "ggml_flash_attn_ext": (_P, *[_P] * 5, *[c_float] * 3),
    "ggml_flash_attn_ext_rows": (_P, *[_P] * 6, *[c_float] * 3),
    "ggml_flash_attn_ext_add_sinks": (None, _P, _P),
    "ggml_new_graph": (_P, _P),
    "ggml_build_forward_expand": (None, _P, _P),
    "ggml_backend_cpu_init": (_P,),
    "ggml_backend_free": (None, _P),
    "ggml_backend_cpu_set_n_threads": (None, _P, c_int),
    "ggml_backend_cpu_set_use_ref": (None, _P, c_bool),
    "ggml_backend_cpu_buffer_type": (_P,),
    "_Z35ggml_backend_cpu_repack_buffer_typev": (_P,),
    "ggml_backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "ggml_backend_buffer_free": (None, _P),
    "ggml_backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "ggml_backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
    "ggml_backend_graph_compute": (c_int, _P, _P),
}


class Ggml:
    """With `stock`, weights are not repacked and attention takes ggml's reference path."""

    def __init__(self, library_path):
        self._api = ctypes.CDLL(str(library_path))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self._api, name)
            function.restype, function.argtypes = result, arguments
        self._owned = []

    def multiply(self, kind, weights, inputs, *, stock, threads=2):
        api, (rows, width) = self._api, weights.shape
        packed = np.empty(rows * api.ggml_row_size(QUANTISED[kind], width), np.uint8)
        api.ggml_quantize_chunk(
            QUANTISED[kind], weights.ctypes.data, packed.ctypes.data, 0, rows, width, None
        )
        place = None if stock else api._Z35ggml_backend_cpu_repack_buffer_typev()
        matrix = self._tensor(packed, QUANTISED[kind], weights.shape, place)
        context = self._context()
        product = api.ggml_mul_mat(context, matrix, self._tensor(inputs))
        return self._compute(context, product, (*inputs.shape[:-1], rows), stock, threads)

    def attend(self, queries, keys, values, mask, rows=None, *, stock, threads=2, **extra):
        """`queries` is by slice, head and token; `keys` and `values` are by head and cell."""
        api, context = self._api, self._context()
        given = [self._tensor(each) for each in (queries, keys, values, mask)]
        slices, heads, tokens, width = queries.shape
        scales = (width**-0.5, extra.get("max_bias", 0), extra.get("soft_cap", 0))
        if rows is None:
            result = api.ggml_flash_attn_ext(context, *given, *scales)
        else:
            given.append(self._tensor(rows))
            result = api.ggml_flash_attn_ext_rows(context, *given, *scales)
        if "sinks" in extra:
            api.ggml_flash_attn_ext_add_sinks(result, self._tensor(extra["sinks"]))
        shape = (slices, tokens, heads, values.shape[-1])
        return self._compute(context, result, shape, stock, threads)

    def _context(self):
        context = self._api.ggml_init(_InitParams(1 << 20, None, True))
        self._owned.append((self._api.ggml_free, context))
        return context

    def _allocate(self, context, place=None):
        place = place or self._api.ggml_backend_cpu_buffer_type()
        buffer = self._api.ggml_backend_alloc_ctx_tensors_from_buft(context, place)
        self._owned.append((self._api.ggml_backend_buffer_free, buffer))

    def _tensor(self, data, kind=None, shape=None, place=None):
        context, sizes = self._context(), np.array((shape or data.shape)[::-1], np.int64)
        kind = _TYPES[data.dtype.name] if kind is None else kind
        tensor = self._api.ggml_new_tensor(context, kind, len(sizes), sizes.ctypes.data)
        self._allocate(context, place)
        data = np.ascontiguousarray(data)
        self._api.ggml_backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)
        return tensor

    def _compute(self, context, tensor, shape, stock, threads):
        api, result = self._api, np.empty(shape, np.float32)
        graph, backend = api.ggml_new_graph(context), api.ggml_backend_cpu_init()
        self._owned.append((api.ggml_backend_free, backend))
        api.ggml_build_forward_expand(graph, tensor)
        self._allocate(context)
        api.ggml_backend_cpu_set_n_threads(backend, threads)
        api.ggml_backend_cpu_set_use_ref(backend, stock)
        assert api.ggml_backend_graph_compute(backend, graph) == 0
        assert api.ggml_nbytes(tensor) == result.nbytes
        api.ggml_backend_tensor_get(tensor, result.ctypes.data, 0, result.nbytes)
        while self._owned:
            free, pointer = self._owned.pop()
            free(pointer)
        return result
