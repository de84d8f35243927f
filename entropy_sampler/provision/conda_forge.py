"""Installs conda-forge's build of libllama, for machines that cannot reach GitHub."""

import asyncio
import sys
from pathlib import Path

from entropy_sampler.errors import LibraryError
from entropy_sampler.provision.backends import needs_cuda_12
from entropy_sampler.provision.cache import disk_full, require_space
from entropy_sampler.terminal import megabytes, notice

_TESTED_VERSIONS = ">=7880,<=9222"
_SPACE_NEEDED = 1_200_000_000


def package_spec(*, cuda: bool) -> str:
    # On macOS the solver's own choice is the Metal build.
    for_gpu = "cuda12*" if cuda and needs_cuda_12() else "cuda*"
    build = for_gpu if cuda else "*" if sys.platform == "darwin" else "cpu*"
    return f"llama.cpp {_TESTED_VERSIONS} {build}"


def install(spec: str, prefix: Path, scratch: Path, final_prefix: Path) -> None:
    """Installs `spec` at `prefix`, ready to be renamed to `final_prefix`."""
    require_space(scratch, _SPACE_NEEDED)
    notice(f"Fetching conda-forge's build ({spec}), once...")
    try:
        asyncio.run(_install(spec, prefix, scratch, final_prefix))
    except Exception as error:  # rattler's errors share no base class
        reason = " ".join(str(error).split())
        if "No space left" in reason:
            raise disk_full(scratch, "a write failed") from error
        if "__cuda" in reason:
            raise LibraryError(
                "the CUDA build needs an NVIDIA driver for CUDA 12 or later, and none was found. "
                "Install one, or run `entropy-sampler setup native`."
            ) from error
        cause = reason.rpartition("Caused by: ")[2][:200]
        raise LibraryError(
            f"cannot get llama.cpp from conda-forge: {cause}. Check the network, or pass "
            "--lib with a libllama that you have."
        ) from error


async def _install(spec: str, prefix: Path, scratch: Path, final_prefix: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=scratch / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    size = sum(record.size or 0 for record in records)
    notice(f"Downloading {len(records)} packages ({megabytes(size)})...")
    await rattler.install(
        records,
        prefix,
        cache_dir=scratch / "packages",
        alternative_target_prefix=final_prefix,
        execute_link_scripts=False,
        show_progress=sys.stderr.isatty(),
    )
