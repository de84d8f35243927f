"""Quantises a converted model with libllama, in a subprocess."""

import subprocess
import sys
from pathlib import Path

from entropy_sampler.errors import ModelError
from entropy_sampler.provision import machine
from entropy_sampler.provision.cache import require_space
from entropy_sampler.provision.probe import child_environment
from entropy_sampler.terminal import progress


def quantise(library: Path, source: Path, target: Path, quant: str, name: str) -> None:
    """`source` is an F16 GGUF."""
    require_space(target.parent, source.stat().st_size // 2)
    arguments = (library, source, target, quant, machine.usable_cores())
    command = [sys.executable, "-P", "-m", "llama_capi.quantize", *map(str, arguments)]
    messages = []
    with (
        progress(f"Quantising {name} to {quant}", time_left=True) as show,
        subprocess.Popen(
            command,
            env=child_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as process,
    ):
        try:
            for line in process.stdout or ():
                try:
                    show(float(line))
                except ValueError:
                    messages.append(line.strip())
            process.wait()
        finally:
            process.kill()
    if process.returncode:
        reason = messages[-1] if messages else f"it ended with status {process.returncode}"
        raise ModelError(f"libllama cannot quantise {name}: {reason}. Use :Q8_0, or a GGUF.")
