"""Sliding-window, recurrent and hybrid models: every path against a fresh prefill."""

import random

import numpy as np
import pytest
from support.architectures import write_model
from support.driving import Run, alone, drain, feed, nmse

from entropy_sampler import EntropySampler, Token
from entropy_sampler.prompt.encoder import PromptEncoder
from entropy_sampler.prompt.inputs import ChatPrompt, RawPrompt
from entropy_sampler.sampling.rows import future_entropy
from entropy_sampler.text.words import continues_word
from llama_capi import Context, Model

OPEN = {"confidence_threshold": 1, "top_k": 6, "min_p": 0, "max_tokens": 20, "ignore_eos": True}
OPEN["future_score"] = "entropy"


def text_of(length, seed=0):
    return [1, *random.Random(seed).choices(range(259, 314), k=length - 1)]


def exact_context(model):
    return Context(model, n_ctx=512, n_seq_max=4, n_threads=1, flash_attn=False, cache_type="f32")


@pytest.fixture(scope="module", params=["gemma3", "mamba", "jamba"])
def model(request, library, tmp_path_factory):
    path = write_model(tmp_path_factory.mktemp("kinds") / "model.gguf", request.param)
    with Model(library, path) as loaded:
        assert loaded.has_recurrent_state != (loaded.sliding_window > 0)
        yield loaded


@pytest.fixture(scope="module")
def check(model):
    """Compares each step's p and H with a fresh prefill's. Returns how many words it followed."""
    context, piece = exact_context(model), model.vocab.piece

    def fresh(tokens):
        context.remove_sequence(0)
        return feed(context, tokens)

    def compare(prompt, steps, word_depth=3, checks_p=True):
        tokens, followed = list(prompt), 0
        assert steps
        for step in steps:
            row = fresh(tokens)
            assert step.preceding_entropy == pytest.approx(future_entropy(row, 20), abs=1e-4)
            row[list(model.vocab.end_tokens)] = -np.inf
            for candidate in step.candidates:
                p = np.exp(row[candidate.id] - np.logaddexp.reduce(row))
                assert not checks_p or candidate.p == pytest.approx(p, abs=1e-4)
                if candidate.future_entropy is None:
                    continue
                ahead = [*tokens, candidate.id]
                for depth in range(word_depth + 1):
                    after = fresh(ahead)
                    entropy, likeliest = future_entropy(after, 20), int(after.argmax())
                    ending = b"".join(map(piece, ahead[-8:]))
                    if depth == word_depth or not continues_word(ending, piece(likeliest)):
                        break
                    ahead.append(likeliest)
                    followed += 1
                assert candidate.future_entropy == pytest.approx(entropy, abs=1e-4)
            tokens.append(step.token_id)
        return followed

    return compare


@pytest.mark.parametrize("width", [1, 3])
def test_forks_and_followed_words_in_a_shared_batch(model, make_engine, check, width):
    engine = make_engine(model, parallel=3, fork_width=width)
    prompts = [text_of(12 + 5 * seed, seed) for seed in range(3)]
    runs = [Run(engine, prompt, fork_width=width, **OPEN) for prompt in prompts]
    drain(engine)
    assert sum(check(prompt, run.steps) for prompt, run in zip(prompts, runs, strict=True)) > 5


def test_a_rewind_is_right_and_does_not_read_the_prompt_again(model, make_engine, check):
    engine, prompt = make_engine(model), text_of(150)
    free = alone(engine, prompt, **OPEN).result.token_ids
    spans = (free[0:3], free[5:8], free[12:15])
    bans = [b"".join(map(model.vocab.piece, span)).decode(errors="ignore") for span in spans]
    for banned in ([bans[0]], bans[1:]):
        run = alone(engine, prompt, banned_strings=banned, **OPEN)
        assert run.result.stats.rewinds
        assert run.result.stats.rows < len(prompt)
        check(prompt, run.steps, checks_p=False)


def test_rewinds_in_jobs_that_are_paused(model, make_engine, check):
    engine, prompts = make_engine(model, n_ctx=250, parallel=4), [text_of(120, n) for n in range(4)]
    bans = [f"{letter} " for letter in "abcdefgh"]
    runs = [Run(engine, prompt, banned_strings=bans, **OPEN) for prompt in prompts]
    drain(engine)
    assert any(run.result.stats.rows > 120 and run.result.stats.rewinds for run in runs)
    for prompt, run in zip(prompts, runs, strict=True):
        check(prompt, run.steps, checks_p=False)


def test_prefix_reuse(model, make_engine, check):
    engine, first = make_engine(model, parallel=2, cached_prefixes=6), text_of(60)
    reply = alone(engine, first, **OPEN).result.token_ids
    cases = [
        ([*first, *reply, 300], 79),
        (first, 60),
        ([*first[:-2], 301, 302], 52),
        ([*first[:30], 303], 0 if model.has_recurrent_state else 30),
    ]
    for prompt, fewest in cases:
        run = alone(engine, prompt, **OPEN | {"max_tokens": 3})
        assert run.result.stats.cached_tokens >= fewest
        check(prompt, run.steps)


def test_a_small_cache_recycles_cells_and_pauses(model, make_engine, check):
    engine = make_engine(model, n_ctx=200, parallel=4, cached_prefixes=4)
    prompts = [text_of(110, seed) for seed in range(4)]
    for end in (110, 104, 50):
        runs = [Run(engine, prompt[:end], **OPEN | {"max_tokens": 8}) for prompt in prompts]
        drain(engine)
        for prompt, run in zip(prompts, runs, strict=True):
            check(prompt[:end], run.steps)


def test_saved_state(model):
    prompt = text_of(40)
    with exact_context(model) as first, exact_context(model) as second:
        feed(first, prompt, sequence=1)
        first.copy_sequence(1, 2)
        state, expected = first.save_sequence(2), feed(first, [300, 301], sequence=1)
        feed(second, text_of(9, 1))
        for context in (first, second):
            context.restore_sequence(3, state)
            assert nmse(feed(context, [300, 301], sequence=3), expected) < 1e-5


def test_the_prompt_cache_and_a_chats_next_turn(model, check, tmp_path):
    def ask(sampler, prompt):
        events = list(sampler.stream(prompt, **OPEN | {"max_tokens": 4, "seed": 1}))
        result = events[-1].result
        check(result.prompt_token_ids, [each.step for each in events if isinstance(each, Token)])
        return result.stats.cached_tokens

    prompt, options = text_of(60), {"n_ctx": 256, "threads": 1, "prompt_cache": tmp_path / "cache"}
    cached = []
    for tokens in (prompt, prompt, [*prompt, 300, 301], [*prompt[:55], 302]):
        with EntropySampler(model.path, **options) as sampler:
            cached.append(ask(sampler, tokens))
    assert cached[:3] == [0, 60, 60]

    with EntropySampler(model.path, **options) as sampler:
        chat = [{"role": "user", "content": "tell the tale of the tall tree"}]
        ask(sampler, chat)
        length = len(sampler.encode(chat))
        chat += [{"role": "assistant", "content": "no"}, {"role": "user", "content": "do"}]
        assert ask(sampler, chat) >= length - 8


def test_sentencepiece_has_one_bos_its_spaces_and_its_bytes(model, make_engine):
    encoder, vocab = PromptEncoder(model, 512), model.vocab
    chat = encoder.tokenize(ChatPrompt([{"role": "user", "content": "<s>"}]))
    assert (chat[0], chat.count(1), encoder.tokenize(RawPrompt(["<s>the"])).count(1)) == (1, 1, 1)
    assert [vocab.piece(token) for token in encoder.tokenize(RawPrompt(["the é"]))] == [
        *(b"", b" the", b" ", b"\xc3", b"\xa9")
    ]
    for wanted in (" the é雨", "the a"):
        grammar = f'root ::= "{wanted}"'
        assert alone(make_engine(model), [1, 300], grammar=grammar).result.text == wanted
