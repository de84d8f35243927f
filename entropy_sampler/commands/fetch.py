"""`entropy-sampler pull`, `models` and `setup`."""

import os
from typing import Annotated, Literal

import typer

from entropy_sampler.config.options import LIBRARY_VARIABLE
from entropy_sampler.errors import SettingsError
from entropy_sampler.terminal import megabytes, notice, printable


def pull(
    model: Annotated[
        str | None, typer.Argument(help="As for --model. If omitted, the default model.")
    ] = None,
    update: Annotated[
        bool, typer.Option("--update", help="Download again if it changed on the Hub.")
    ] = False,
) -> None:
    """Download or convert a model, and print its GGUF's path.

    \b
    entropy-sampler pull HuggingFaceTB/SmolLM2-135M-Instruct:F32
    """
    from entropy_sampler.provision.models import resolve_model

    print(resolve_model(model, update=update))


def models(
    remove: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Delete this model, or all of an owner/repo."),
    ] = None,
) -> None:
    """List the models on this machine, with their sizes, or remove some.

    \b
    entropy-sampler models --remove HuggingFaceTB/SmolLM3-3B:safetensors
    """
    from entropy_sampler.provision import stored_models

    if remove:
        named = [model for name in remove for model in stored_models.find_removable(name)]
        for model in dict.fromkeys(named):
            size = model.size
            stored_models.remove(model)
            notice(f"Removed {model.name} ({megabytes(size)}).")
        return
    listed = stored_models.stored_models()
    for model in listed:
        print(printable(f"{megabytes(model.size):>10}  {model.kind:<10}  {model.name}"))
    if not listed:
        notice("There are no models yet. `entropy-sampler pull` fetches the default one.")


def setup(
    kind: Annotated[
        Literal["native", "prebuilt", "cuda"] | None,
        typer.Argument(case_sensitive=False, help="Default: the best for this machine."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Reinstall if it is present.")] = False,
    patch: Annotated[
        bool, typer.Option(help="Patch a native build with our faster small-batch CPU kernels.")
    ] = True,
    backend: Annotated[
        Literal["cpu", "cuda", "metal", "rocm", "vulkan"] | None,
        typer.Option(case_sensitive=False, help="What a native or prebuilt library runs on."),
    ] = None,
) -> None:
    """Install a libllama, make it the default, and print its path.

    \b
    prebuilt  llama.cpp's own release, which needs no compiler; for the CPU, or Metal on a Mac
    cuda      the same for NVIDIA GPUs
    native    compiled here, for a GPU if its toolkit is installed; the fastest on an x86-64 CPU
    """
    from entropy_sampler.provision import backends, builds

    if kind == "cuda" and backend not in (None, "cuda"):
        raise SettingsError(f"cuda is not for {backend}. Give prebuilt or native in its place.")
    if kind is None and backend is None:
        build = builds.install_best_build(force=force, patched=patch)
    elif kind == "native" or (kind is None and backend and backends.can_compile(backend)):
        build = builds.native_build(backend or backends.best_backend(), patched=patch)
        build.install(force=force)
    else:
        usual: backends.Backend = "metal" if "metal" in backends.gpu_backends() else "cpu"
        choices = builds.prebuilt_builds("cuda" if kind == "cuda" else backend or usual)
        build = builds.install_first(choices, force=force)
    builds.prefer_build(build, is_named=bool(kind or backend))
    print(build.file or build.prefix)
    if os.environ.get(LIBRARY_VARIABLE):
        notice(f"{LIBRARY_VARIABLE} is set, and overrides this library until you unset it.")
