"""How long the command takes to start or to resume, and whether memory grows along a text."""

import statistics
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from entropy_sampler.bench import methods
from entropy_sampler.bench.common import (
    PROMPTS,
    command_line,
    describe_setup,
    long_text,
    prompt_tokens,
)
from entropy_sampler.bench.memory import peak_megabytes
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import GenerationError
from entropy_sampler.runtime.models import open_model
from entropy_sampler.terminal import progress


def startup(options: LoadOptions, repeats: int) -> dict[str, Any]:
    """The median time from starting the command to its first byte of output."""
    with open_model(options) as model:  # This also warms the caches.
        setup = describe_setup(model, options)
    commands = {
        "--help": command_line("--help"),
        "generate --help": command_line("generate", "--help"),
        "generate": command_line("generate", PROMPTS[0], "-n", "4", options=options),
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    with progress("Timing") as show:
        for repeat in range(repeats):
            for name, command in commands.items():
                times[name].append(_seconds_to_output(command))
            show((repeat + 1) / repeats)
    results = [{"measure": name, "seconds": statistics.median(t)} for name, t in times.items()]
    return {"setup": {**setup, "repeats": repeats}, "results": results}


def resume(options: LoadOptions, tokens: int, repeats: int) -> dict[str, Any]:
    """The same for a long prompt: read in full, and from `--prompt-cache`."""
    with open_model(options) as model:
        setup, text = describe_setup(model, options), long_text(model, tokens)
        setup |= {"tokens": len(model.vocab.tokenize(text)), "repeats": repeats}
    times: dict[str, list[float]] = {"read": [], "resumed": [], "resumed after a new line": []}
    with tempfile.TemporaryDirectory() as folder, progress("Timing") as show:
        prompt, cache = Path(folder, "prompt.txt"), Path(folder, "cache")
        flags = (
            "--raw",
            "-f",
            str(prompt),
            "--prompt-cache",
            str(cache),
            "-n",
            "1",
            "--ignore-eos",
        )
        for repeat in range(repeats):
            cache.unlink(missing_ok=True)
            for name, ending in zip(times, ("", "", PROMPTS[0]), strict=True):
                prompt.write_text(text + ending, "utf-8")
                command = command_line("generate", *flags, options=options)
                times[name].append(_seconds_to_output(command))
            show((repeat + 1) / repeats)
        setup["cache_mb"] = round(cache.stat().st_size / 2**20)
    medians = {name: statistics.median(taken) for name, taken in times.items()}
    results = [
        {"measure": n, "seconds": s, "gain": medians["read"] / s} for n, s in medians.items()
    ]
    return {"setup": setup, "results": results}


def memory(options: LoadOptions, tokens: int) -> dict[str, Any]:
    """Peak memory after each fifth of one long text with the default preset."""
    results = []
    with open_model(options) as model, progress("Writing") as show:
        settings = Settings(seed=0, ignore_eos=True, max_tokens=tokens)
        prompt = prompt_tokens(model, 0, options=options)
        with closing(
            methods.start("default", model, options, methods.Text(prompt, settings))
        ) as writer:
            for count, _ in enumerate(writer, start=1):
                show(count / tokens)
                if count == 1 or count % max(1, tokens // 5) == 0:
                    results.append({"tokens": count, "peak_memory_mb": peak_megabytes()})
        return {"setup": describe_setup(model, options), "results": results}


def _seconds_to_output(command: list[str]) -> float:
    started = time.perf_counter()
    with subprocess.Popen(
        command, bufsize=0, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        _, errors = process.communicate()
    if process.returncode != 0:
        raise GenerationError(f"the timed command failed: {errors.decode(errors='replace')}")
    return seconds
