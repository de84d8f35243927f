"""Released sequence ids keep their cells, so that a fork copies only its tail."""

import random

import pytest
from support.architectures import write_model
from support.driving import alone, feed, nmse

from entropy_sampler.engine.kv_cache import KvCache
from llama_capi import Context, Model

PROMPT = list(b"It was a dark and stormy night")


@pytest.mark.parametrize("seed", range(8))
def test_any_order_of_forks_and_releases_gives_a_fresh_prefills_logits(tiny, seed):
    chance = random.Random(seed)
    with Context(tiny, n_ctx=512, n_seq_max=5, n_threads=1) as context:
        cache, live = KvCache(context), []
        for _ in range(150):
            sequence, action = chance.choice(live or [None]), chance.random()
            if cache.free_ids and (not sequence or action < 0.35):
                live.append(sequence.fork() if sequence and action > 0.03 else cache.lease())
            elif action < 0.6:
                live.remove(sequence)
                sequence.release()
            elif action < 0.7:
                assert sequence.truncate(max(0, sequence.length - 2))
            else:
                tokens = chance.choices(range(33, 120), k=2)
                row = feed(context, tokens, sequence=sequence.seq_id)
                for token in tokens:
                    sequence.append(token)
                with Context(tiny, n_ctx=256, n_threads=1) as fresh:
                    assert nmse(row, feed(fresh, sequence.tokens())) < 1e-5
            assert all(context.positions(each.seq_id) == range(each.length) for each in live)
            longest = max((each.length for each in live), default=0)
            assert all(len(context.positions(seq_id)) <= longest for seq_id in cache.free_ids)


def test_cells_that_a_failed_decode_left_are_not_kept(tiny):
    with Context(tiny, n_ctx=256, n_seq_max=2, n_threads=1) as context:
        prefix = KvCache(context).lease()
        feed(context, PROMPT[:1], sequence=prefix.seq_id)
        prefix.append(PROMPT[0])
        failed = prefix.fork()
        feed(context, PROMPT, sequence=failed.seq_id)
        failed.release()
        assert context.positions(prefix.fork().seq_id) == range(1)


def whole_copies(engine, monkeypatch, tokens):
    starts, copy = [], engine.context.copy_sequence
    monkeypatch.setattr(
        engine.context, "copy_sequence", lambda *ids: (starts.append(ids[2]), copy(*ids))
    )
    alone(engine, PROMPT, "article", fork_width=4, max_tokens=tokens, ignore_eos=True)
    return starts.count(0)


def test_each_id_is_copied_whole_only_once(tiny, make_engine, monkeypatch):
    assert 4 <= whole_copies(make_engine(tiny), monkeypatch, 60) <= 7


@pytest.mark.parametrize("architecture", ["gemma3", "mamba", "jamba"])
def test_windows_and_recurrent_states_are_copied_only_whole(library, tmp_path, architecture):
    path = write_model(tmp_path / "model.gguf", architecture)
    with Model(library, path) as model, Context(model, n_ctx=256, n_seq_max=2) as context:
        feed(context, PROMPT[:2])
        context.copy_sequence(0, 1)
        feed(context, PROMPT[2:])
        with pytest.raises(ValueError, match="only whole"):
            context.copy_sequence(0, 1, 2)
