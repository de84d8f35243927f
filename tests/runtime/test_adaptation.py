"""llama.cpp's flags for adapters, positions and the placing of weights."""

import numpy as np
import pytest
from support import tiny as tiny_models
from support.driving import feed, nmse

from entropy_sampler import EntropySampler, ModelError, SettingsError
from entropy_sampler.bench.common import command_line
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.runtime.models import max_length, open_context, open_model

TOKENS = list(range(97, 117))
FREQUENCIES = 10000.0 ** -(np.arange(8) / 8)


def row_of(model, **given):
    options = LoadOptions(model=str(model.path)).updated(given)
    with open_model(options) as loaded, open_context(loaded, options, 256, 1) as context:
        return feed(context, TOKENS)


@pytest.fixture
def adapter(tmp_path):
    return str(tiny_models.write_adapter(tmp_path / "a.gguf"))


def test_an_adapter_applies_by_its_scale(tiny, adapter):
    base = row_of(tiny)
    whole, half = row_of(tiny, lora=adapter), row_of(tiny, lora_scaled=f"{adapter}:0.5")
    assert nmse(whole, base) > 0.1
    assert nmse(half - base, (whole - base) / 2) < 1e-8


def test_a_prompt_cache_is_not_shared_with_an_adapted_model(tiny, adapter, tmp_path, capsys):
    for options in ({}, {"lora": adapter}, {"lora": adapter, "rope_scale": 2}):
        with EntropySampler(tiny.path, prompt_cache=tmp_path / "cache", **options) as sampler:
            sampler.generate("Once upon a time", 1)
        assert ("other adapters or RoPE flags" in capsys.readouterr().err) == bool(options)


@pytest.mark.parametrize(
    ("given", "frequencies"),
    [
        ({"rope_scale": 4}, FREQUENCIES / 4),
        ({"rope_freq_scale": 0.5, "rope_scaling": "linear"}, FREQUENCIES / 2),
        ({"rope_freq_base": 100}, 100.0 ** -(np.arange(8) / 8)),
        ({"rope_scale": 4, "rope_scaling": "none"}, FREQUENCIES),
        ({"mmap": False, "ubatch_size": 16, "device": "none"}, FREQUENCIES),
        (
            {"mlock": True, "n_cpu_moe": 2, "override_tensor": "ffn_(up){1,2}=cpu,q=CPU"},
            FREQUENCIES,
        ),
    ],
)
def test_the_flags_give_the_logits_that_they_should(tiny, given, frequencies):
    assert nmse(row_of(tiny, **given), tiny_models.forward(TOKENS, frequencies)) < 1e-6


@pytest.mark.parametrize(
    "change",
    [
        {"yarn_orig_ctx": 16},
        {"yarn_ext_factor": 0.3},
        {"yarn_attn_factor": 2},
        {"yarn_beta_fast": 200},
        {"yarn_beta_slow": 20},
    ],
)
def test_each_of_yarns_flags_reaches_the_model(tiny, change):
    yarn = {"rope_scaling": "yarn", "rope_scale": 4}
    if "yarn_attn_factor" in change:
        yarn["yarn_ext_factor"] = 0  # With any other, libllama computes that factor itself.
    assert nmse(row_of(tiny, **yarn, **change), row_of(tiny, **yarn)) > 1e-6


def test_stretching_lifts_the_limit_on_the_context(tiny):
    assert max_length(tiny, LoadOptions(n_ctx=10_000)) == 4096
    assert max_length(tiny, LoadOptions(n_ctx=10_000, rope_scale=2)) == 8192


def test_tokens_that_the_file_suppresses_are_never_written(tiny, tmp_path):
    if tiny.library.api.llama_vocab_get_suppress_tokens is None:
        pytest.skip("this build knows of no such list")
    fields = {"tokenizer.ggml.suppress_tokens": [t for t in range(320) if t != ord("z")]}
    with EntropySampler(
        tiny_models.rewrite_gguf(tiny.path, tmp_path / "m.gguf", fields=fields)
    ) as s:
        assert s.generate("Once", 5) == "zzzzz"


@pytest.mark.parametrize(
    ("given", "error", "cause"),
    [
        ({"device": "CUDA7"}, SettingsError, "no GPU 'CUDA7'"),
        ({"override_tensor": "exps"}, SettingsError, "PATTERN=CPU"),
        ({"override_tensor": "exps=TPU"}, SettingsError, "It has: .*CPU"),
        ({"override_tensor": "(=CPU"}, ModelError, "--override-tensor"),
        ({"lora": "none.gguf"}, ModelError, "cannot read .*none.gguf"),
        ({"lora_scaled": "a.gguf"}, SettingsError, "FILE:0.5"),
        ({"rope_scale": 2, "rope_freq_scale": 0.5}, SettingsError, "one setting"),
    ],
)
def test_a_faulty_flag_is_refused(tiny, given, error, cause):
    with pytest.raises(error, match=cause):
        EntropySampler(tiny.path, **given)


def test_a_model_is_no_adapter(tiny):
    with pytest.raises(ModelError, match="cannot apply"):
        EntropySampler(tiny.path, lora=tiny.path)


def test_a_benchmarks_child_gets_the_same_options():
    words = command_line("serve", options=LoadOptions(mmap=False, lora=("a", "b"), mlock=True))
    assert words[-4:] == ["--no-mmap", "--mlock", "--lora=a", "--lora=b"]
