"""The binding on the library in use. test_builds.py runs this file on each supported build."""

import gc
import subprocess
import sys

import numpy as np
import pytest
from support import tiny as tiny_models
from support.driving import alone, feed, nmse

import llama_capi
from llama_capi import Batch, CacheFullError, ClosedError, Context, DecodeError, Model, ModelError
from llama_capi.quantize import quantize

PROMPT = list(b"Once upon")


def batch_of(*entries):
    batch = Batch(max(1, len(entries)))
    for entry in entries:
        batch.add(*entry)
    return batch


@pytest.fixture(autouse=True, params=["llama_process", "llama_decode"])
def _each_way_to_decode(request, library, monkeypatch):
    if getattr(library.api, request.param) is None:
        pytest.skip(f"this build has no {request.param}")
    other = "llama_decode" if request.param == "llama_process" else "llama_process"
    monkeypatch.setattr(library.api, other, None)


@pytest.fixture
def context(tiny):
    with Context(tiny, n_ctx=256, n_batch=64, n_seq_max=4, n_threads=2) as context:
        yield context


def test_importing_loads_nothing():
    code = "import ctypes, numpy; ctypes.CDLL = None; import llama_capi, entropy_sampler.sampler"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_library_describes_itself(library):
    assert "CPU" in [device.name for device in library.devices]
    assert library.features
    assert all(feature.replace("_", "").isalnum() for feature in library.features)


def test_a_second_library_is_refused(library, tmp_path):
    assert llama_capi.load_library(library.path.parent) is library
    (tmp_path / "libllama.so").touch()
    with pytest.raises(llama_capi.LibraryError, match="already uses"):
        llama_capi.load_library(tmp_path)


def test_parameters_reach_the_library(tiny):
    with Context(tiny, n_ctx=768, n_batch=96, n_seq_max=7, n_threads=3) as context:
        sizes = (context.n_ctx, context.n_batch, context.n_seq_max, context.n_threads)
    assert sizes == (768, 96, 7, 3)


def test_logits_match_an_independent_forward_pass(tiny):
    expected = tiny_models.forward(PROMPT, 10_000 ** -(np.arange(8) / 8))
    with Context(tiny, n_ctx=256, n_threads=1, flash_attn=False, cache_type="f32") as context:
        assert nmse(feed(context, PROMPT), expected) < 1e-9


def test_rows_are_read_only_views(context):
    context.decode(batch_of((5, 0, 0)))
    assert np.shares_memory(context.logits(0), context.logits(0))
    assert not context.logits(0).flags.writeable


def test_a_copy_outlives_its_source_and_a_suffix_can_be_removed(context):
    expected = feed(context, [*PROMPT, 33])
    assert context.remove_sequence(0, len(PROMPT))
    context.copy_sequence(0, 3)
    context.remove_sequence(0)
    assert (context.positions(0), context.positions(3)) == (range(0), range(len(PROMPT)))
    assert nmse(feed(context, [33], sequence=3), expected) < 1e-5


def test_a_full_cache_is_its_own_error_and_changes_nothing(context):
    for _ in range(4):
        feed(context, [7] * 63)
    with pytest.raises(CacheFullError):
        feed(context, [7] * 5)
    assert context.positions(0) == range(252)
    feed(context, [7] * 4)


def test_a_refused_batch_carries_the_librarys_reason(context):
    feed(context, PROMPT)
    with pytest.raises(DecodeError, match=r"refused the batch: .*position") as caught:
        context.decode(batch_of((5, 100, 0)))
    assert caught.value.code == -1


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda c: feed(c, [1] * 65), "from 1 to 64"),
        (lambda c: c.decode(batch_of()), "from 1 to 64"),
        (lambda c: c.decode(batch_of((1, 0, 4))), "sequence id"),
        (lambda c: c.decode(batch_of((320, 0, 0))), "outside the vocabulary"),
        (lambda c: batch_of((2**32 + 1, 0, 0)), "must each be"),
        (lambda c: batch_of((1, -1, 0)), "must each be"),
        (lambda c: batch_of((1, 0, 0)).add(1, 1, 0), "full"),
        (lambda c: c.copy_sequence(0, 4), "sequence id"),
        (lambda c: c.copy_sequence(-1, 0), "sequence id"),
        (lambda c: (feed(c, [1]), c.copy_sequence(1, 0)), "not empty"),
        (lambda c: (feed(c, [1, 2]), c.copy_sequence(0, 1, 1)), "does not end at"),
        (lambda c: c.remove_sequence(-2), "sequence id"),
        (lambda c: c.positions(300), "sequence id"),
        (lambda c: c.logits(0), "no logits"),
        (lambda c: (feed(c, [1, 2]), c.logits(0)), "no logits"),
        (lambda c: c.model.vocab.piece(320), "outside the vocabulary"),
        (lambda c: c.model.vocab.piece(-1), "outside the vocabulary"),
        (lambda c: c.model.vocab.tokenize("a\ud800"), "U\\+D800"),
        (lambda c: Context(c.model, n_batch=8, n_seq_max=9), "n_seq_max"),
        (lambda c: Context(c.model, n_ctx=8, n_seq_max=9), "n_seq_max"),
        (lambda c: Context(c.model, n_seq_max=257), "n_seq_max"),
        (lambda c: Context(c.model, n_threads=0), "n_threads"),
    ],
)
def test_what_would_abort_raises(context, misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(context)


def test_closing_a_model_closes_its_contexts_and_later_use_raises(library, tiny):
    model = Model(library, tiny.path)
    context = Context(model, n_ctx=256, n_threads=1)
    feed(context, PROMPT)
    model.vocab.piece(65)
    model.close()
    model.close()
    assert context.closed
    for use in (
        lambda: context.decode(batch_of((1, 0, 0))),
        lambda: context.logits(8),
        lambda: context.remove_sequence(0),
        lambda: model.vocab.tokenize("a"),
        lambda: model.vocab.piece(65),
        lambda: model.chat_template,
        lambda: Context(model),
    ):
        with pytest.raises(ClosedError):
            use()


def test_a_row_keeps_its_context_and_model_from_being_collected(library, tiny):
    context = Context(Model(library, tiny.path), n_ctx=256, n_threads=1)
    expected = feed(context, [1])
    row, finalizer = context.logits(0), context._finalizer
    del context
    gc.collect()
    assert finalizer.alive
    assert np.array_equal(row, expected)
    del row
    gc.collect()
    assert not finalizer.alive


def test_text_round_trips_and_control_tokens_need_asking_for(tiny):
    vocab, text = tiny.vocab, " naïve 한글 🙂\0<|im_end|>"
    assert b"".join(map(vocab.piece, vocab.tokenize(text))).decode() == text
    assert vocab.tokenize(text, parse_special=True)[-1] == tiny_models.IM_END
    assert (vocab.piece(tiny_models.IM_END), vocab.text(tiny_models.IM_END)) == (b"", "<|im_end|>")
    assert vocab.end_tokens == {tiny_models.IM_END}
    assert vocab.tokenize("") == []


@pytest.mark.parametrize("character", ["a", " ", "!"])
def test_a_very_long_run_does_not_overflow_the_tokenizers_stack(library, tiny, tmp_path, character):
    fields = {"tokenizer.ggml.pre": "tekken"}
    path = tiny_models.rewrite_gguf(tiny.path, tmp_path / "regex.gguf", fields=fields)
    text = character * (4096 * 25 - 4) + "<|im_end|>"
    with Model(library, path) as model:
        tokens = model.vocab.tokenize(text, parse_special=True)
        assert tokens[-1] == tiny_models.IM_END
        assert "".join(map(model.vocab.text, tokens)) == text


@pytest.mark.parametrize("share", [0.0001, 0.005, 0.9])
def test_a_truncated_model_is_an_error(library, tiny, tmp_path, share):
    data = tiny.path.read_bytes()
    (tmp_path / "cut.gguf").write_bytes(data[: int(len(data) * share)])
    with pytest.raises(ModelError, match="cannot load"):
        Model(library, tmp_path / "cut.gguf")


def test_an_encoder_only_model_is_refused(library, tmp_path):
    path = tiny_models.write_encoder_only(tmp_path / "bert.gguf")
    with Model(library, path) as model, pytest.raises(ModelError, match="encoder-only"):
        Context(model, n_ctx=256, n_seq_max=4)


def test_the_engine_runs_on_this_build(tiny, make_engine):
    engine = make_engine(tiny)
    lazy, full = (
        alone(engine, PROMPT, max_tokens=30, ignore_eos=True, fork_width=3, exhaustive=exhaustive)
        for exhaustive in (False, True)
    )
    assert len(lazy.result.token_ids) == 30
    assert lazy.result.token_ids == full.result.token_ids


def exact_context(model, **options):
    return Context(
        model, **{"n_ctx": 256, "n_seq_max": 4, "flash_attn": False, "cache_type": "f32"} | options
    )


def test_a_restored_sequence_goes_on_as_the_original(tiny):
    with exact_context(tiny) as first, exact_context(tiny, n_ctx=512, n_seq_max=8) as second:
        for token in PROMPT:  # In turns, so that the cells are scattered.
            feed(first, [token], sequence=1)
            feed(first, [token + 1], sequence=2)
        first.copy_sequence(1, 3)
        state = first.save_sequence(1)
        expected = feed(first, [65, 66], sequence=1)
        first.remove_sequence(1)
        feed(second, [9, 9, 9])
        for context, sequence in ((first, 1), (first, 0), (second, 7)):
            context.restore_sequence(sequence, state)
            assert context.positions(sequence) == range(len(PROMPT))
            assert nmse(feed(context, [65, 66], sequence=sequence), expected) < 1e-5


def test_a_state_that_does_not_fit_is_an_error(tiny, context):
    with exact_context(tiny) as exact:
        feed(exact, PROMPT)
        state = exact.save_sequence(0)
        for target, data in (
            (exact, state[:-9]),
            (exact, state + b"!"),
            (exact, b""),
            (context, state),
        ):
            with pytest.raises(llama_capi.StateError):
                target.restore_sequence(1, data)
            assert not target.positions(1)
        with pytest.raises(ValueError, match="not empty"):
            exact.restore_sequence(0, state)
        with pytest.raises(ValueError, match="is empty"):
            exact.save_sequence(1)


def test_a_shift_of_one_layer_equals_a_fresh_prefill(library, make_tiny):
    with Model(library, make_tiny(num_hidden_layers=1)) as model:
        context = Context(model, n_seq_max=2, n_threads=1, flash_attn=False, cache_type="f32")
        feed(context, list(range(40)))
        with pytest.raises(ValueError, match="stop must be"):
            context.remove_span(0, 5, 40)
        context.remove_span(0, 5, 20)
        fresh = feed(context, [*range(5), *range(20, 41)], sequence=1)
        assert nmse(feed(context, [40]), fresh) < 1e-9


def test_quantising(library, tiny, tmp_path):
    quantize(library, tiny.path, tmp_path / "q.gguf", "Q4_0", threads=1)
    with Model(library, tmp_path / "q.gguf") as model:
        assert model.metadata("general.file_type") == "2"
