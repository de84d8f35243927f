"""What every benchmark shares: its prompts, and a description of where it ran."""

import dataclasses
import sys
from typing import Any

from entropy_sampler.config.declared import flag_names
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.settings import Settings
from entropy_sampler.prompt.encoder import EncodedPrompt, PromptEncoder
from entropy_sampler.provision import machine
from entropy_sampler.provision.models import resolve_model
from entropy_sampler.runtime.models import thread_count
from llama_capi import Model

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
_USUAL_OPTIONS = LoadOptions(reasoning="off")
_WEATHER = ("fog until noon", "a fresh wind from the west", "rain", "calm", "squalls after dark")


def prompt_tokens(
    model: Model, index: int, filler: int = 0, *, options: LoadOptions = _USUAL_OPTIONS
) -> list[int]:
    """After about `filler` tokens of other text."""
    return fitted_prompt(model, index, filler, options, Settings()).tokens


def fitted_prompt(
    model: Model, index: int, filler: int, options: LoadOptions, settings: Settings
) -> EncodedPrompt:
    """The same, with the style and the negative prompt that `settings` have."""
    encoder = PromptEncoder(model, model.n_ctx_train, options=options)
    text = PROMPTS[index % len(PROMPTS)]
    if filler:
        text = f"{long_text(model, filler)}\nSet that log aside. {text}"
    prompt = encoder.from_text(text if encoder.chat.source else f"{text}\n\n", raw=False)
    return encoder.encode(prompt, dataclasses.replace(settings, token_healing="off"))


def long_text(model: Model, tokens: int) -> str:
    """Whole lines, with about this many tokens or a few more."""
    lines: list[str] = []
    while tokens > 0:
        lines.append(log_entry(len(lines) + 1))
        tokens -= len(model.vocab.tokenize(lines[-1]))
    return "".join(lines)


def log_entry(day: int) -> str:
    return f"Day {day}: {_WEATHER[day % len(_WEATHER)]}; {day * 37 % 90} miles made.\n"


def describe_setup(model: Model, options: LoadOptions) -> dict[str, Any]:
    gpus = [device.description for device in model.library.devices if device.is_gpu]
    return {
        "model": model.path.name,
        **({"draft": resolve_model(options.draft_model).name} if options.draft_model else {}),
        "library": f"{model.library.commit} ({' '.join(model.library.features)})",
        "processor": machine.processor_name(),
        "gpus": gpus if options.n_gpu_layers else [],
        "threads": thread_count(options),
    }


def command_line(*arguments: str, options: LoadOptions | None = None) -> list[str]:
    """Starts `entropy-sampler` in a new process."""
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
