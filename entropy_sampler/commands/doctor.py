"""`entropy-sampler doctor`."""

import dataclasses
import json
from typing import TYPE_CHECKING, Any

from entropy_sampler.commands.flags import Given, JsonFlag, with_flags
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.terminal import printable

if TYPE_CHECKING:
    from entropy_sampler.provision.libraries import FoundLibrary
    from llama_capi import Library

# Maps CPU flags to ggml's feature names.
_FAST_INSTRUCTIONS = {"avx2": "AVX2", "avx512f": "AVX512", "asimddp": "DOTPROD"}


@with_flags("options", LoadOptions, only=["lib"])
def doctor(*, as_json: JsonFlag = False, options: Given) -> None:
    """Show the library and devices in use, and how to go faster.

    Nothing is downloaded or built.
    """
    from entropy_sampler.provision import libraries, machine, native
    from entropy_sampler.provision.cache import cache_home

    found = libraries.find_library(options.get("lib"))
    library = libraries.load_found(found) if found else None
    report: dict[str, Any] = {
        "library": {
            "path": found and str(found.path),
            "source": found and found.source,
            "commit": library and library.commit,
            "features": library.features if library else [],
            "patched": library and native.PATCH_FEATURE in library.features,
        },
        "devices": [dataclasses.asdict(device) for device in library.devices] if library else [],
        "processor": machine.processor_name(),
        "threads": machine.performance_cores(),
        "compiler": machine.find_compiler(),
        "cache": str(cache_home()),
        "advice": _advice(library, found),
    }
    if found and found.build and found.build.lacks_patch:
        report["advice"].append(libraries.PATCH_ADVICE)
    print(json.dumps(report, indent=2) if as_json else printable(_as_text(report)))


def _advice(library: "Library | None", found: "FoundLibrary | None") -> list[str]:
    from entropy_sampler.provision import machine
    from entropy_sampler.provision.libraries import idle_gpu_advice

    if library is None or found is None:
        return ["There is no libllama yet. `entropy-sampler setup` or the first run installs one."]
    advice = []
    if found.build and found.build.origin == "conda-forge":
        advice.append("This library is old. `entropy-sampler setup` gets a newer and faster one.")
    if library.has_gpu:
        return advice
    if reason := idle_gpu_advice(library, found):
        advice.append(reason[0].upper() + reason[1:])
    flags, features = machine.processor_flags(), library.features
    supported = [name for flag, name in _FAST_INSTRUCTIONS.items() if flag in flags]
    if unused := [name for name in supported if name not in features]:
        advice.append(
            f"This library does not use your processor's {' or '.join(unused)}. "
            "Run `entropy-sampler setup` for a faster one."
        )
    return advice


def _as_text(report: dict[str, Any]) -> str:
    library = report["library"]
    rows = [("library", f"{library['path']} ({library['source']})" if library["path"] else "none")]
    if library["path"]:
        rows += [("kernels", "patched for a few rows" if library["patched"] else "llama.cpp's own")]
        rows += [("commit", library["commit"]), ("features", " ".join(library["features"]))]
    for device in report["devices"]:
        memory = f", {device['memory_bytes'] / 2**30:.1f} GiB" if device["memory_bytes"] else ""
        rows.append(("device", f"{device['name']}: {device['description']}{memory}"))
    rows += [(key, report[key] or "none") for key in ("processor", "threads", "compiler", "cache")]
    advice = report["advice"] or ["This library suits this machine."]
    return "\n".join([*(f"{name:<10} {value}" for name, value in rows), "", *advice])
