"""The choice of a build for the machine's GPU. The toolkits here are scripts of our own."""

import pytest
from support.driving import posix_only

from entropy_sampler import LibraryError
from entropy_sampler.provision import backends, conda_forge, libraries, machine, native
from entropy_sampler.provision.builds import Build

pytestmark = posix_only
HEADER = "| NVIDIA-SMI 570.26    Driver Version: 570.26    CUDA Version: 12.8 |"


@pytest.fixture
def equip(tmp_path, monkeypatch):
    def with_tools(capability=None, nvcc=None, glslc=False, vendors=()):
        listing = (
            f'case "$1" in -L) echo GPU 0;; --*) echo {capability};; *) echo "{HEADER}";; esac'
        )
        scripts = {"nvidia-smi": capability and listing, "glslc": glslc and ":"}
        scripts["nvcc"] = nvcc and f"echo Cuda compilation tools, release {nvcc}"
        for name, script in scripts.items():
            if script:
                (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
                (tmp_path / name).chmod(0o755)
        monkeypatch.setattr(machine, "gpu_vendors", lambda: set(vendors))
        monkeypatch.setattr(machine, "find_compiler", lambda: "c++")
        machine._nvidia_smi.cache_clear()

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_PATH", str(tmp_path))
    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.setattr(backends.sys, "platform", "linux")
    yield with_tools
    machine._nvidia_smi.cache_clear()


@pytest.mark.parametrize(
    ("tools", "backend", "build"),
    [
        ({"glslc": True, "nvcc": "13.0"}, "cpu", "cuda*"),
        ({"capability": "8.6", "nvcc": "13.0"}, "cuda", "cuda*"),
        ({"capability": "6.1", "nvcc": "13.0"}, "cpu", "cuda12*"),
        ({"capability": "7.0", "nvcc": "12.9"}, "cuda", "cuda12*"),
        ({"vendors": ["AMD"], "glslc": True}, "vulkan", "cuda*"),
        ({"vendors": ["Intel"]}, "cpu", "cuda*"),
    ],
)
def test_the_build_suits_the_gpu_and_the_toolkit(equip, tools, backend, build):
    equip(**tools)
    assert backends.best_backend() == backend
    assert conda_forge.package_spec(cuda=True).endswith(f" {build}")


def test_a_gpu_that_goes_unused_gets_a_hint(library, equip):
    if library.has_gpu:
        pytest.skip("this library uses a GPU")
    equip(vendors=["AMD"])
    advice = libraries.idle_gpu_advice(library, libraries.FoundLibrary(library.path, "system"))
    assert "AMD GPU. `entropy-sampler setup prebuilt --backend vulkan`" in advice


def test_a_new_card_gets_a_build_of_its_own(equip):
    def prefixes(capability):
        equip(capability)
        return [Build(origin, "cuda").prefix for origin in ("native", "release")]

    (pascal, for_pascal), (ampere, for_ampere), (ada, for_ada) = map(prefixes, (6.1, 8.6, 8.9))
    assert len({pascal, ampere, ada}) == 3
    assert for_pascal != for_ampere == for_ada
    assert machine.driver_cuda_version() == (12, 8)


def test_cuda_is_compiled_for_each_kind_of_card(equip):
    equip("12.0; echo 8.6; echo 8.6", nvcc="13.0")
    assert "-DCMAKE_CUDA_ARCHITECTURES=86-real;120-real" in native.cmake_options("cuda")


def test_a_cuda_build_finds_its_toolkit_s_libraries(equip, tmp_path, monkeypatch):
    for file in (nvcc := tmp_path / "cuda/bin/nvcc", tmp_path / "cuda/lib64/libcudart.so"):
        file.parent.mkdir(parents=True)
        file.touch(0o755)
    monkeypatch.setenv("CUDACXX", str(nvcc))
    assert f"-DCMAKE_INSTALL_RPATH=$ORIGIN;{tmp_path}/cuda/lib64" in native.cmake_options("cuda")


def test_a_missing_toolkit_is_named(equip, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "find_compiler", lambda: "c++")
    with pytest.raises(LibraryError, match="needs the CUDA toolkit"):
        native.build(tmp_path / "prefix", tmp_path, backend="cuda")
