"""Installed copies, in environments of their own and away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from support.driving import ROOT

from entropy_sampler.provision.cache import cache_home

UV = [sys.executable, "-m", "uv", "--quiet"]
DATA_FOLDERS = ("server/static", "tuning", "profiling", "config/shipped_profiles")


def run(*command, **options):
    outcome = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert outcome.returncode == 0, outcome.stderr
    return outcome.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the working tree, so that uncommitted changes are tested too."""
    copy = tmp_path_factory.mktemp("source") / "entropy-sampler"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.gguf"))
    return copy


def assert_generates(requirement, folder, tiny):
    # uv links the dependencies from its cache, which takes seconds where pip takes a minute.
    environment = folder / "environment"
    run(*UV, "venv", "--python", sys.executable, environment)
    cache = cache_home() / "test-packages"
    run(*UV, "pip", "install", "--cache-dir", cache, "--python", environment, requirement)
    checkpoint = shutil.copytree(tiny.path.parent, folder / "model")
    (checkpoint / tiny.path.name).unlink()
    command = [
        next(environment.glob("*/entropy-sampler*")),
        "generate",
        "Hi",
        "-n5",
        "--ignore-eos",
    ]
    command += ["--json", "-m", checkpoint, "--lib", tiny.library.path]
    variables = {name: os.environ[name] for name in {"SYSTEMROOT", "USERPROFILE"} & {*os.environ}}
    variables["ENTROPY_SAMPLER_HOME"] = str(folder / "home")
    output = run(*command, cwd=folder, env=variables)
    assert len(json.loads(output)["token_ids"]) == 5


def test_a_wheel(source, tiny, tmp_path):
    run(*UV, "build", "--wheel", "--out-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"entropy_sampler/py.typed", "llama_capi/py.typed"} <= set(names)
    for folder in (f"entropy_sampler/{name}" for name in DATA_FOLDERS):
        assert {f"{folder}/{path.name}" for path in (source / folder).iterdir()} <= set(names)
    packages = {name.split("/")[0] for name in names if ".dist-info" not in name}
    assert packages == {"entropy_sampler", "llama_capi"}
    assert_generates(wheel, tmp_path, tiny)


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_a_git_url(source, tiny, tmp_path):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *arguments)
    assert_generates(f"git+{source.as_uri()}", tmp_path, tiny)
