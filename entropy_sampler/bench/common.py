"""What the benchmarks share: arguments, prompts, timing, and a description of the machine."""

import dataclasses
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from entropy_sampler.config.declared import flag_names
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.settings import Settings
from entropy_sampler.prompt.builder import EncodedPrompt
from entropy_sampler.prompt.encoder import PromptEncoder
from entropy_sampler.provision import machine
from entropy_sampler.provision.models import resolve_model
from entropy_sampler.runtime.models import find_model, gpus_in_use, thread_count
from entropy_sampler.terminal import with_progress
from llama_capi import Library, Model

Report = dict[str, Any]
"""`setup` describes the run. Every other key holds a table, as a list of rows."""

PROMPTS = (
    "Write the opening of a ghost story.",
    "Describe a harbour town at dawn, as a sailor coming home sees it.",
    "Write a scene in which two sisters argue over their father's house.",
    "Tell a fable about a fox who wanted to learn to read.",
    "Write a letter from an astronaut to the daughter she left on Earth.",
    "Write the first page of a detective novel set in a desert hotel.",
    "Write a poem about the last tram of the night.",
    "Tell the story of a baker who finds a key inside a loaf.",
)
_DEFAULT_OPTIONS = LoadOptions(reasoning="off")
_WEATHER = ("fog until noon", "a fresh wind from the west", "rain", "calm", "squalls after dark")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """The flags of `entropy-sampler bench`. Each mode uses those that apply to it."""

    options: LoadOptions
    settings: Mapping[str, Any]
    methods: list[str]
    top_ks: list[int]
    tokens: int
    repeats: int
    context: int
    clients: int
    requests: int
    samples: int
    text: str | None
    baseline_lib: str | None
    measures_memory: bool

    def report(self, results: list[dict[str, Any]], **details: object) -> Report:
        """`details` follow the description of the model and the machine."""
        options, (library, path) = self.options, find_model(self.options)
        gpus = [device.description for device in gpus_in_use(library, options)]
        setup = {
            "model": path.name,
            **({"draft": resolve_model(options.draft_model).name} if options.draft_model else {}),
            "library": describe_library(library),
            "processor": machine.processor_name(),
            "gpus": gpus if options.n_gpu_layers else [],
            "threads": thread_count(options),
        }
        return {"setup": setup | details, "results": results}


def prompt_tokens(
    model: Model, index: int, filler: int = 0, *, options: LoadOptions = _DEFAULT_OPTIONS
) -> list[int]:
    """One of `PROMPTS`, preceded by about `filler` tokens of other text."""
    return encode_prompt(model, index, filler, options, Settings()).tokens


def encode_prompt(
    model: Model, index: int, filler: int, options: LoadOptions, settings: Settings
) -> EncodedPrompt:
    """Like `prompt_tokens`, but with the style and negative prompt from `settings`."""
    encoder = PromptEncoder(model, model.n_ctx_train, options=options)
    text = PROMPTS[index % len(PROMPTS)]
    if filler:
        text = f"{long_text(model, filler)}\nSet that log aside. {text}"
    prompt = encoder.from_text(text if encoder.chat.source else f"{text}\n\n", raw=False)
    return encoder.encode(prompt, dataclasses.replace(settings, token_healing="off"))


def long_text(model: Model, tokens: int) -> str:
    """A ship's log of at least this many tokens."""
    lines: list[str] = []
    while tokens > 0:
        lines.append(log_entry(len(lines) + 1))
        tokens -= len(model.vocab.tokenize(lines[-1]))
    return "".join(lines)


def log_entry(day: int) -> str:
    return f"Day {day}: {_WEATHER[day % len(_WEATHER)]}; {day * 37 % 90} miles made.\n"


def describe_library(library: Library) -> str:
    return f"{library.commit} ({' '.join(library.features)})"


def seconds_taken(function: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def median_seconds(timers: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """Runs the timers in order, `repeats` times, and returns the median of each."""
    runs = [
        {name: timer() for name, timer in timers.items()}
        for _ in with_progress("Timing", range(repeats), repeats)
    ]
    return {name: statistics.median(run[name] for run in runs) for name in timers}


def tokens_per_second(timings: Sequence[tuple[float, float]]) -> float:
    return sum(tokens for tokens, _ in timings) / sum(seconds for _, seconds in timings)


def child_process(max_tasks: int | None = None) -> ProcessPoolExecutor:
    """One worker process, which is replaced after `max_tasks`."""
    return ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=max_tasks
    )


def command_line(*arguments: str, options: LoadOptions | None = None) -> list[str]:
    """The command that runs `entropy-sampler`, with `options` turned into flags."""
    command = [sys.executable, "-m", "entropy_sampler", *arguments]
    for field in dataclasses.fields(LoadOptions) if options else ():
        value, flag = getattr(options, field.name), flag_names(field)[0]
        if value == field.default:
            continue
        if isinstance(value, bool):
            command.append(flag if value else f"--no-{flag[2:]}")
        else:
            command += [f"{flag}={each}" for each in (value if type(value) is tuple else [value])]
    return command
