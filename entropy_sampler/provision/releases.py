"""Installs one of llama.cpp's own release builds from GitHub."""

import hashlib
import os
import re
import shutil
import sys
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import httpx2

from entropy_sampler.errors import LibraryError
from entropy_sampler.provision import machine
from entropy_sampler.provision.backends import Backend, needs_cuda_12
from entropy_sampler.provision.cache import cache_home, require_space
from entropy_sampler.provision.native import RELEASE_TAG
from entropy_sampler.terminal import megabytes, notice, progress

_SYSTEMS = {"linux": "ubuntu", "darwin": "macos", "win32": "win"}
_COMPILED_CARDS = {8.6, 8.9, 12.0, 12.1}  # From ggml-cuda's CMakeLists.txt.
_TIMEOUT_SECONDS = 30
_SPACE_PER_BYTE = 4  # The archive, and what it unpacks to.


@dataclass(frozen=True)
class Asset:
    name: str
    url: str
    size: int
    digest: str


def install(backend: Backend, prefix: Path) -> None:
    """Leaves the libraries in `prefix/lib`. An interrupted download resumes on the next call."""
    folder = cache_home() / "libraries" / "downloads"
    try:
        assets = choose_assets(_list_assets(), backend)
        size = sum(asset.size for asset in assets)
        require_space(folder, _SPACE_PER_BYTE * size)
        notice(f"Fetching llama.cpp {RELEASE_TAG} for {backend} ({megabytes(size)}), once.")
        archives = [_download(asset, folder) for asset in assets]
    except httpx2.HTTPError as error:
        status = error.response.status_code if isinstance(error, httpx2.HTTPStatusError) else None
        reason = f"HTTP {status}" if status else type(error).__name__
        raise LibraryError(f"cannot get llama.cpp's release from GitHub ({reason}).") from error
    (prefix / "lib").mkdir(parents=True)
    for archive in archives:
        _unpack(archive, prefix / "lib")
        archive.unlink()


def choose_assets(assets: list[Asset], backend: Backend) -> list[Asset]:
    """The build for this machine, and for CUDA also NVIDIA's runtime libraries."""
    system = _SYSTEMS.get(sys.platform, sys.platform)
    processor = machine.architecture()
    is_unnamed = (system, backend) in (("ubuntu", "cpu"), ("macos", "cpu"), ("macos", "metal"))
    variant = "" if is_unnamed else rf"{backend}-(?:(\d+)\.(\d+)-)?"
    pattern = re.compile(rf"llama-\w+-bin-{system}-{variant}{processor}\.(?:zip|tar\.gz)")
    by_version = {
        tuple(int(part) for part in match.groups() if part): asset
        for asset in assets
        if (match := pattern.fullmatch(asset.name))
    }
    versions = _suitable_cuda(sorted(by_version)) if backend == "cuda" else sorted(by_version)
    if not versions:
        what = "this card and driver. A newer driver may help" if by_version else "this machine"
        raise LibraryError(f"llama.cpp has no {backend} release for {what}.")
    build = by_version[versions[-1]]
    ending = build.name.partition("-bin-")[2]
    return [build, *(a for a in assets if a.name.startswith("cudart-") and a.name.endswith(ending))]


def _suitable_cuda(versions: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """A driver cannot compile a newer toolkit's PTX, which is all that some cards get."""
    usable = [version for version in versions if version < (13,) or not needs_cuda_12()]
    if not (driver := machine.driver_cuda_version()):
        return usable[:1]
    if supported := [version for version in usable if version <= driver]:
        return supported
    needs_ptx = not _COMPILED_CARDS.issuperset(machine.nvidia_capabilities())
    return [] if needs_ptx else [version for version in usable if version[0] == driver[0]][:1]


def _list_assets() -> list[Asset]:
    api = os.environ.get("GITHUB_API_URL") or "https://api.github.com"
    token = os.environ.get("GITHUB_TOKEN")  # Without one, an address gets 60 requests an hour.
    response = httpx2.get(
        f"{api}/repos/ggml-org/llama.cpp/releases/tags/{RELEASE_TAG}",
        headers={"Authorization": f"Bearer {token}"} if token else {},
        timeout=_TIMEOUT_SECONDS,
        follow_redirects=True,
    ).raise_for_status()
    try:
        return [
            Asset(each["name"], each["browser_download_url"], each["size"], each["digest"])
            for each in response.json()["assets"]
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise LibraryError(f"{api} did not answer as GitHub does. Check your proxy.") from error


def _download(asset: Asset, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / PurePosixPath(asset.name).name
    with path.open("a+b") as file:
        if file.tell() < asset.size:
            with (
                httpx2.stream(
                    "GET",
                    asset.url,
                    headers={"Range": f"bytes={file.tell()}-"},
                    timeout=_TIMEOUT_SECONDS,
                    follow_redirects=True,
                ) as response,
                progress(f"Downloading {asset.name}", time_left=True) as show,
            ):
                if response.raise_for_status().status_code != httpx2.codes.PARTIAL_CONTENT:
                    file.seek(file.truncate(0))
                for chunk in response.iter_bytes():
                    file.write(chunk)
                    show(file.tell() / asset.size)
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if asset.digest != f"sha256:{digest}":
        path.unlink()
        raise LibraryError(f"{asset.name} does not have the checksum that GitHub lists. Try again.")
    return path


def _unpack(archive: Path, folder: Path) -> None:
    """Ignores the archive's folders: the files belong side by side, and no name can escape."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir():
                    entry.filename = PurePosixPath(entry.filename).name
                    zipped.extract(entry, folder)
        return
    with tarfile.open(archive) as members:
        for member in members:
            target = folder / PurePosixPath(member.name).name
            if member.issym():
                target.symlink_to(PurePosixPath(member.linkname).name)
            elif content := members.extractfile(member):
                with target.open("wb") as file:
                    shutil.copyfileobj(content, file)
                if member.mode & 0o100:  # Such as llama-server, which `bench serve` runs.
                    target.chmod(0o755)
