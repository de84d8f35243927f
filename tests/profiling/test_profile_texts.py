"""The samples that `profile` generates."""

import hashlib

from support.driving import assert_refused, cli

from entropy_sampler.config.options import LoadOptions
from entropy_sampler.files.prompts import Prompt
from entropy_sampler.profiling.texts import generate_texts
from entropy_sampler.provision.identity import model_fingerprint
from entropy_sampler.runtime.batches import batch_capacity
from entropy_sampler.runtime.loader import Runtime


def test_a_prompt_that_is_listed_twice_gets_two_texts(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("ENTROPY_SAMPLER_HOME", str(tmp_path))
    options = LoadOptions(model=str(tiny.path), lib=str(tiny.library.path), n_ctx=256, threads=1)
    changes = {"max_tokens": 10, "ignore_eos": True, "alpha": -1}
    with Runtime(options, batch_capacity(4), lambda base: base.updated(changes)) as runtime:
        texts = generate_texts(runtime, [Prompt("A tale."), Prompt("A tale."), Prompt("Hi.")], 6)
    assert [prompt for prompt, _ in texts] == ["A tale.", "A tale.", "Hi."] * 2
    assert len(set(texts)) == 6


def test_stored_texts_keep_their_file_s_name(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("ENTROPY_SAMPLER_HOME", str(tmp_path))
    cli("profile", "-m", tiny.path, "--lib", tiny.library.path, "--texts", "3", "-n", "2")
    changed = [("alpha", -1.0), ("confidence_threshold", 1.0), ("loop_guard", False)]
    changed += [("max_tokens", 2), ("plain_reasoning", False), ("seed", 0)]
    named = repr((model_fingerprint(tiny.path), "off", changed)).encode()
    (stored,) = (tmp_path / "profile-texts").iterdir()
    assert stored.stem == hashlib.sha256(named).hexdigest()[:32]


def test_hidden_files_are_no_baseline(tiny, tmp_path):
    (tmp_path / "._novel.txt").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X\xff")
    assert_refused(cli("profile", "-m", tiny.path, "--baseline", tmp_path), "no .txt or .md")
