"""Per-request settings. CLI flags, API fields and the reference are generated from these."""

import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from entropy_sampler.config.declared import INT32_MAX, Declared, declare
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.stages import StageSettings, parse_stage_order
from entropy_sampler.errors import SettingsError

BAN = -100.0
KEEP_OPENING = -2
DEFAULT_ALPHA = -0.3
BUILT_IN_SCORES = ("certainty", "entropy")
_MAX_TEXT_LENGTH = 65_536


class UnsetAlpha(float):
    """Marks the default alpha, which becomes -1 at temperature 0 so that sampling is greedy."""


class UnsetScore(str):
    """Marks the default future score, which becomes `entropy` once alpha or a wave is given."""


@dataclass(frozen=True, kw_only=True)
class _MethodSettings(Declared):
    """The settings of look-ahead and steering."""

    alpha: float = declare(
        UnsetAlpha(DEFAULT_ALPHA),
        "Weight of a candidate token's future score F against its probability p: -1 is ordinary "
        "sampling, 0 samples by p * F, and 1 by F alone.",
        ge=-1,
        le=1,
    )
    wave_period: float = declare(
        0.0,
        "Vary alpha along a sine wave with this period, in tokens; 0 is off.",
        ge=0,
        le=1_000_000,
    )
    wave_amplitude: float = declare(0.5, "Amplitude of alpha's sine wave.", ge=0, le=2)
    top_n_future: int = declare(
        20,
        "The future entropy H is that of this many most likely tokens after the candidate.",
        ge=2,
        le=1_000_000,
    )
    confidence_threshold: float = declare(
        0.9,
        "Skip look-ahead and take the top token if it is at least this likely; 1 is off.",
        ge=0,
        le=1,
    )
    entropy_ceiling: float = declare(
        0.7, "Cap F at this value, so that fewer candidates are decoded; 1 is off.", ge=0.01, le=1
    )
    word_depth: int = declare(
        3,
        "Finish a candidate's word, by up to this many tokens, before measuring H; 0 is off.",
        ge=0,
        le=16,
    )
    depth: int = declare(
        1,
        "Look this many tokens ahead, along the likeliest path, and average H over them.",
        ge=1,
        le=16,
    )
    future_score: str = declare(
        UnsetScore("certainty"),
        "What look-ahead favours: certainty (the model is sure what comes next), entropy (many "
        "things could), or a Python function as MODULE:FUNCTION. If you give alpha or a wave, the "
        "default is entropy.",
        max_characters=256,
    )
    fork_width: int = declare(
        0, "Candidates per look-ahead batch; 0 is automatic. Affects speed only.", ge=0, le=127
    )
    exhaustive: bool = declare(
        False, "Measure H for every candidate. Slower, and samples the same token."
    )

    loop_guard: bool = declare(
        True,
        "Backtrack when the output starts to loop. Not applied with greedy sampling or a grammar.",
    )
    profile_strength: float = declare(
        0.0,
        "Probability of backtracking over a word or phrase that the model over-uses (see "
        "--profile); 0 is off, 1 bans them.",
        ge=0,
        le=1,
    )
    contrast_premise: float = declare(
        0.0,
        "Strength of classifier-free guidance towards the prompt: favours tokens that are likelier "
        "with the prompt than without it; 0 is off.",
        ge=0,
        le=10,
    )
    negative_prompt: str = declare(
        "",
        "A prompt for the kind of output to steer away from.",
        max_characters=_MAX_TEXT_LENGTH,
        from_file=True,
    )
    contrast_negative: float = declare(
        1.5, "Strength of the guidance away from the negative prompt.", ge=0, le=10
    )
    contrast_manuscript: bool = declare(
        True, "Use the negative prompt also to continue a raw prompt that has no direction."
    )
    style: str = declare(
        "",
        "Style instructions, appended to the system prompt. A raw prompt then gets one too.",
        max_characters=_MAX_TEXT_LENGTH,
    )
    direction: str = declare(
        "",
        "What should happen next, such as 'she refuses'. The model is told, and the text does not "
        "show it.",
        max_characters=_MAX_TEXT_LENGTH,
    )
    rewrite: str = declare(
        "",
        "A passage that the completion replaces. The model reads it, and `direction` says how to "
        "change it.",
        max_characters=_MAX_TEXT_LENGTH,
    )
    notes: str = declare(
        "",
        "Notes for the model. Those under a line such as `Keys: Marta, the pilot` enter the prompt "
        "when the text names a key. A file may be a SillyTavern lorebook or character card.",
        max_characters=2_000_000,
        from_file=True,
    )
    recall: bool = declare(
        False,
        "Drop the oldest text if the prompt is too long, and show the model the passages of it "
        "that bear on the present scene.",
    )
    divergence: float = declare(
        0.0,
        "How strongly completions of the same prompt are steered apart; 0 is off, 2 is a good "
        "start.",
        ge=0,
        le=10,
    )
    earlier_texts: tuple[str, ...] = declare(
        (),
        "Earlier completions of this prompt, for `divergence` to steer away from.",
        max_items=128,
        max_characters=_MAX_TEXT_LENGTH,
    )

    plain_reasoning: bool = declare(
        True,
        "Use ordinary sampling for reasoning, and apply look-ahead, steering, bans and grammars "
        "only to the answer.",
    )
    reasoning_budget: int = declare(
        -1, "Maximum number of reasoning tokens; -1 is unlimited.", ge=-1, le=INT32_MAX
    )


@dataclass(frozen=True, kw_only=True)
class Settings(StageSettings, _MethodSettings):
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
        max_characters=_MAX_TEXT_LENGTH,
        from_file=True,
    )
    json_schema: str = declare(
        "",
        "A JSON schema to constrain the output.",
        max_characters=_MAX_TEXT_LENGTH,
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
            changes["future_score"] = _MethodSettings.future_score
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
