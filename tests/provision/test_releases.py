"""llama.cpp's release builds, from archives of the real library in the real layout."""

import io
import json
import os
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from support.driving import cli, posix_only
from support.fake_github import FakeGitHub, tar_of

from entropy_sampler import LibraryError
from entropy_sampler.provision import builds, conda_forge, libraries, machine, releases
from entropy_sampler.provision.builds import Build
from entropy_sampler.provision.native import RELEASE_TAG

TOP = f"llama-{RELEASE_TAG}"
CPU = f"{TOP}-bin-ubuntu-{machine.architecture()}.tar.gz"
CUDA = f"{TOP}-bin-ubuntu-cuda-12.8-{machine.architecture()}.tar.gz"
VARIANTS = (
    "macos-arm64 macos-x64 ubuntu-x64 ubuntu-arm64 ubuntu-vulkan-x64 ubuntu-cuda-12.8-x64 "
    "ubuntu-cuda-13.5-x64 ubuntu-cuda-13.5-arm64 ubuntu-rocm-10.0-x64 ubuntu-sycl-fp16-x64 "
    "win-cpu-x64 win-cpu-arm64 win-vulkan-x64 win-cuda-12.4-x64 win-cuda-13.5-x64 win-rocm-10.0-x64"
)


def names_of(variant):
    if variant.startswith("win"):
        build, runtime = f"{TOP}-bin-{variant}.zip", f"cudart-llama-bin-{variant}.zip"
    else:
        build, runtime = f"{TOP}-bin-{variant}.tar.gz", f"cudart-{TOP}-bin-{variant}.tar.gz"
    return [build, runtime] if "cuda" in variant else [build]


@pytest.mark.parametrize(
    ("platform", "processor", "backend", "driver", "card", "variant"),
    [
        ("linux", "x64", "cpu", (), None, "ubuntu-x64"),
        ("linux", "arm64", "cpu", (), None, "ubuntu-arm64"),
        ("linux", "x64", "vulkan", (), None, "ubuntu-vulkan-x64"),
        ("linux", "x64", "rocm", (), None, "ubuntu-rocm-10.0-x64"),
        ("linux", "x64", "cuda", (13, 5), 8.6, "ubuntu-cuda-13.5-x64"),
        ("linux", "x64", "cuda", (13, 0), 9.0, "ubuntu-cuda-12.8-x64"),
        ("linux", "x64", "cuda", (13, 5), 6.1, "ubuntu-cuda-12.8-x64"),
        ("linux", "x64", "cuda", (12, 4), 8.6, "ubuntu-cuda-12.8-x64"),
        ("linux", "x64", "cuda", (12, 4), 7.5, None),
        ("linux", "x64", "cuda", (11, 8), 8.6, None),
        ("linux", "x64", "cuda", (), None, "ubuntu-cuda-12.8-x64"),
        ("darwin", "arm64", "metal", (), None, "macos-arm64"),
        ("darwin", "x64", "cpu", (), None, "macos-x64"),
        ("win32", "x64", "cpu", (), None, "win-cpu-x64"),
        ("win32", "x64", "cuda", (12, 6), 8.9, "win-cuda-12.4-x64"),
        ("win32", "x64", "cuda", (14, 0), 12.0, "win-cuda-13.5-x64"),
        ("win32", "x64", "vulkan", (), None, "win-vulkan-x64"),
        ("win32", "x64", "metal", (), None, None),
        ("linux", "riscv64", "cpu", (), None, None),
    ],
)
def test_the_archive_suits_the_machine(
    monkeypatch, platform, processor, backend, driver, card, variant
):
    assets = [releases.Asset(n, "", 0, "") for each in VARIANTS.split() for n in names_of(each)]
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(machine, "architecture", lambda: processor)
    monkeypatch.setattr(machine, "driver_cuda_version", lambda: driver)
    monkeypatch.setattr(machine, "nvidia_capabilities", lambda: [card] if card else [])
    if variant:
        assert [each.name for each in releases.choose_assets(assets, backend)] == names_of(variant)
    else:
        with pytest.raises(LibraryError, match=f"no {backend} release"):
            releases.choose_assets(assets, backend)


@pytest.fixture
def github(library, tmp_path, monkeypatch):
    if sys.platform != "linux" or not list(library.path.parent.glob("libggml-cpu*")):
        pytest.skip("the archives are made of a Linux build whose files are in one folder")

    def refuse(*_):
        raise LibraryError("conda-forge was asked")

    with FakeGitHub() as server:
        server.add(CPU, tar_of(TOP, library.path.parent))
        monkeypatch.setenv("GITHUB_API_URL", server.url)
        monkeypatch.setenv("ENTROPY_SAMPLER_HOME", str(tmp_path))
        monkeypatch.delenv("LLAMA_CPP_LIB", raising=False)
        monkeypatch.setattr(conda_forge, "install", refuse)
        yield server
        server.shutdown()


def test_a_first_run_without_a_compiler_writes_with_the_release(github, tiny, tmp_path):
    env = {"CXX": "absent", "GITHUB_TOKEN": "secret", "LD_LIBRARY_PATH": None, "CONDA_PREFIX": None}
    outcome = cli("generate", "-m", tiny.path, "-n", 3, "--fork-width", 1, "Hi", env=env)
    assert outcome.returncode == 0, outcome.stderr
    assert f"Fetching llama.cpp {RELEASE_TAG} for cpu" in outcome.stderr
    found = json.loads(cli("doctor", "--json").stdout)["library"]
    assert (found["source"], Path(found["path"])) == ("prebuilt", Build("release").file)
    assert cli("setup", "prebuilt").stdout.strip() == found["path"]
    assert [headers["Authorization"] for headers in github.requests] == [None]
    assert not list(tmp_path.rglob("*.tar.gz"))


@pytest.mark.parametrize("heeds_range", [True, False])
def test_a_download_that_was_cut_resumes(github, heeds_range):
    github.cut_at, github.heeds_range = 1 << 20, heeds_range
    with pytest.raises(LibraryError, match=r"cannot get llama\.cpp's release from GitHub"):
        Build("release").install()
    assert Build("release").file is None
    github.cut_at = None
    Build("release").install()
    assert [headers["Range"] for headers in github.requests] == ["bytes=0-", "bytes=1048576-"]
    assert Build("release").file


def test_an_archive_with_another_digest_is_discarded(github, tmp_path):
    github.files[CPU] = github.files[CPU][:-1] + b"x"
    with pytest.raises(LibraryError, match="checksum"):
        Build("release").install()
    assert not list(tmp_path.rglob("*.tar.gz")) + list(tmp_path.rglob("*.so"))


def test_without_github_conda_forge_is_asked(github, dead_url, monkeypatch):
    monkeypatch.setenv("GITHUB_API_URL", dead_url)
    with pytest.raises(LibraryError, match="conda-forge was asked"):
        builds.install_first(builds.prebuilt_builds("cpu"))


def test_a_gpu_build_that_finds_no_gpu_says_why_and_is_not_kept(
    github, library, tiny, monkeypatch, capsys
):
    if library.has_gpu:
        pytest.skip("this library uses a GPU")
    github.add(CUDA, tar_of(TOP, library.path.parent, {"libggml-cuda.so": b"damaged"}))
    github.add(f"cudart-{CUDA}", tar_of("cudart", files={"libcudart.so.12": b"runtime"}))
    monkeypatch.setattr(builds, "gpu_backends", lambda: ["cuda"])
    monkeypatch.setattr(builds, "can_compile", lambda _: False)
    monkeypatch.setattr(libraries, "_system_folders", list)
    assert libraries.require_library().build == Build("release")
    assert "libggml-cuda.so cannot be loaded" in capsys.readouterr().err
    assert Build("release", "cuda").file is None

    asked_for = Path(cli("setup", "cuda").stdout.strip())
    assert asked_for.with_name("libcudart.so.12").read_bytes() == b"runtime"
    outcome = cli("generate", "-m", tiny.path, "-n", 3, "--fork-width", 1, "Hi")
    assert outcome.returncode == 0
    assert outcome.stderr.count("the GPU is not used, since libggml-cuda.so cannot be") == 1
    assert builds.install_best_build() == Build("release")
    assert asked_for.exists()


def test_no_name_in_an_archive_leaves_the_folder(tmp_path):
    (folder := tmp_path / "a/lib").mkdir(parents=True)
    (tmp_path / "x.tar.gz").write_bytes(tar_of("..", files={"one.so": b"1"}))
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as zipped:
        zipped.writestr("../../two.dll", b"2")
        zipped.writestr("llama.dll", b"3")
    (tmp_path / "x.zip").write_bytes(buffer.getvalue())
    for name in ("x.tar.gz", "x.zip"):
        releases._unpack(tmp_path / name, folder)
    unpacked = {file.name: file.read_bytes() for file in folder.iterdir()}
    assert unpacked == {"one.so": b"1", "two.dll": b"2", "llama.dll": b"3"}


@posix_only
def test_a_program_in_the_archive_can_be_run(tmp_path):
    modes = {"llama-server": 0o755, "LICENSE": 0o644}
    with tarfile.open(tmp_path / CPU, "w:gz") as archive:
        for name, mode in modes.items():
            (member := tarfile.TarInfo(f"{TOP}/{name}")).mode = mode
            archive.addfile(member, io.BytesIO())
    releases._unpack(tmp_path / CPU, tmp_path)
    assert [os.access(tmp_path / name, os.X_OK) for name in modes] == [True, False]
