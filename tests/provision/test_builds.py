"""The binding on each supported build, and the layouts that it must refuse."""

import ctypes
import json
import os
import platform
import shutil
import struct
import subprocess
import sys

import pytest
from support.driving import ROOT

from entropy_sampler.provision import conda_forge, native
from entropy_sampler.provision.backends import can_compile
from entropy_sampler.provision.builds import native_build
from entropy_sampler.provision.cache import cache_home, make_once
from llama_capi import LibraryError, find_library_file
from llama_capi.declarations import (
    FILE_TYPES,
    GGML_TYPES,
    LOAD_MODES,
    ROPE_SCALINGS,
    SPLIT_MODES,
    DeviceProps,
    RawBatch,
    TensorHead,
)
from llama_capi.layout import locate_context_fields, locate_model_fields

LAYOUTS = """
import json, sys, llama_capi
library = llama_capi.load_library(sys.argv[1])
print(json.dumps({"llama_context_params": library.context_layout,
                  "llama_model_params": library.model_layout}))
"""
CONTEXT_FIELDS = (
    "n_ctx", "n_batch", "n_ubatch", "n_seq_max", "n_threads", "n_threads_batch", "flash_attn_type",
    "type_k", "type_v", "kv_unified", "swa_full", "rope_scaling_type", "rope_freq_base",
    "rope_freq_scale", "yarn_ext_factor", "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow",
    "yarn_orig_ctx", "cb_eval", "n_outputs_max",
)  # fmt: skip
MODEL_FIELDS = (
    "n_gpu_layers", "split_mode", "devices", "tensor_buft_overrides", "main_gpu", "tensor_split",
    "load_mode", "use_mmap", "use_mlock",
)  # fmt: skip


@pytest.fixture(scope="module", params=["f5e6915", "7880", "8646", "9222"])
def prefix(request, library):
    if request.param == "f5e6915":
        if not can_compile("cpu"):
            pytest.skip("the native build needs a C++ compiler")
        native_build().install()
        return native_build().prefix
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("conda-forge's builds are checked on x86-64 Linux")
    target, spec = cache_home() / "test-builds" / request.param, f"llama.cpp =={request.param} cpu*"
    make_once(target, lambda draft, scratch: conda_forge.install(spec, draft, scratch, target))
    return target


def test_our_offsets_are_the_headers(prefix, tmp_path):
    compiler = shutil.which("cc")
    if compiler is None:
        pytest.skip("needs a C compiler")
    layouts = json.loads(subprocess.check_output([sys.executable, "-c", LAYOUTS, prefix]))
    context, model = layouts["llama_context_params"], layouts["llama_model_params"]
    assert [name for name in CONTEXT_FIELDS if name not in context] in ([], ["n_outputs_max"])
    assert [name for name in MODEL_FIELDS if name not in model] in (
        ["load_mode"],
        ["use_mmap", "use_mlock"],
    )
    layouts["ggml_tensor"] = {n: getattr(TensorHead, n).offset for n, _ in TensorHead._fields_}
    layouts["llama_batch"] = {name: getattr(RawBatch, name).offset for name, _ in RawBatch._fields_}
    layouts["ggml_backend_dev_props"] = {
        name: getattr(DeviceProps, name).offset for name, _ in DeviceProps._fields_
    }
    checks = [
        f"offsetof(struct {name}, {field}) == {offset}"
        for name, fields in layouts.items()
        for field, offset in fields.items()
    ]
    checks += [f"sizeof(struct {name}) <= 512" for name in layouts]
    checks += [
        "sizeof(struct llama_batch) == 56",
        f"sizeof(struct ggml_backend_dev_props) <= {ctypes.sizeof(DeviceProps)}",
        *(f"GGML_TYPE_{name.upper()} == {value}" for name, value in GGML_TYPES.items()),
        *(f"LLAMA_SPLIT_MODE_{name.upper()} == {value}" for name, value in SPLIT_MODES.items()),
        *(f"LLAMA_FTYPE_MOSTLY_{name} == {value}" for name, value in FILE_TYPES.items()),
        *(f"LLAMA_ROPE_SCALING_TYPE_{n.upper()} == {v}" for n, v in ROPE_SCALINGS.items()),
        *(
            f"LLAMA_LOAD_MODE_{n.upper()} == {v}"
            for n, v in LOAD_MODES.items()
            if "load_mode" in model
        ),
        "LLAMA_STATE_SEQ_FLAGS_SWA_ONLY == 1 && LLAMA_ROPE_TYPE_NONE == -1",
        "offsetof(struct llama_model_quantize_params, ftype) == 4",
        "sizeof(struct llama_model_quantize_params) <= 512",
        "LLAMA_ROPE_TYPE_NORM == 0 && LLAMA_ROPE_TYPE_NEOX == 2",
        "GGML_LOG_LEVEL_ERROR == 4 && GGML_LOG_LEVEL_CONT == 5",
        "GGML_BACKEND_DEVICE_TYPE_GPU == 1 && GGML_BACKEND_DEVICE_TYPE_IGPU == 2",
        "LLAMA_VOCAB_TYPE_NONE == 0 && LLAMA_VOCAB_TYPE_BPE == 2",
        "LLAMA_TOKEN_ATTR_UNKNOWN == 1 && LLAMA_TOKEN_ATTR_CONTROL == 8",
        "LLAMA_FLASH_ATTN_TYPE_DISABLED == 0 && LLAMA_FLASH_ATTN_TYPE_ENABLED == 1",
    ]
    lines = ["#include <llama.h>", *(f'_Static_assert({check}, "{check}");' for check in checks)]
    (tmp_path / "check.c").write_text("\n".join(lines))
    command = [compiler, "-std=c11", "-fsyntax-only", "-I", prefix / "include", "check.c"]
    outcome = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert outcome.returncode == 0, outcome.stderr


def test_the_bindings_tests_pass(prefix):
    outcome = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "tests/binding/test_binding.py"],
        cwd=ROOT,
        env={**os.environ, "LLAMA_CPP_LIB": str(prefix)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr


def test_no_library_is_loaded_from_the_current_folder(prefix, tmp_path):
    for name in ("libstdc++.so.6", "libgomp.so.1", "libgcc_s.so.1"):
        (tmp_path / name).write_text("Not a library.")
    command = [sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])"]
    subprocess.run([*command, find_library_file(prefix)], cwd=tmp_path, check=True)


@pytest.mark.skipif(not (native.can_patch() and can_compile("cpu")), reason="AMX is of x86-64")
def test_the_native_build_leaves_out_amx(tmp_path):
    (source := tmp_path / "llama.cpp").mkdir()
    (source / "check.c").write_text("#if __AMX_INT8__ || !__AMX_TILE__\n#error\n#endif\n")
    (source / "CMakeLists.txt").write_text(
        "add_library(llama check.c)\ntarget_compile_options(llama PRIVATE -march=sapphirerapids)\n"
    )
    (tmp_path / "CMakeLists.txt").write_text(native._PROJECT)
    native._compile(tmp_path, tmp_path / "build", "cpu")
    assert (tmp_path / "build/llama.cpp/libllama.so").exists()


@pytest.fixture
def defaults(library):
    return bytes(library.api.llama_context_default_params())


def test_a_newer_layout_is_followed(library, defaults):
    known = library.context_layout
    grown = defaults[:16] + bytes(8) + defaults[16 : known["type_k"]] + bytes(8)
    found = locate_context_fields(grown + defaults[known["type_k"] :])
    assert found["n_threads"] == known["n_threads"] + 8
    assert found["kv_unified"] == known["kv_unified"] + 16


@pytest.mark.parametrize(
    ("field", "shift", "value"),
    [
        ("n_batch", 0, 1024),
        ("n_threads", 0, 8),
        ("n_threads_batch", 4, 4),
        ("flash_attn_type", 4, -1),
        ("type_v", 4, 1),
        ("kv_unified", 0, 1),
    ],
)
def test_an_unknown_or_ambiguous_layout_is_refused(library, defaults, field, shift, value):
    changed = bytearray(defaults)
    struct.pack_into("=i", changed, library.context_layout[field] + shift, value)
    with pytest.raises(LibraryError, match="cannot identify"):
        locate_context_fields(bytes(changed))


def test_an_unknown_model_layout_is_refused(library):
    with pytest.raises(LibraryError, match="n_gpu_layers"):
        locate_model_fields(bytes(8) + bytes(library.api.llama_model_default_params()))
