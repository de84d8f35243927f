"""`entropy-sampler pull` and `setup`."""

import os
from typing import Annotated, Literal

import typer

from entropy_sampler.config.options import LIBRARY_VARIABLE
from entropy_sampler.errors import SettingsError
from entropy_sampler.terminal import notice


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
        Literal["cpu", "cuda", "metal", "vulkan"] | None,
        typer.Option(
            case_sensitive=False,
            help="The backend of a native build. Default: the GPU, if its toolkit is installed.",
        ),
    ] = None,
) -> None:
    """Install a libllama, make it the default, and print its path.

    \b
    native    the fastest: compiled for this machine, with CUDA, Metal or Vulkan if available
    prebuilt  conda-forge's build: no compiler needed; Metal on macOS
    cuda      conda-forge's build for NVIDIA GPUs
    """
    from entropy_sampler.provision import libraries
    from entropy_sampler.provision.backends import best_backend

    if backend and kind not in (None, "native"):
        raise SettingsError("--backend is for a native build. Drop it, or give native.")
    if backend or kind == "native":
        chosen = backend or best_backend()
        found = libraries.install_library("native", force=force, patched=patch, backend=chosen)
    elif kind is None:
        found = libraries.install_best_library(force=force, patched=patch)
    else:
        found = libraries.install_library(kind, force=force, patched=patch)
    libraries.prefer_library(found)
    print(found.path)
    if os.environ.get(LIBRARY_VARIABLE):
        notice(f"{LIBRARY_VARIABLE} is set, and overrides this library until you unset it.")
