"""A tuning run's own options."""

from dataclasses import dataclass
from typing import Literal

from entropy_sampler.config.declared import Declared, declare

JUDGE_KEY_VARIABLE = "ENTROPY_SAMPLER_JUDGE_KEY"
BallotKind = Literal["choosing", "reporting", "all", "first"]


@dataclass(frozen=True, kw_only=True)
class TuneOptions(Declared):
    rivals: str = declare(
        "all",
        "none, or some of: min-p, top-p, tail-free, xtc, top-h, entropix, xtc-dry, asked. "
        "all is the first six.",
    )
    seeds: int = declare(2, "Samples for each prompt and configuration.", ge=1, le=1000)
    scorer: str | None = declare(None, "The model that scores the samples. Default: the writer.")
    scored_seeds: int = declare(
        0, "Score and judge only this many of the seeds; 0 is all.", ge=0, le=1000
    )
    slop_list: str | None = declare(
        None,
        "A profile, or one phrase to a line, to count slop by. Default: the model's profile, for "
        "configurations that do not avoid it.",
    )
    max_loss: float = declare(
        0.3,
        "The coherence, in nats a token, that a recommendation may give up against plain sampling.",
        ge=-100,
        le=100,
    )
    parallel: int = declare(
        16, "Texts that one model writes at once.", ge=1, le=63, flags=("--parallel", "-np")
    )
    scheduler: str | None = declare(None, "The address of a Dask scheduler to run on.")
    judge: str | None = declare(
        None,
        f"A judge's OpenAI-compatible URL, such as http://127.0.0.1:8080/v1. "
        f"Its key: ${JUDGE_KEY_VARIABLE}.",
    )
    judge_model: str | None = declare(None, "The judge's model. Default: the first that it lists.")
