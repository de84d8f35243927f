"""Per-request settings. CLI flags, API fields and the reference are generated from these."""

import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from entropy_sampler.config.declared import INT32_MAX, declare
from entropy_sampler.config.method import (
    DEFAULT_ALPHA,
    MAX_TEXT_LENGTH,
    MethodSettings,
    UnsetAlpha,
    UnsetScore,
)
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.stages import StageSettings, parse_stage_order
from entropy_sampler.errors import SettingsError

BAN = -100.0
KEEP_OPENING = -2


@dataclass(frozen=True, kw_only=True)
class Settings(StageSettings, MethodSettings):
    """Everything that can change from one request to the next."""

    strategy: Literal["standard", "entropix", "entropix-attention"] = declare(
        "standard",
        "entropix adapts temperature, top-k, top-p and min-p to the entropy of the logits; "
        "entropix-attention also uses attention statistics.",
    )
    entropix_entropy: float = declare(
        1.0, "Entropix: threshold for high entropy, in bits.", ge=0, le=100
    )
    entropix_varentropy_low: float = declare(
        1.5, "Entropix: threshold for low varentropy.", ge=0, le=1000
    )
    entropix_varentropy_high: float = declare(
        2.25, "Entropix: threshold for high varentropy.", ge=0, le=1000
    )
    entropix_interval: int = declare(
        3, "Entropix: choose a mode every this many tokens.", ge=1, le=1000
    )
    think_text: str = declare(
        "", "Entropix: text to insert on entering think mode, such as 'Wait,'.", max_characters=1024
    )
    go_back: bool = declare(
        False, "Resample a token if entropy and varentropy are both high after it."
    )

    banned_strings: tuple[str, ...] = declare(
        (),
        "Phrases never to generate, ignoring case.",
        max_items=100_000,
        max_characters=1024,
        from_file=True,
    )
    grammar: str = declare(
        "",
        "A GBNF grammar to constrain the output.",
        max_characters=MAX_TEXT_LENGTH,
        from_file=True,
    )
    json_schema: str = declare(
        "",
        "A JSON schema to constrain the output.",
        max_characters=MAX_TEXT_LENGTH,
        from_file=True,
    )
    logit_bias: Mapping[int, float] = declare(
        {}, f"A bias to add to a token's logit, by token id; {BAN:.0f} or less bans the token."
    )

    seed: int = declare(-1, "Random seed; -1 picks one.", ge=-1, le=2**63 - 1)
    max_tokens: int = declare(
        -1,
        "Maximum number of tokens to generate; -1 runs until an end token or a full context.",
        ge=-1,
        le=INT32_MAX,
        flags=("--max-tokens", "-n", "--n-predict"),
    )
    stop: tuple[str, ...] = declare((), "Stop before any of these strings.")
    ignore_eos: bool = declare(False, "Never sample an end-of-generation token.")

    context_shift: bool = declare(
        False, "Truncate a prompt that is too long, and drop old tokens when the context is full."
    )
    n_keep: int = declare(
        KEEP_OPENING,
        "Tokens at the start that a context shift keeps; -1 is the whole prompt, -2 is BOS and the "
        "system prompt.",
        ge=KEEP_OPENING,
        le=INT32_MAX,
        flags=("--keep", "--n-keep"),
    )
    n_cache_reuse: int = declare(
        0,
        "Reuse cached chunks of at least this many tokens by shifting the KV cache, which is "
        "approximate; 0 is off.",
        ge=0,
        le=INT32_MAX,
        flags=("--cache-reuse", "--n-cache-reuse"),
    )
    token_healing: Literal["off", "space", "any"] = declare(
        "space",
        "Remove the end of the prompt and generate it again: space heals trailing whitespace, any "
        "heals any last token.",
    )

    def __post_init__(self) -> None:
        if isinstance(self.alpha, UnsetAlpha):
            is_greedy = self.temperature == self.dynatemp_range == 0 and not self.has_wave
            object.__setattr__(self, "alpha", UnsetAlpha(-1 if is_greedy else DEFAULT_ALPHA))
        if isinstance(self.future_score, UnsetScore):
            is_default = isinstance(self.alpha, UnsetAlpha) and not self.has_wave
            name = "certainty" if is_default else "entropy"
            object.__setattr__(self, "future_score", UnsetScore(name))

    def updated(self, changes: Mapping[str, Any]) -> Self:
        changes = dict(changes)
        if loading := changes.keys() & vars(LoadOptions()):
            raise SettingsError(f"{min(loading)} is fixed when the model is loaded. Give it there.")
        if isinstance(changes.get("json_schema"), Mapping):
            try:
                changes["json_schema"] = json.dumps(changes["json_schema"], ensure_ascii=False)
            except (TypeError, ValueError, RecursionError) as error:
                raise SettingsError(f"json_schema is not JSON: {error}.") from None
        for one, other in (("grammar", "json_schema"), ("json_schema", "grammar")):
            if changes.get(one) and changes.get(other):
                raise SettingsError("there is a grammar and a json_schema. Give one of them.")
            if changes.get(one):
                changes[other] = ""
        if isinstance(changes.get("samplers"), str | list | tuple):
            changes["samplers"] = parse_stage_order(changes["samplers"])
        if changes.get("future_score") == "":
            changes["future_score"] = MethodSettings.future_score
        if isinstance(changes.get("token_healing"), bool):
            changes["token_healing"] = "any" if changes["token_healing"] else "off"
        checked = super().updated(changes)
        if max(checked.logit_bias.values(), default=0) > 1e6:
            raise SettingsError("logit_bias: a bias must be at most 1000000.")
        # Validation turns the markers into a plain float and a plain string, so restore them.
        merged = vars(self) | {name: value for name, value in changes.items() if value is not None}
        markers: dict[str, Any] = {
            name: value
            for name, value in merged.items()
            if isinstance(value, UnsetAlpha | UnsetScore)
        }
        return replace(checked, **markers) if markers else checked

    def without_look_ahead(self) -> Self:
        return replace(
            self, alpha=-1.0, wave_period=0.0, confidence_threshold=1.0, exhaustive=False
        )

    @property
    def reads_attention(self) -> bool:
        return self.strategy == "entropix-attention"

    @property
    def has_wave(self) -> bool:
        return self.wave_period > 0 and self.wave_amplitude > 0

    @property
    def replaces_look_ahead(self) -> bool:
        """Whether Mirostat or adaptive-p samples the token, replacing look-ahead."""
        return self.mirostat > 0 or self.adaptive_target >= 0

    @property
    def looks_ahead(self) -> bool:
        return (self.alpha > -1 or self.has_wave) and not self.replaces_look_ahead

    @property
    def followed_tokens(self) -> int:
        """The most tokens that look-ahead decodes after a candidate."""
        return self.word_depth + self.depth - 1

    @property
    def backtracks(self) -> bool:
        return bool(
            self.banned_strings or self.go_back or self.guards_loops or self.profile_strength
        )

    @property
    def guards_loops(self) -> bool:
        is_greedy = self.temperature == self.dynatemp_range == 0 or self.top_k == 1
        return self.loop_guard and not (is_greedy or self.has_grammar)

    @property
    def has_grammar(self) -> bool:
        return bool(self.grammar or self.json_schema)

    @property
    def has_negative(self) -> bool:
        return bool(self.negative_prompt and self.contrast_negative)

    @property
    def contrasts(self) -> int:
        """The number of guidance sequences that are decoded beside the main one."""
        return bool(self.contrast_premise) + self.has_negative

    @property
    def forks(self) -> bool:
        return self.looks_ahead or self.exhaustive


def fresh_seed() -> int:
    return secrets.randbits(31)  # Fits any client's integer type.
