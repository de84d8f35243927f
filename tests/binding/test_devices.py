"""The options for GPUs, attention and the cache. Without a GPU, only their passage is checked."""

import ctypes
import struct

import pytest
from support.architectures import write_model
from support.driving import feed, nmse

from entropy_sampler import EntropySampler, ModelError, SettingsError
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.runtime.models import open_context, open_model
from llama_capi import Device, Library, Model


@pytest.fixture
def two_gpus(library, monkeypatch):
    monkeypatch.setattr(Library, "devices", [Device(f"GPU{n}", "", True, 0) for n in range(2)])


def test_the_choice_of_gpus_reaches_libllama(tiny, two_gpus, monkeypatch):
    layout, seen = tiny.library.model_layout, []

    def load(_path, params):
        (shares,) = struct.unpack_from("=Q", params, layout["tensor_split"])
        seen.extend(
            struct.unpack_from("=i", params, layout[name])[0] for name in ("split_mode", "main_gpu")
        )
        seen.append((ctypes.c_float * 3).from_address(shares)[:])

    monkeypatch.setattr(tiny.library.api, "llama_model_load_from_file", load)
    monkeypatch.setattr(tiny.library.log, "take_errors", lambda: "cudaMalloc failed: out of memory")
    with pytest.raises(ModelError, match="lower --n-gpu-layers"):
        EntropySampler(tiny.path, split_mode="row", main_gpu=1, tensor_split="3,1")
    assert seen == [2, 1, [3, 1, 0]]
    refusal = "error loading model: device CUDA0 does not support split buffers"
    monkeypatch.setattr(tiny.library.log, "take_errors", lambda: refusal)
    with pytest.raises(ModelError, match="has no --split-mode row"):
        EntropySampler(tiny.path, split_mode="row", tensor_split="3,1")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"main_gpu": 2}, "past the 2 GPUs"),
        ({"tensor_split": "1,1,1"}, "past the 2 GPUs"),
        ({"tensor_split": "half"}, "numbers such as 3,1"),
        ({"tensor_split": "0,0"}, "not all 0"),
        ({"tensor_split": "nan,1"}, "0 or more"),
        ({"cache_type_k": "q8_0", "flash_attn": "off"}, "needs flash attention"),
        ({"cache_type_v": "q9"}, "cache_type_v"),
    ],
)
def test_a_faulty_choice_is_refused(tiny, two_gpus, options, cause):
    with pytest.raises(SettingsError, match=cause):
        EntropySampler(tiny.path, **options)


def test_without_a_gpu_the_choice_is_only_a_warning(tiny, capsys):
    if tiny.library.has_gpu:
        pytest.skip("there is a GPU")
    open_model(LoadOptions(model=str(tiny.path), split_mode="none", main_gpu=1)).close()
    assert "sees no GPU" in capsys.readouterr().err


def test_a_quantised_cache_is_smaller_and_close(tiny, tmp_path):
    def run(model, **options):
        with open_context(model, LoadOptions(threads=1, **options), 256, 1) as context:
            feed(context, list(range(260, 300)))
            return feed(context, [300]), len(context.save_sequence(0))

    with Model(tiny.library, write_model(tmp_path / "m.gguf", "gemma3")) as model:
        exact, size = run(model)
        for kinds in (("q8_0", "q8_0"), ("q8_0", "f16"), ("bf16", "bf16")):
            row, smaller = run(model, cache_type_k=kinds[0], cache_type_v=kinds[1])
            assert (0 < nmse(row, exact) < 0.01, smaller < 0.6 * size) == (True, True)
    with pytest.raises(ModelError, match="Choose other cache types"):  # Its heads are too narrow.
        run(tiny, cache_type_k="q8_0")
