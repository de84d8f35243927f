"""The first run's model, other apps' models, and `entropy-sampler models`."""

import json
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import tiny as tiny_models
from support.driving import assert_refused, cli
from support.fake_hub import FakeHub

from entropy_sampler import ModelError
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.errors import StorageError
from entropy_sampler.provision import builds, libraries
from entropy_sampler.provision.models import resolve_model
from entropy_sampler.provision.other_apps import find_app_model
from entropy_sampler.runtime.models import find_model

SOURCE, READY = "HuggingFaceTB/SmolLM3-3B", "ggml-org/SmolLM3-3B-GGUF"


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setenv("ENTROPY_SAMPLER_HOME", str(tmp_path / "cache"))
    for name in ("ENTROPY_SAMPLER_MODEL", "HF_HOME", "HF_HUB_CACHE", "HF_TOKEN", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def hub(library, tmp_path, monkeypatch):
    server = FakeHub()
    folder = tiny_models.write_checkpoint(tmp_path / "checkpoint")
    server.add(SOURCE, {path.name: path for path in folder.iterdir()})
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("LLAMA_CPP_LIB", str(library.path))
    yield server
    server.stop()


def listed():
    return [tuple(line.split(None, 2)[2].split()) for line in cli("models").stdout.splitlines()]


def test_the_default_model_is_the_ready_gguf(hub, tiny):
    hub.add(READY, {"SmolLM3-Q4_K_M.gguf": tiny.path, "SmolLM3-Q8_0.gguf": tiny.path})
    first = cli("pull")
    assert f"Downloading SmolLM3-Q4_K_M.gguf of {READY}: " in first.stderr
    assert hub.downloads == ["SmolLM3-Q4_K_M.gguf"]
    hub.repositories.clear()
    assert cli("pull").stdout == first.stdout
    assert listed() == [("downloaded", f"{READY}:SmolLM3-Q4_K_M.gguf")]
    (anothers := Path(first.stdout.strip()).with_name("SmolLM3-Q8_0.gguf")).write_bytes(b"GGUF")
    assert cli("models", "--remove", f"{SOURCE}:Q4_K_M").returncode == 0
    assert (listed(), anothers.exists()) == ([], True)


def test_a_busy_hub_does_not_start_the_larger_download(hub, tiny):
    hub.add(READY, {"SmolLM3-Q4_K_M.gguf": tiny.path})
    hub.faults["listing"] = [503] * 3
    assert_refused(cli("pull"), "Try again later")
    assert hub.downloads == []


def test_without_it_the_model_is_converted_and_stays_in_use(hub, tiny, tmp_path):
    first = cli("pull")
    assert "converted here" in first.stderr
    assert "and converting it takes" in first.stderr
    hub.add(READY, {"SmolLM3-Q4_K_M.gguf": tiny.path})
    assert cli("pull", "--update").stdout == first.stdout
    assert listed() == [("converted", f"{SOURCE}:Q4_K_M"), ("downloaded", f"{SOURCE}:safetensors")]

    refused = cli("models", "--remove", SOURCE, "--remove", "no/such")
    assert_refused(refused, "no/such is not in the cache")
    (weights,) = {path.resolve() for path in tmp_path.glob("cache/hub/**/*.safetensors")}
    assert cli("models", "--remove", f"{SOURCE}:safetensors").returncode == 0
    assert not weights.exists()
    assert cli("pull").stdout == first.stdout
    assert cli("models", "--remove", SOURCE.lower()).returncode == 0
    assert listed() == []


@pytest.fixture
def hub_in_process(hub, monkeypatch):
    from huggingface_hub import HfApi, constants

    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr("huggingface_hub.model_info", HfApi(hub.url).model_info)
    return hub


def test_room_for_the_conversion_is_checked_before_the_download(hub_in_process, monkeypatch):
    size = len(hub_in_process.repositories[SOURCE]["main"]["model.safetensors"])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * size))
    with pytest.raises(StorageError, match="not enough disk space"):
        resolve_model()
    assert "model.safetensors" not in hub_in_process.downloads


def test_the_library_is_installed_while_the_model_downloads(
    hub_in_process, library, tiny, monkeypatch
):
    hub, calls = hub_in_process, []

    def install():
        calls.append((threading.current_thread().daemon, hub.stalled.wait(20)))
        hub.stall = False
        hub.release.set()
        monkeypatch.setenv("LLAMA_CPP_LIB", str(library.path))
        return SimpleNamespace(file=library.path, kind="native")

    monkeypatch.delenv("LLAMA_CPP_LIB")
    monkeypatch.setattr(libraries, "_system_folders", list)
    monkeypatch.setattr(builds, "install_best_build", install)
    with pytest.raises(ModelError, match="Check the name"):
        find_model(LoadOptions(model="mistyped/name"))
    hub.add(READY, {"SmolLM3-Q4_K_M.gguf": tiny.path})
    hub.stall = True
    assert find_model(LoadOptions())[1].read_bytes() == tiny.path.read_bytes()
    assert calls == [(True, True)]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def test_ollama_s_models_are_used_in_place(tmp_path):
    def manifest(digest):
        kinds = {"template": "sha256:00", "model": f"sha256:{digest}"}
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": each}
            for kind, each in kinds.items()
        ]
        return {"layers": layers}

    root = tmp_path / "ollama"
    blobs = {name: write(root / f"blobs/sha256-{name}", "GGUF") for name in ("00", "a", "b", "c")}
    write(root / "manifests/registry.ollama.ai/library/llama3.2/latest", manifest("a"))
    write(root / "manifests/registry.ollama.ai/ann/tales/8b", manifest("b"))
    write(root / "manifests/registry.ollama.ai/library/gone/latest", manifest("absent"))
    write(root / "manifests/registry.ollama.ai/library/broken/latest", "[")
    write(root / "manifests/hf.co/ann/Tales-GGUF/Q4_K_M", manifest("b"))
    write(root / "blobs/sha256-child", manifest("c"))
    children = [{"digest": "sha256:not-pulled"}, {"digest": "sha256:child"}]
    write(root / "manifests-v2/ollama.com/library/qwen3/4b", {"manifests": children})

    names = {"Llama3.2": "a", "ann/tales:8b": "b", "hf.co/ann/Tales-GGUF:Q4_K_M": "b"}
    for name, blob in (names | {"qwen3:4b": "c"}).items():
        assert resolve_model(name) == blobs[blob]
    with pytest.raises(ModelError, match="a name that `entropy-sampler models` lists"):
        resolve_model("qwen3:8b")
    assert sorted(name for _, name in listed()) == [
        "ann/tales:8b", "hf.co/ann/Tales-GGUF:Q4_K_M", "llama3.2:latest", "qwen3:4b",
    ]  # fmt: skip
    assert_refused(cli("models", "--remove", "qwen3:4b"), "belongs to Ollama")


def test_lm_studio_s_models_are_used_in_place(tmp_path):
    files = ("Tales-Q4_K_M.gguf", "Tales-Q8_0.gguf", "mmproj-F16.gguf")
    usual = [write(tmp_path / ".lmstudio/models/ann/Tales-GGUF" / name, "GGUF") for name in files]
    assert resolve_model("ann/Tales-GGUF") == resolve_model("tales") == usual[0]
    assert resolve_model("ann/Tales-GGUF:Q8_0") == usual[1]
    assert [resolve_model(name) for *_, name in listed()] == usual[:2]

    usual[0].unlink()
    assert (find_app_model("tales"), find_app_model("ann/Tales-GGUF")) == (usual[1], None)

    moved = write(tmp_path / "disk/ann/Tales-GGUF" / files[0], "GGUF")
    write(tmp_path / ".lmstudio-home-pointer", f"{tmp_path / 'studio'}\n")
    write(tmp_path / "studio/settings.json", {"downloadsFolder": str(tmp_path / "disk")})
    assert resolve_model("tales") == moved


def test_removing_an_updated_model_frees_every_version(hub, tiny, tmp_path):
    for version in ("one", "two"):
        hub.add("a/b", {"m.gguf": tiny.path, "README.md": write(tmp_path / "README.md", version)})
        assert cli("pull", "a/b", "--update").returncode == 0
    (blob,) = {path.resolve() for path in tmp_path.glob("cache/hub/**/m.gguf")}
    assert cli("models", "--remove", "a/b").returncode == 0
    assert not blob.exists()


def test_removing_a_repository_removes_what_was_converted_from_its_branches(hub, tmp_path):
    hub.add("a/b", {file.name: file for file in (tmp_path / "checkpoint").iterdir()}, "draft")
    assert cli("pull", "hf://a/b@draft").returncode == 0
    assert listed() == [("converted", "a/b@draft:Q8_0"), ("downloaded", "a/b:safetensors")]
    assert_refused(cli("models", "--remove", "a/b:Q8_0"), "not in the cache")
    assert cli("models", "--remove", "a/b").returncode == 0
    assert listed() == []


def test_only_what_was_named_and_is_ours_is_removed(hub, tiny):
    hub.add("a/b", {"m-Q8_0.gguf": tiny.path})
    ours = Path(cli("pull", "a/b:Q8_0").stdout.strip())
    anothers = write(ours.with_name("model.safetensors"), "Transformers fetched this")
    assert_refused(cli("models", "--remove", "a/b:"), "not in the cache")
    assert cli("models", "--remove", "a/b").returncode == 0
    assert (ours.exists(), anothers.exists()) == (False, True)
