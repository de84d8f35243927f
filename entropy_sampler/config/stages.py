"""The sampler chain's stages: their settings, names and order, which follow llama.cpp's."""

import re
from dataclasses import dataclass
from typing import Any

from entropy_sampler.config.declared import INT32_MAX, Declared, declare
from entropy_sampler.errors import SettingsError

COMPLETION = -2  # As `repeat_last_n`.
MAX_CANDIDATES = 256
STAGE_SETTINGS: dict[str, dict[str, float]] = {
    "penalties": {"repeat_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0},
    "dry": {"dry_multiplier": 0},
    "top_n_sigma": {"top_n_sigma": -1},
    "top_k": {"top_k": 0},
    "tfs_z": {"tfs_z": 1},
    "typ_p": {"typical_p": 1},
    "top_h": {"top_h": 1},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "xtc": {"xtc_probability": 0},
    "temperature": {"temperature": 1, "dynatemp_range": 0},
}
"""The stages in default order, each with the setting values that turn it off."""
STAGES = tuple(STAGE_SETTINGS)
STAGES_OFF = {name: off for stage in STAGE_SETTINGS.values() for name, off in stage.items()}
# llama.cpp's names and aliases, without - and _. adaptive-p and infill are accepted and ignored.
_STAGE_NAMES = {name.replace("_", ""): name for name in STAGES} | {
    "temp": "temperature", "nucleus": "top_p", "typ": "typ_p", "typical": "typ_p",
    "typicalp": "typ_p", "tfs": "tfs_z", "adaptivep": "", "infill": "",
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class StageSettings(Declared):
    temperature: float = declare(
        1.0,
        "Sampling temperature. 0 is greedy, or takes the best look-ahead score if alpha is given.",
        ge=0,
        le=100,
        flags=("--temperature", "--temp"),
    )
    top_k: int = declare(
        20,
        "Keep the k most likely tokens; 0 or less is off. Look-ahead keeps at most "
        f"{MAX_CANDIDATES}.",
        ge=-INT32_MAX,
        le=INT32_MAX,
    )
    top_p: float = declare(
        1.0, "Keep the most likely tokens up to this cumulative probability; 1 is off.", ge=0, le=1
    )
    min_p: float = declare(
        0.05,
        "Drop tokens below this fraction of the top token's probability; 0 is off.",
        ge=0,
        le=1,
    )
    typical_p: float = declare(
        1.0,
        "Locally typical sampling: the probability mass to keep; 1 is off.",
        ge=0,
        le=1,
        flags=("--typical-p", "--typical"),
    )
    tfs_z: float = declare(
        1.0, "Tail-free sampling; 1 is off.", ge=0, le=1, flags=("--tfs-z", "--tfs")
    )
    top_h: float = declare(
        1.0,
        "Top-H: keep the most likely tokens up to this fraction of the entropy; 1 is off.",
        ge=0,
        le=1,
    )
    top_n_sigma: float = declare(
        -1.0,
        "Keep logits within this many standard deviations of the top one; 0 or less is off.",
        ge=-1,
        le=1000,
        flags=("--top-n-sigma", "--top-nsigma"),
    )
    xtc_probability: float = declare(
        0.0, "XTC: probability of excluding the top choices at a step; 0 is off.", ge=0, le=1
    )
    xtc_threshold: float = declare(
        0.1, "XTC: minimum probability of a top choice; above 0.5 is off.", ge=0, le=1
    )
    min_keep: int = declare(
        0,
        "Minimum number of tokens that a filter keeps. Top-k and top-n-sigma ignore it.",
        ge=0,
        le=INT32_MAX,
    )
    dynatemp_range: float = declare(
        0.0,
        "Dynamic temperature: vary it by up to this much with the entropy; 0 is off.",
        ge=0,
        le=100,
    )
    dynatemp_exponent: float = declare(
        1.0,
        "Dynamic temperature: the exponent applied to the entropy.",
        ge=0,
        le=100,
        flags=("--dynatemp-exponent", "--dynatemp-exp"),
    )
    samplers: tuple[str, ...] = declare(
        STAGES, "The sampler chain's stages in order, separated by semicolons.", max_items=64
    )

    repeat_penalty: float = declare(
        1.0, "Repetition penalty for recent tokens; 1 is off.", ge=0.01, le=100
    )
    frequency_penalty: float = declare(
        0.0, "Subtracted from a recent token's logit per occurrence; 0 is off.", ge=-100, le=100
    )
    presence_penalty: float = declare(
        0.0, "Subtracted once from the logit of each recent token; 0 is off.", ge=-100, le=100
    )
    repeat_last_n: int = declare(
        64,
        "Number of recent tokens to penalise; -1 is all, -2 the completion, 0 is off.",
        ge=COMPLETION,
        le=INT32_MAX,
    )
    dry_multiplier: float = declare(
        0.0, "DRY: penalty for extending a repeated sequence; 0 is off.", ge=0, le=100
    )
    dry_base: float = declare(
        1.75, "DRY: the penalty's growth factor per repeated token; below 1 is off.", ge=0, le=100
    )
    dry_allowed_length: int = declare(
        2, "DRY: penalise tokens that extend a repeat beyond this length.", ge=0, le=256
    )
    dry_penalty_last_n: int = declare(
        -1, "DRY: number of recent tokens to search; -1 is all, 0 is off.", ge=-1, le=INT32_MAX
    )
    dry_sequence_breakers: tuple[str, ...] = declare(
        ("\n", ":", '"', "*"),
        "DRY: strings that a repeated sequence cannot span.",
        flags=("--dry-sequence-breakers", "--dry-sequence-breaker"),
        max_items=256,
    )

    mirostat: int = declare(
        0, "Mirostat version, 1 or 2; 0 is off. Replaces look-ahead.", ge=0, le=2
    )
    mirostat_tau: float = declare(
        5.0,
        "Mirostat: target surprise, in bits.",
        ge=0,
        le=100,
        flags=("--mirostat-tau", "--mirostat-ent"),
    )
    mirostat_eta: float = declare(
        0.1, "Mirostat: learning rate.", ge=0, le=10, flags=("--mirostat-eta", "--mirostat-lr")
    )
    adaptive_target: float = declare(
        -1.0,
        "Adaptive-p: target token probability; below 0 is off. Replaces look-ahead.",
        ge=-1,
        le=1,
    )
    adaptive_decay: float = declare(
        0.9, "Adaptive-p: decay of its moving average; higher adapts more slowly.", ge=0, le=0.99
    )


def stage_named(name: str) -> str | None:
    return _STAGE_NAMES.get(re.sub("[-_ ]", "", name.lower()))


def parse_stage_order(given: str | list[Any] | tuple[Any, ...]) -> list[str]:
    text = given if isinstance(given, str) else ";".join(map(str, given))
    names = [name for name in re.split("[;,]", text) if name.strip()]
    if unknown := [name for name in names if stage_named(name) is None]:
        raise SettingsError(
            f"samplers has no stage {unknown[0][:40]!r}. There are: {', '.join(STAGES)}."
        )
    return [stage for name in names if (stage := stage_named(name))]
