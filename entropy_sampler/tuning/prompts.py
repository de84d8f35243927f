"""Reads a sweep's prompts, and splits them into a choosing half and a reporting half."""

import random
from collections.abc import Sequence
from pathlib import Path

from entropy_sampler.errors import PromptError
from entropy_sampler.files.prompts import Prompt, read_prompt_file

BUILT_IN_PROMPTS = Path(__file__).with_name("prompts.jsonl")


def read_prompts(*paths: Path, raw: bool = False) -> list[Prompt]:
    """`raw` is the default for prompts that do not set it."""
    prompts: list[Prompt] = []
    places: dict[tuple[str, bool], str] = {}
    for path in paths:
        for place, prompt in read_prompt_file(path, raw=raw).items():
            # A duplicate would count twice, perhaps once in each half.
            if first := places.get((prompt.text, prompt.raw)):
                first = first.removeprefix(f"{path}, ")
                raise PromptError(f"{path}, {place.name}: it repeats {first}. Keep one.")
            places[prompt.text, prompt.raw] = f"{path}, {place.name}"
            prompts.append(prompt)
    if sum(not prompt.answers for prompt in prompts) < 2:
        raise PromptError(
            f"{paths[0]} needs at least two prompts without an answer: settings are chosen on one "
            "half of them, and reported on the other."
        )
    return prompts


def split_halves(prompts: Sequence[Prompt], *, shuffle: bool = True) -> list[list[int]]:
    """The indices in each half, stratified by kind. Prompts with an answer are in neither."""
    open_ended = [index for index, prompt in enumerate(prompts) if not prompt.answers]
    if shuffle:  # A file may alternate between two genres.
        random.Random(0).shuffle(open_ended)
    dealt = sorted(open_ended, key=lambda index: prompts[index].kind)
    return [sorted(dealt[::2]), sorted(dealt[1::2])]
