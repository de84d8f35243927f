"""Start-up time, with and without a prompt cache, and memory use during a long completion."""

import subprocess
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

from entropy_sampler.bench import common, methods
from entropy_sampler.bench.common import PROMPTS, Arguments, Report, command_line
from entropy_sampler.bench.memory import peak_megabytes
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import GenerationError
from entropy_sampler.runtime.models import open_model
from entropy_sampler.terminal import with_progress


def startup(args: Arguments) -> Report:
    """The median time from starting a command to its first byte of output."""
    open_model(args.options).close()  # This warms the page cache.
    commands = {
        "--help": command_line("--help"),
        "generate --help": command_line("generate", "--help"),
        "generate": command_line("generate", PROMPTS[0], "-n", "4", options=args.options),
    }
    timers = {name: partial(_seconds_to_output, command) for name, command in commands.items()}
    times = common.median_seconds(timers, args.repeats)
    return args.report(
        [{"measure": n, "seconds": s} for n, s in times.items()], repeats=args.repeats
    )


def resume(args: Arguments) -> Report:
    """The time to the first token for a long prompt: prefilled, and from `--prompt-cache`."""
    with open_model(args.options) as model:
        text = common.long_text(model, args.tokens)
        tokens = len(model.vocab.tokenize(text))
    with tempfile.TemporaryDirectory() as folder:
        prompt, cache = Path(folder, "prompt.txt"), Path(folder, "cache")
        flags = ("--raw", "-f", str(prompt), f"--prompt-cache={cache}", "-n", "1", "--ignore-eos")

        def time_prompt(ending: str = "", *, is_cached: bool = True) -> float:
            if not is_cached:
                cache.unlink(missing_ok=True)
            prompt.write_text(text + ending, "utf-8")
            return _seconds_to_output(command_line("generate", *flags, options=args.options))

        timers = {
            "read": partial(time_prompt, is_cached=False),
            "resumed": partial(time_prompt, ""),
            "resumed after a new line": partial(time_prompt, PROMPTS[0]),
        }
        times = common.median_seconds(timers, args.repeats)
        cache_mb = round(cache.stat().st_size / 2**20)
    results = [{"measure": n, "seconds": s, "gain": times["read"] / s} for n, s in times.items()]
    return args.report(results, tokens=tokens, repeats=args.repeats, cache_mb=cache_mb)


def memory(args: Arguments) -> Report:
    """Peak memory after each fifth of one long completion, with the default preset."""
    options, tokens, results = args.options, args.tokens, []
    with open_model(options) as model:
        settings = Settings(seed=0, ignore_eos=True, max_tokens=tokens).updated(args.settings)
        workload = methods.Workload(common.prompt_tokens(model, 0, options=options), settings)
        with closing(methods.start("default", model, options, workload)) as stream:
            for count, _ in enumerate(with_progress("Generating", stream, tokens), start=1):
                if count == 1 or count % max(1, tokens // 5) == 0:
                    results.append({"tokens": count, "peak_memory_mb": peak_megabytes()})
    return args.report(results)


def _seconds_to_output(command: list[str]) -> float:
    started, pipe = time.perf_counter(), subprocess.PIPE
    with subprocess.Popen(command, bufsize=0, stdout=pipe, stderr=pipe) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        _, errors = process.communicate()
    if process.returncode != 0:
        raise GenerationError(f"the timed command failed: {errors.decode(errors='replace')}")
    return seconds
