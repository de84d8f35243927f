"""The native build's kernels for a few rows, against the ones that llama.cpp has."""

import numpy as np
import pytest
from support.ggml_ops import QUANTISED, Ggml

from entropy_sampler.provision import machine, native
from entropy_sampler.provision.identity import library_fingerprint
from entropy_sampler.provision.libraries import find_library
from llama_capi import Library


@pytest.fixture(scope="module")
def ggml(library):
    found = find_library()
    if not (native.can_patch() and machine.find_compiler() and found.source == "native"):
        pytest.skip("the library in use is not a native build for x86-64")
    assert native.PATCH_FEATURE in library.features, "run `entropy-sampler setup native`"
    return Ggml(library.path)


@pytest.fixture
def normal():
    random = np.random.default_rng(0)
    return lambda *shape: random.standard_normal(shape, np.float32)


@pytest.mark.parametrize("kind", QUANTISED)
@pytest.mark.parametrize("tokens", [*[(n,) for n in range(1, 10)], (75,), (2, 3, 5)], ids=str)
def test_products_are_the_stock_kernels(ggml, normal, kind, tokens):
    weights, inputs = normal(48, 768), normal(*tokens, 768)
    inputs[..., 256:512] = 0
    inputs[..., 7] *= 50
    ours, stock = (ggml.multiply(kind, weights, inputs, stock=s) for s in (False, True))
    np.testing.assert_allclose(ours, stock, atol=2e-6 * np.abs(stock).max())


@pytest.mark.parametrize("kind", QUANTISED)
def test_the_largest_quants_do_not_saturate(ggml, normal, kind):
    weights, inputs = np.sign(normal(16, 256)), np.ones((2, 256), np.float32)
    weights[0], inputs[1] = 1, -1
    ours, stock = (ggml.multiply(kind, weights, inputs, stock=s) for s in (False, True))
    np.testing.assert_allclose(ours, stock, atol=1e-3)


@pytest.mark.parametrize("kind", QUANTISED)
def test_a_token_s_product_depends_on_neither_the_batch_nor_the_threads(ggml, normal, kind):
    weights, inputs = normal(96, 512), normal(13, 512)
    together = ggml.multiply(kind, weights, inputs, stock=False, threads=3)
    for token in (0, 7, 12):
        one = ggml.multiply(kind, weights, inputs[token : token + 1], stock=False, threads=1)
        np.testing.assert_array_equal(one[0], together[token])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("seen", [0.02, 0.5, 1])
@pytest.mark.parametrize(
    ("slices", "tokens", "heads", "widths"),
    [(1, 1, (4, 4), (64, 64)), (1, 37, (6, 2), (128, 128)), (5, 4, (3, 1), (96, 48))],
)
def test_attention_is_the_stock_kernel_s(
    ggml, normal, slices, tokens, heads, widths, seen, threads
):
    random, cells = np.random.default_rng(1), 304
    queries = 3 * normal(slices, heads[0], tokens, widths[0]).astype("f2").astype("f4")
    keys, values = (normal(heads[1], cells, width).astype("f2") for width in widths)
    rows = random.integers(0, cells, (slices, 256), np.int32) if slices > 1 else None
    shape = (slices, 1, tokens, cells if rows is None else 256)
    mask = np.where(random.random(shape) < seen, normal(*shape), -np.inf).astype("f2")
    if tokens > 1:
        mask[0, 0, 1] = -np.inf
    given = (queries, keys, values, mask, rows)
    ours, stock = (ggml.attend(*given, stock=s, threads=threads) for s in (False, True))
    assert not np.array_equal(ours, stock), "the stock kernel ran both times"
    np.testing.assert_allclose(ours, stock, atol=2e-5)


@pytest.mark.parametrize(
    "extra",
    [{"soft_cap": 2.0}, {"soft_cap": 0.01}, {"max_bias": 8.0}, {"sinks": np.arange(6, dtype="f4")}],
    ids=lambda extra: next(iter(extra)),
)
def test_attention_with_a_soft_cap_alibi_or_sinks(ggml, normal, extra):
    queries, keys, values = normal(1, 6, 3, 64), normal(2, 80, 64), normal(2, 80, 64)
    mask = np.where(normal(1, 1, 3, 80) < 0, normal(1, 1, 3, 80), -np.inf).astype("f2")
    given = (queries.astype("f2").astype("f4"), keys.astype("f2"), values.astype("f2"), mask)
    ours, stock = (ggml.attend(*given, stock=s, **extra) for s in (False, True))
    assert not np.array_equal(ours, stock), "the stock kernel ran both times"
    np.testing.assert_allclose(ours, stock, atol=2e-5)


def test_caches_tell_the_patched_build_from_the_other(ggml, library, monkeypatch):
    patched = library_fingerprint(library)
    monkeypatch.setattr(Library, "features", [])
    assert library_fingerprint(library) != patched
