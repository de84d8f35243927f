"""`serve --prompt-cache`: what is still cached after a restart, and for whom."""

import random

import pytest
from support.architectures import write_model
from support.driving import assert_refused, cli, posix_only
from support.serving import serving

pytestmark = posix_only  # Windows cannot send SIGTERM.


def prompt(seed, length=200):
    return random.Random(seed).choices(range(33, 120), k=length)


def complete(server, tokens, key="a"):
    body = {"prompt": tokens, "n_predict": 8, "seed": 1, "ignore_eos": True, "fork_width": 1}
    reply = server.send("/completion", body, headers={"X-Api-Key": key}).json()
    return reply["timings"]["cache_n"], reply["content"]


@pytest.mark.parametrize("architecture", [None, "gemma3", "jamba"])
def test_a_restart_keeps_each_keys_prompts(tiny, tmp_path, architecture):
    model = write_model(tmp_path / "model.gguf", architecture) if architecture else tiny.path
    folder = tmp_path / "new" / "cache"
    flags = ("--prompt-cache", folder, "--api-key", "a", "--api-key", "b")
    with serving(model, *flags) as server:
        cached, text = complete(server, prompt(1))
    assert cached == 0
    assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o600}
    with serving(model, *flags) as server:
        assert complete(server, prompt(1), "b") == (0, text)
        cached, again = complete(server, prompt(1))
    assert (cached >= 199, again) == (True, text)


def test_the_newest_prompts_stay_within_the_size(tiny, tmp_path):
    (novel := tmp_path / "novel.prompt-cache").write_text("Not ours.")
    flags = ("--prompt-cache", tmp_path, "--prompt-cache-size", 1, "-c", 8192)
    with serving(tiny.path, *flags) as server:
        for seed in range(16):
            complete(server, prompt(seed, 450))
    assert 2**19 < sum(file.stat().st_size for file in tmp_path.iterdir()) <= 2**20
    with serving(tiny.path, *flags) as server:
        assert [complete(server, prompt(seed, 450))[0] > 400 for seed in (15, 0)] == [True, False]
    assert novel.read_text() == "Not ours."


def test_a_longer_text_reuses_a_file_and_a_damaged_one_is_dropped(tiny, tmp_path):
    for length, expected in ((100, 0), (200, 100)):
        with serving(tiny.path, "--prompt-cache", tmp_path) as server:
            assert complete(server, prompt(1, length))[0] == expected
    files = list(tmp_path.iterdir())
    assert len(files) == 2  # The first completion is no part of the second prompt.
    for file in files:
        file.write_bytes(file.read_bytes()[:-1])
    with serving(tiny.path, "--prompt-cache", tmp_path) as server:
        assert complete(server, prompt(1))[0] == 0
    assert "is damaged" in server.log


def test_what_cannot_work_is_refused_before_the_model_loads(tmp_path):
    (file := tmp_path / "file").touch()
    start = ("serve", "-m", "absent.gguf", "--port", 0, "--prompt-cache")
    assert_refused(cli(*start, file), "takes a folder")
    assert_refused(cli(*start, tmp_path, "--repeatable"), "--repeatable")
