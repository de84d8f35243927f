"""`entropy-sampler profile`."""

import dataclasses
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from entropy_sampler.commands.flags import Given, JsonFlag, with_flags
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.presets import build_settings
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import PromptError
from entropy_sampler.files.manuscripts import read_manuscript
from entropy_sampler.files.prompts import read_prompt_file
from entropy_sampler.files.writing import back_up, check_writable, write_atomically
from entropy_sampler.terminal import notice, printable

if TYPE_CHECKING:
    from entropy_sampler.profiling.overuse import Entry

_TOKENS = 200
_PARALLEL = 16
_SHOWN_ENTRIES = 40
_UNUSED_OPTIONS = {"profile", "draft_model", "draft_lookup", "draft_max"}
_OPTIONS = {field.name for field in dataclasses.fields(LoadOptions)} - _UNUSED_OPTIONS


@with_flags("options", LoadOptions, only=_OPTIONS)
@with_flags("settings", Settings, only=["max_tokens", "seed", "temperature", "style"])
def profile(
    *,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="FILE", help="Default: this model's saved profile."),
    ] = None,
    baseline: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A file or folder of human prose. May be repeated."),
    ] = None,
    prompts: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Your prompts, as for tune.")
    ] = None,
    texts: Annotated[
        int | None, typer.Option(min=3, max=100_000, help="Samples. Default: one per prompt.")
    ] = None,
    ratio: Annotated[
        float,
        typer.Option(min=1.5, help="List entries at least this many times as frequent as usual."),
    ] = 10,
    language: Annotated[str, typer.Option(help="The language of the word frequency list.")] = "en",
    as_json: JsonFlag = False,
    settings: Given,
    options: Given,
) -> None:
    """Find the words, names and phrases that a model over-uses.

    Use --profile-strength to avoid them. To resume an interrupted run, repeat the command.

    \b
    entropy-sampler profile -m story.gguf
    entropy-sampler profile -m story.gguf --baseline my-novels/ --texts 500
    """
    from entropy_sampler.config.profiles import dump_profile, saved_profile_path
    from entropy_sampler.profiling import overuse
    from entropy_sampler.profiling.texts import built_in_prompts, generate_texts
    from entropy_sampler.runtime.batches import batch_capacity
    from entropy_sampler.runtime.loader import Runtime
    from entropy_sampler.runtime.models import model_name

    load = LoadOptions(reasoning="off").updated(options)
    configure = partial(build_settings, "plain", {"max_tokens": _TOKENS, "seed": 0} | settings)
    frequency = overuse.general_frequencies(language)
    human_texts = [read_manuscript(file) for path in baseline or () for file in _text_files(path)]
    asked = [each for file in prompts or () for each in read_prompt_file(file).values()]
    asked = asked or built_in_prompts()
    if out:
        check_writable(out)
    with Runtime(load, batch_capacity(_PARALLEL), configure) as runtime:
        name = model_name(runtime.model)
        samples = generate_texts(runtime, asked, texts or len(asked))
    entries = overuse.find_overuse(samples, frequency, human_texts, ratio)
    if not entries:
        raise PromptError("nothing was over-used across three prompts. Add --texts or --prompts.")

    path = out or saved_profile_path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    description = f"What {name} over-used in {len(samples):,} texts, the worst first."
    content = dump_profile(overuse.as_profile(entries), description).encode()
    if path.exists() and path.read_bytes() != content:  # It may have been edited.
        copy = back_up(path, lambda number: f"{path.name}.{number}.old")
        notice(f"The earlier file is now {copy}.")
    with write_atomically(path) as file:
        file.write(content)
    if as_json:
        print(json.dumps({"path": str(path), "entries": [*map(dataclasses.asdict, entries)]}))
    else:
        _print_table(entries[:_SHOWN_ENTRIES], len({prompt for prompt, _ in samples}))
    flags = f"--profile {path} --profile-strength 1" if out else "--profile-strength 1"
    notice(f"Saved {len(entries):,} entries to {path}. To avoid them, give {flags}.")


def _text_files(path: Path) -> list[Path]:
    from entropy_sampler.tuning.books import text_files

    if not (files := text_files(path) if path.is_dir() else [path]):
        raise PromptError(f"{path} holds no .txt or .md file, and no .docx.")
    return files


def _print_table(entries: Sequence["Entry"], prompts: int) -> None:
    print(f"{'':>4}  {'entry':<32} {'kind':<7} {'prompts':>8} {'over-use':>9}")
    for rank, entry in enumerate(entries, 1):
        print(
            f"{rank:>3}.  {printable(entry.text):<32} {entry.kind[:-1]:<7} "
            f"{entry.prompts / prompts:>8.0%} {entry.ratio:>8,.0f}x"
        )
