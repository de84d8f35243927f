"""The options of `entropy-sampler tune`."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from entropy_sampler.config.declared import Declared, declare
from entropy_sampler.errors import TuningError, how_to_install

JUDGE_KEY_VARIABLE = "ENTROPY_SAMPLER_JUDGE_KEY"
BallotKind = Literal["choosing", "reporting", "all", "first"]


@dataclass(frozen=True, kw_only=True)
class TuneOptions(Declared):
    rivals: str = declare(
        "all",
        "The samplers to compare with: none, or some of min-p, top-p, tail-free, xtc, top-h, "
        "entropix, xtc-dry, asked. all is the first six.",
    )
    suite: str = declare(
        "",
        "Use the prompts of the suite `writing`, or of some of its jobs: story, continue, "
        "role-play, long.",
    )
    suite_size: int = declare(0, "Prompts for each job of the suite; 0 is all.", ge=0, le=1000)
    books: str | None = declare(
        None, "A folder of novels, from which the suite takes the passages to continue."
    )
    seeds: int = declare(2, "Samples for each prompt and configuration.", ge=1, le=1000)
    scorer: str | None = declare(None, "The model that scores the samples. Default: --model.")
    scored_seeds: int = declare(
        0, "Score and judge only this many of the seeds; 0 is all.", ge=0, le=1000
    )
    slop_list: str | None = declare(
        None,
        "A profile or phrase list for the slop measure. Default: the model's profile, except for "
        "configurations that avoid it.",
    )
    max_loss: float = declare(
        0.3,
        "How far a recommendation's coherence may fall below plain sampling's, in nats per token.",
        ge=-100,
        le=100,
    )
    parallel: int = declare(
        16, "Concurrent requests per model.", ge=1, le=63, flags=("--parallel", "-np")
    )
    scheduler: str | None = declare(None, "The address of a Dask scheduler to run on.")
    judge: str | None = declare(
        None,
        f"A judge's OpenAI-compatible URL, such as http://127.0.0.1:8080/v1. "
        f"Its key: ${JUDGE_KEY_VARIABLE}.",
    )
    judge_model: str | None = declare(None, "The judge's model. Default: the first that it lists.")


def require_extra() -> None:
    """Call it before importing `reporting`."""
    if not (find_spec("matplotlib") and find_spec("spellchecker")):
        raise TuningError(f"tune needs matplotlib and pyspellchecker. {how_to_install('tune')}")
