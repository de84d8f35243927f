"""Caches that forks do not multiply, and fitting a model to a GPU's free memory."""

from dataclasses import replace

import numpy as np
import pytest
from support.architectures import write_model
from support.driving import Run, alone, drain

from entropy_sampler.bench.caches import cache_megabytes
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.runtime import placement as fitting
from entropy_sampler.runtime.engines import open_engine
from entropy_sampler.runtime.footprint import Footprint, Layer
from entropy_sampler.runtime.sizes import Capacity
from llama_capi import Device, Library, Model

SERVE = Capacity(parallel=8, cached_prefixes=32)


@pytest.fixture(scope="module")
def sliding(library, tmp_path_factory):
    path = tmp_path_factory.mktemp("sliding") / "m.gguf"
    with Model(library, write_model(path, "gemma3", window=200, length=32_768)) as model:
        yield model


def prompt(seed, length):
    return np.random.default_rng(seed).integers(259, 300, length).tolist()


def test_a_small_window_cache_writes_the_same_texts(sliding, make_engine):
    settings = [{"alpha": 0.5}, {"banned_strings": ["a", "he"]}, {"contrast_premise": 1}, {}] * 2
    texts = []
    for is_full in (True, False):
        options = {"swa_full": is_full, "draft_lookup": True}
        engine = make_engine(sliding, 8192, drafts=options, parallel=8, cached_prefixes=8)
        assert engine.context.windows == (None if is_full else 5)
        first = alone(engine, prompt(0, 1500), max_tokens=300, ignore_eos=True).result
        again = alone(engine, prompt(0, 1500) + first.token_ids + [260], max_tokens=5).result
        assert again.stats.cached_tokens >= 1799
        runs = [
            Run(engine, prompt(seed, 700), max_tokens=250, ignore_eos=True, **own)
            for seed, own in enumerate(settings)
        ]
        drain(engine)
        texts.append([first.token_ids, again.token_ids, *(run.result.token_ids for run in runs)])
    assert texts[0] == texts[1]


def test_a_long_text_never_reads_its_window_again(sliding, make_engine):
    engine = make_engine(sliding, 4096)
    stats = alone(engine, prompt(1, 50), max_tokens=2500, ignore_eos=True, alpha=0).result.stats
    assert engine.context.windows
    assert stats.rows < 3 * 2500


def test_the_sizes_for_the_real_shapes():
    options = LoadOptions()
    for cells in (8192, 32_768, 131_072):  # Gemma 3 27B has 10 full layers, and 52 that slide.
        windows = SERVE.windows("gemma3", 1024, cells + 256, options)
        ours, theirs = 10 * (cells + 256) + 52 * (windows * 1024 + 512), 10 * cells + 52 * 4608
        assert ours <= 1.25 * theirs
    assert SERVE.windows("gemma3", 1024, 4096 + 256, options) is None
    assert SERVE.seq_ids(is_recurrent=True) == 80 // 4


@pytest.mark.parametrize("architecture", ["gemma3", "jamba", "mamba"])
def test_the_estimate_of_the_cache_is_what_libllama_takes(library, tmp_path, architecture):
    path = write_model(tmp_path / "m.gguf", architecture, 12, window=256, length=32_768)
    options = LoadOptions(n_ctx=8000)
    with Model(library, path) as model:
        taken = cache_megabytes(lambda: open_engine(model, options, SERVE).context)
    layers = Footprint(library, path).layers(options, SERVE)
    assert sum(layer.cache for layer in layers) / 2**20 == pytest.approx(sum(taken), rel=0.01)
    assert 0.8 < sum(layer.weights for layer in layers) / path.stat().st_size < 1


@pytest.fixture
def fit(sliding, monkeypatch):
    def with_free(spare_bytes, **given):
        free = fitting._MARGIN + spare_bytes
        monkeypatch.setattr(Library, "devices", [Device("GPU0", "", True, 1 << 34, free)])
        options = LoadOptions(model=str(sliding.path)).updated(given)
        chosen = fitting.place_on_gpus(options, SERVE)
        return chosen.n_gpu_layers, chosen.n_ctx

    return with_free


def test_the_layers_and_the_context_follow_the_free_memory(sliding, fit, capsys):
    def needs(n_ctx):
        model = Footprint(sliding.library, sliding.path)
        layers = model.layers(LoadOptions(n_ctx=n_ctx), SERVE)
        return model.output + sum(layer.weights + layer.cache for layer in layers)

    assert fit(needs(32_768)) == (-1, 32_768)
    assert "all 7 layers there, and a context of 32768" in capsys.readouterr().err
    assert fit(needs(16_384) - 1) == (-1, 8192)
    assert fit(needs(4096)) == (-1, 4096)
    assert fit(needs(4096) - 1) == (6, 4096)
    assert "runs more slowly on the CPU" in capsys.readouterr().err
    assert fit(0) == (0, 4096)
    assert fit(needs(32_768), n_ctx=2000) == (-1, 2000)
    assert fit(needs(4096), n_ctx=8192) == (4, 8192)
    assert fit(0, n_gpu_layers=-1) == fit(0, device="none") == fit(0, fit="off") == (-1, 4096)


def test_experts_leave_the_gpu_before_layers_do(sliding, fit, monkeypatch, capsys):
    layers = Footprint.layers

    def with_experts(*arguments):
        return [replace(each, weights=1 << 30, experts=1 << 30) for each in layers(*arguments)]

    monkeypatch.setattr(Footprint, "layers", with_experts)
    assert fit(9 << 29) == (-1, 32_768)
    assert "with the experts of 2 on the CPU" in capsys.readouterr().err


GIB = 1 << 30


@pytest.fixture
def place(sliding, monkeypatch):
    """A model of 40 layers and 1 GiB a layer, whose cache takes 2 GiB at a context of 32,768."""

    def on(gpus, experts=0.0):
        def layers(_, options, __):
            return [Layer(GIB, int(experts * GIB), 2 * GIB * options.n_ctx // 32_768 // 40)] * 40

        monkeypatch.setattr(Footprint, "layers", layers)
        monkeypatch.setattr(Library, "devices", gpus)
        return fitting.place_on_gpus(LoadOptions(model=str(sliding.path)), SERVE)

    return on


def gpu(name, gibibytes, **facts):
    return Device(name, "", True, 1 << 36, fitting._MARGIN + int(gibibytes * GIB), **facts)


@pytest.mark.parametrize("is_integrated", [False, True])
def test_a_card_that_two_backends_list_counts_once(place, is_integrated):
    facts = {"is_integrated": is_integrated, "bus_id": None if is_integrated else "0000:01:00.0"}
    twice = place([gpu("CUDA0", 24, **facts), gpu("Vulkan0", 24, **facts)])
    assert twice == place([gpu("CUDA0", 24)])
    assert 0 < twice.n_gpu_layers <= 24
    assert place([gpu("CUDA0", 24, bus_id="a"), gpu("Vulkan0", 24, bus_id="b")]).n_gpu_layers == -1


def test_with_experts_on_the_cpu_each_card_gets_what_it_can_hold(place):
    rooms = (12, 8)
    chosen = place([gpu(f"CUDA{n}", room) for n, room in enumerate(rooms)], experts=0.95)
    assert (chosen.n_gpu_layers, 0 < chosen.n_cpu_moe < 40) == (-1, True)
    # As libllama assigns the layers, of which the last is the output.
    shares = np.array(chosen.tensor_split.split(","), np.float32)
    cards = np.searchsorted(shares.cumsum() / shares.sum(), np.arange(41, dtype="f4") / 41, "right")
    sizes = np.where(np.arange(40) < chosen.n_cpu_moe, 0.05, 1) + chosen.n_ctx / 32_768 / 20
    taken = np.bincount(cards[:40], sizes)
    assert np.all((taken <= rooms) & (taken > np.array(rooms) - 2))


def test_a_model_that_partly_fits_still_gets_a_long_context(place):
    chosen = place([gpu("CUDA0", 24)])
    assert (chosen.n_ctx, chosen.n_gpu_layers) == (32_768, 23)


def test_latent_attention_caches_no_values(sliding):
    model, options = Footprint(sliding.library, sliding.path), LoadOptions()
    usual = model.layers(options, SERVE)[0].cache
    model._metadata["gemma3.attention.key_length_mla"] = 192
    assert model.layers(options, SERVE)[0].cache == usual / 2
