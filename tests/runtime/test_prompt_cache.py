"""`prompt_cache`: what is reused, and what libllama never gets to see."""

import hashlib
import json
import os
import random

import pytest
from support.driving import SMOL, assert_refused, cli

from entropy_sampler import EntropySampler, StorageError
from entropy_sampler.runtime import prompt_cache
from llama_capi import Context

PROMPT = [random.Random(n).randrange(256) for n in range(200)]


def write(model, cache, prompt=PROMPT, n_ctx=256):
    with EntropySampler(model, n_ctx=n_ctx, prompt_cache=cache, seed=1) as sampler:
        *_, last = sampler.stream(prompt, 12, ignore_eos=True)
    return last.result.stats.cached_tokens, last.result.token_ids


@pytest.fixture
def cache(tiny, tmp_path):
    assert write(tiny.path, tmp_path / "cache")[0] == 0
    return tmp_path / "cache"


@pytest.fixture
def unseen(monkeypatch):
    monkeypatch.setattr(Context, "restore_sequence", lambda *_: pytest.fail("libllama saw it"))


def test_the_common_prefix_is_reused_and_the_text_is_the_same(tiny, cache, capsys):
    stamp = cache.stat().st_ino
    assert write(tiny.path, cache) == (200, write(tiny.path, None)[1])
    assert cache.stat().st_ino == stamp
    assert cache.stat().st_mode & 0o777 == 0o600 or os.name == "nt"
    edited = [*PROMPT[:150], 300, *PROMPT[150:]]
    for prompt, cached in ((edited, 150), ([*edited, 1, 2], 201), (edited[:50], 49)):
        assert write(tiny.path, cache, prompt) == (cached, write(tiny.path, None, prompt)[1])
    assert capsys.readouterr().err == ""


def test_any_damage_is_noticed_and_the_cache_is_rebuilt(tiny, cache, unseen, capsys):
    whole, start = cache.read_bytes(), len(prompt_cache.MAGIC)
    places = [start, start + 40, start + 150, start + 400, len(whole) // 2, len(whole) - 1]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for data in [*flipped, *(whole[:at] for at in (5, *places)), whole + b"\0"]:
        cache.write_bytes(data)
        assert write(tiny.path, cache)[0] == 0
        assert "It will be rebuilt" in capsys.readouterr().err
        assert cache.read_bytes() == whole


@pytest.mark.parametrize("other", ["model", "build", "release", "context"])
def test_a_cache_from_elsewhere_is_rebuilt(
    tiny, make_tiny, cache, unseen, monkeypatch, capsys, other
):
    if other == "build":
        monkeypatch.setattr(prompt_cache, "library_fingerprint", lambda _: "newer")
    if other == "release":
        cache.write_bytes(cache.read_bytes().replace(b'"version": 2', b'"version": 3'))
    model = make_tiny(rope_theta=50.0) if other == "model" else tiny.path
    before = cache.read_bytes()
    assert write(model, cache, PROMPT[:80], 100 if other == "context" else 256)[0] == 0
    assert other in capsys.readouterr().err.partition(str(cache))[2]
    assert cache.read_bytes() != before


def test_a_cache_outlasts_a_new_build_of_the_pinned_commit(tiny, tmp_path, monkeypatch):
    for build, cached in (("one", 0), ("two-patched", 200)):
        monkeypatch.setattr(prompt_cache, "library_fingerprint", lambda _, b=build: f"f5e6915-{b}")
        assert write(tiny.path, tmp_path / "cache")[0] == cached


def test_format_1_is_still_read(tiny, cache):
    body = cache.read_bytes()[len(prompt_cache.MAGIC) + 32 :]
    body = body.replace(b'"version": 2', b'"version": 1')
    body = body.replace(b', "salt": "", "has_logits": true', b"")
    assert b"salt" not in body
    cache.write_bytes(prompt_cache.MAGIC + hashlib.sha256(body).digest() + body)
    assert write(tiny.path, cache) == (200, write(tiny.path, None)[1])


def test_a_file_that_is_not_our_cache_is_never_overwritten(tiny, tmp_path, capsys):
    novel = tmp_path / "novel.txt"
    with EntropySampler(tiny.path, prompt_cache=novel) as sampler:
        sampler.generate("Hi", 1)
        novel.write_text("It was a dark night.")  # It appears after the first check.
    assert "was not saved" in capsys.readouterr().err
    assert_refused(cli("generate", "Hi", "--prompt-cache", novel), "is not a prompt cache")
    assert novel.read_text() == "It was a dark night."
    for path, cause in ((tmp_path, "regular"), (os.devnull, "regular"), (novel / "x", "no folder")):
        with pytest.raises(StorageError, match=cause):
            EntropySampler(tiny.path, prompt_cache=path)


def test_the_command_resumes_a_real_model(smol, tmp_path):
    text, cache = "The tide went out, and the boats lay on their sides in the", tmp_path / "cache"
    with EntropySampler(SMOL, n_ctx=256, prompt_cache=cache) as sampler:
        expected = sampler.generate(text, 5, raw=True, seed=1)
    flags = ["-m", SMOL, "--raw", "-n", 5, "--seed", 1, "--json", "--prompt-cache", cache]
    reply = json.loads(cli("generate", text, *flags).stdout)
    assert reply["stats"]["cached_tokens"] == len(reply["prompt_token_ids"])
    assert reply["text"] == expected
