"""The prompts of a sweep, and the two halves that they are dealt into."""

from collections.abc import Sequence
from pathlib import Path

from entropy_sampler.errors import PromptError
from entropy_sampler.text.prompt_files import Prompt, read_prompt_file
from entropy_sampler.text.records import Place

__all__ = ["BUILT_IN_PROMPTS", "Prompt", "read_prompts", "split_halves"]

BUILT_IN_PROMPTS = Path(__file__).with_name("prompts.jsonl")


def read_prompts(path: Path, *, raw: bool = False) -> list[Prompt]:
    """`raw` is for those that do not say."""
    prompts = read_prompt_file(path, raw=raw)
    places: dict[tuple[str, bool], Place] = {}
    for place, prompt in prompts.items():
        # It would count twice, perhaps once in each half.
        if (first := places.setdefault((prompt.text, prompt.raw), place)) != place:
            raise PromptError(f"{path}, {place.name}: it repeats {first.name}. Keep one.")
    if sum(not prompt.answers for prompt in prompts.values()) < 2:
        raise PromptError(
            f"{path} needs at least two prompts without an answer: settings are chosen on one "
            "half of them, and reported on the other."
        )
    return list(prompts.values())


def split_halves(prompts: Sequence[Prompt]) -> tuple[list[int], list[int]]:
    """The open prompts to choose on and to report on. Each kind is dealt out in turn."""
    open_ones = [index for index, prompt in enumerate(prompts) if not prompt.answers]
    dealt = sorted(open_ones, key=lambda index: prompts[index].kind)
    return sorted(dealt[::2]), sorted(dealt[1::2])
