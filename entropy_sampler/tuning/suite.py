"""The writing suite: four jobs that writers give a model."""

import tomllib
from pathlib import Path

from entropy_sampler.errors import SettingsError
from entropy_sampler.files.prompts import Prompt
from entropy_sampler.tuning.books import passages

JOBS = ("story", "continue", "role-play", "long")
_PASSAGES = 40
_PASSAGE_WORDS = (300, 400, 300, 600, 300, 900, 400, 1500)


def parse_jobs(listed: str) -> list[str]:
    names = {name.strip() for name in listed.lower().split(",")}
    if unknown := names - {"writing", *JOBS}:
        raise SettingsError(
            f"there is no suite {min(unknown)!r}. Give writing, or some of: {', '.join(JOBS)}."
        )
    return [job for job in JOBS if {job, "writing"} & names]


def suite_prompts(jobs: list[str], size: int, books: Path | None) -> list[Prompt]:
    """The first `size` prompts of each job, or all if that is 0."""
    written = tomllib.loads(Path(__file__).with_name("suite.toml").read_text("utf-8"))
    story = "Write a story of about 150 words about {}."
    long = "Write a story of at least 600 words about {}."
    prompts = {
        "story": [Prompt(story.format(s), "story", max_tokens=260) for s in written["stories"]],
        "long": [Prompt(long.format(s), "long", max_tokens=1200) for s in written["long"]],
        "role-play": [_role_play(*turns) for turns in written["role_play"]],
    }
    if "continue" in jobs:
        if books is None:
            raise SettingsError("the job `continue` needs --books, a folder of novels.")
        count = min(size or _PASSAGES, _PASSAGES)
        texts = passages(books, [_PASSAGE_WORDS[n % len(_PASSAGE_WORDS)] for n in range(count)])
        prompts["continue"] = [Prompt(text, "continue", raw=True, max_tokens=130) for text in texts]
    return [prompt for job in jobs for prompt in prompts[job][: size or None]]


def _role_play(character: str, *turns: str) -> Prompt:
    system = f"{character} Stay in character, and write only your own next turn."
    return Prompt(turns[-1], "role-play", history=(system, *turns[:-1]), max_tokens=160)
