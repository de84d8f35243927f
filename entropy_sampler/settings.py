"""The sampler's settings. Flags, request fields and the docs' table derive from these."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from entropy_sampler.declared import Declared, declare
from entropy_sampler.errors import SettingsError

MAX_CANDIDATES = 256
BAN = -100.0
_INT32_MAX = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class Settings(Declared):
    alpha: float = declare(
        0.0,
        "Weight of the future: -1 is ordinary sampling, 0 is p * H, 1 is H alone.",
        ge=-1,
        le=1,
    )
    wave_period: float = declare(
        0.0, "Tokens in one cycle of the alpha wave; 0 is off.", ge=0, le=1_000_000
    )
    wave_amplitude: float = declare(0.5, "How far the wave moves alpha each way.", ge=0, le=2)
    top_n_future: int = declare(
        20, "How many next tokens a candidate's entropy H is taken over.", ge=2, le=1_000_000
    )
    confidence_threshold: float = declare(
        0.9, "Take a token at least this likely without looking ahead; 1 is off.", ge=0, le=1
    )
    entropy_ceiling: float = declare(
        0.7, "H counts only up to this, which saves rows; 1 is off.", ge=0.01, le=1
    )
    word_depth: int = declare(
        3, "Follow a word up to this many tokens before measuring H; 0 is off.", ge=0, le=16
    )
    fork_width: int = declare(
        0,
        "Candidates decoded together; 0 suits the device. It changes speed only.",
        ge=0,
        le=127,
    )
    exhaustive: bool = declare(False, "Measure every candidate: the same draw, more slowly.")

    temperature: float = declare(
        1.0,
        "Higher flattens the scores; 0 takes the best.",
        ge=0,
        le=100,
        flags=("--temperature", "--temp"),
    )
    top_k: int = declare(
        20,
        f"Keep this many tokens; 0 or less keeps all. Look-ahead keeps at most {MAX_CANDIDATES}.",
        ge=-_INT32_MAX,
        le=_INT32_MAX,
    )
    top_p: float = declare(
        1.0, "Keep the fewest tokens that hold this much probability; 1 is off.", ge=0, le=1
    )
    min_p: float = declare(
        0.05, "Drop tokens below this share of the likeliest one's probability.", ge=0, le=1
    )
    logit_bias: Mapping[int, float] = declare(
        {}, f"Added to these tokens' logits; {BAN:.0f} or less bans a token."
    )

    seed: int = declare(-1, "Seed of the draws; -1 takes a fresh one.", ge=-1, le=2**63 - 1)
    max_tokens: int = declare(
        -1,
        "Stop after this many tokens; -1 runs to the text's or the context's end.",
        ge=-1,
        le=_INT32_MAX,
        flags=("--max-tokens", "-n"),
    )
    stop: tuple[str, ...] = declare((), "Stop before any of these strings.")
    ignore_eos: bool = declare(False, "Never let the model end the text.")

    def updated(self, changes: Mapping[str, Any]) -> Self:
        if isinstance(changes.get("stop"), str):
            changes = {**changes, "stop": [changes["stop"]]}
        checked = super().updated(changes)
        if max(checked.logit_bias.values(), default=0) > 1e6:
            raise SettingsError("logit_bias: a bias must be at most 1000000.")
        return checked

    @property
    def has_wave(self) -> bool:
        return self.wave_period > 0 and self.wave_amplitude > 0

    @property
    def looks_ahead(self) -> bool:
        return self.alpha > -1 or self.has_wave


def fresh_seed() -> int:
    return secrets.randbits(31)  # Every client's integers hold it.
