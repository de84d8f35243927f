"""One step, in a process that has the packed wheels: steps.py STEP cpu|gpu."""

import importlib.util
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from entropy_sampler.bench.random_models import LLAMA_8B, SMALL, write_random_model
from entropy_sampler.provision import machine, native
from entropy_sampler.provision.backends import Backend, best_backend, find_nvcc
from scripts.gpu_check import PACK, WORK
from scripts.gpu_check.checks import check_models

_MODELS = WORK / "models"


def build(on_gpu: bool) -> None:
    backend = best_backend() if on_gpu else "cpu"
    if on_gpu and backend == "cpu":
        sys.exit("error: found no GPU with its toolkit. Use --cpu for a dry run without one.")
    if not shutil.which("cmake"):
        sys.exit("error: cmake is not on the PATH.")
    source, objects = WORK / "source", _build_folder(on_gpu)
    with tarfile.open(PACK / "source.tar.xz") as archive:  # This keeps mtimes, which ninja needs.
        archive.extractall(source, filter="data")
    options = [*native.cmake_options(backend), *gpu_options(backend), "--log-level=WARNING"]
    subprocess.run(["cmake", "-S", source, "-B", objects, "-G", "Ninja", *options], check=True)
    jobs = str(machine.usable_cores())
    subprocess.run(["cmake", "--build", objects, "--target", "llama", "-j", jobs], check=True)


def gpu_options(backend: Backend) -> list[str]:
    """NVIDIA's wheels supply what a minimal toolkit lacks."""
    if backend != "cuda":
        return []
    options = ["-DGGML_CUDA_NCCL=OFF"]
    probe = [str(find_nvcc()), "-E", "-x", "c++", "-include", "cublas_v2.h,nvml.h", "/dev/null"]
    if subprocess.run(probe, capture_output=True, check=False).returncode == 0:
        return options
    wheels = importlib.util.find_spec("nvidia")
    folders = [Path(folder) for folder in wheels.submodule_search_locations or ()] if wheels else []

    def files(pattern: str) -> list[Path]:
        return sorted(file for folder in folders for file in folder.glob(pattern))

    if not files("*/include/cublas_v2.h"):
        sys.exit("error: found no cuBLAS, in the CUDA toolkit or as the wheel nvidia-cublas.")
    # The wheels' other headers may be of another CUDA release than nvcc's.
    (include := WORK / "include").mkdir(exist_ok=True)
    for header in files("*/include/cublas*.h") + files("*/include/nvml.h"):
        shutil.copy2(header, include)
    for name in ("cublas", "cublasLt"):
        options.append(f"-DCUDA_{name}_LIBRARY={files(f'*/lib/lib{name}.so*')[-1]}")
    # Such a toolkit lacks the driver's stub too, which only the virtual memory pool links to.
    return [*options, f"-DCMAKE_CUDA_FLAGS=-I{include}", "-DGGML_CUDA_NO_VMM=ON"]


def models(on_gpu: bool) -> None:
    from support.architectures import write_model  # type: ignore[import-not-found]

    _MODELS.mkdir(parents=True, exist_ok=True)
    write_random_model(_MODELS / "llama-F32.gguf", SMALL, "F32")
    write_random_model(_MODELS / "llama-Q4_K.gguf", SMALL, "Q4_K")
    for architecture in ("gemma3", "mamba", "jamba"):
        write_model(_MODELS / f"{architecture}-F32.gguf", architecture)
    write_random_model(_bench_model(on_gpu), LLAMA_8B if on_gpu else SMALL, "Q4_K")


def check(on_gpu: bool) -> None:
    _require(_bench_model(on_gpu), "models")
    if not check_models(sorted(_MODELS.glob("*.gguf")), _library(on_gpu), on_gpu=on_gpu):
        sys.exit(1)


def bench(on_gpu: bool) -> None:
    command = [sys.executable, "-P", "-m", "entropy_sampler", "bench", "--no-memory"]
    command += ["-m", str(_require(_bench_model(on_gpu), "models")), "--lib", _library(on_gpu)]
    command += ["--top-k", "20", "--tokens", "128", "--repeats", "4"]
    for method in ("two-pass", "exhaustive", "lazy", "default", "plain", "prose"):
        command += ["--method", method]
    for context in (0, 4000):
        subprocess.run([*command, "--context", str(context)], check=True)


def _build_folder(on_gpu: bool) -> Path:
    return WORK / ("build-gpu" if on_gpu else "build-cpu")


def _library(on_gpu: bool) -> str:
    return str(_require(_build_folder(on_gpu) / "bin", "build"))


def _bench_model(on_gpu: bool) -> Path:
    return WORK / ("random-8B-Q4_K.gguf" if on_gpu else "random-small-Q4_K.gguf")


def _require(path: Path, step: str) -> Path:
    if not path.exists():
        sys.exit(f"error: there is no {path}. Run the step `{step}` first.")
    return path


if __name__ == "__main__":
    try:
        {f.__name__: f for f in (build, models, check, bench)}[sys.argv[1]](sys.argv[2] == "gpu")
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
