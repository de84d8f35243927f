"""The sampler's settings. Flags, request fields and the docs' table derive from these."""

import json
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from entropy_sampler.config.declared import Declared, declare
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.errors import SettingsError

MAX_CANDIDATES = 256
BAN = -100.0
KEEP_OPENING = -2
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
"""The stages in their default order. Each has its settings, with the values that turn it off."""
STAGES = tuple(STAGE_SETTINGS)
INT32_MAX = 2**31 - 1
DEFAULT_ALPHA = -0.5  # With the confidence threshold, from docs/study.md.
_MAX_GRAMMAR = 65_536
# llama.cpp's spellings, without - and _. Its last two stages need no place in our order.
_STAGE_NAMES = {name.replace("_", ""): name for name in STAGES} | {
    "temp": "temperature", "nucleus": "top_p", "typ": "typ_p", "typical": "typ_p",
    "typicalp": "typ_p", "tfs": "tfs_z", "adaptivep": "", "infill": "",
}  # fmt: skip


class UnsetAlpha(float):
    """The alpha of a user who has not chosen one. It is -1 at temperature 0, which is greedy."""


@dataclass(frozen=True, kw_only=True)
class Settings(Declared):
    alpha: float = declare(
        UnsetAlpha(DEFAULT_ALPHA),
        "How much to favour an open future: -1 is ordinary sampling, 0 is p * H, 1 is H alone.",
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
        0.9, "Look-ahead takes a token that is at least this likely at once; 1 is off.", ge=0, le=1
    )
    entropy_ceiling: float = declare(
        0.7, "H counts only up to this, which saves rows; 1 is off.", ge=0.01, le=1
    )
    word_depth: int = declare(
        3, "Follow a word up to this many tokens before measuring H; 0 is off.", ge=0, le=16
    )
    fork_width: int = declare(
        0,
        "Candidates decoded together; 0 tunes itself. It changes speed only.",
        ge=0,
        le=127,
    )
    exhaustive: bool = declare(False, "Measure every candidate: the same draw, more slowly.")

    loop_guard: bool = declare(
        True,
        "Backtrack when the text begins to repeat itself, unless it is greedy or has a grammar.",
    )
    profile_strength: float = declare(
        0.0,
        "The chance that an over-used word or phrase of the profile is drawn again; 1 bans them.",
        ge=0,
        le=1,
    )
    contrast_premise: float = declare(
        0.0, "Favour tokens that the prompt explains better than the text alone.", ge=0, le=10
    )
    negative_prompt: str = declare(
        "", "Instructions for the kind of text to steer away from.", longest=65_536, from_file=True
    )
    contrast_negative: float = declare(
        1.5, "How hard to steer away from the negative prompt.", ge=0, le=10
    )
    style: str = declare("", "Added to a chat's system prompt.", longest=65_536)
    divergence: float = declare(
        0.0,
        "How hard the texts for one prompt steer away from each other; 0 is off, 2 a good start.",
        ge=0,
        le=10,
    )
    earlier_texts: tuple[str, ...] = declare(
        (), "Earlier texts for this prompt, for `divergence`.", most=128, longest=65_536
    )

    plain_reasoning: bool = declare(
        True,
        "Sample reasoning plainly: look-ahead, steering, bans and a grammar start at the answer.",
    )
    reasoning_budget: int = declare(
        -1, "Close a chat's reasoning after this many tokens; -1 is no limit.", ge=-1, le=INT32_MAX
    )

    temperature: float = declare(
        1.0,
        "Higher flattens the scores. 0 is greedy, or the best score if alpha is given.",
        ge=0,
        le=100,
        flags=("--temperature", "--temp"),
    )
    top_k: int = declare(
        20,
        f"Keep this many tokens; 0 or less keeps all. Look-ahead keeps at most {MAX_CANDIDATES}.",
        ge=-INT32_MAX,
        le=INT32_MAX,
    )
    top_p: float = declare(
        1.0, "Keep the fewest tokens that hold this much probability; 1 is off.", ge=0, le=1
    )
    min_p: float = declare(
        0.05, "Drop tokens below this share of the likeliest one's probability.", ge=0, le=1
    )
    typical_p: float = declare(
        1.0,
        "Keep this much probability, of the tokens nearest the mean surprise; 1 is off.",
        ge=0,
        le=1,
        flags=("--typical-p", "--typical"),
    )
    tfs_z: float = declare(
        1.0, "Tail-free sampling; 1 is off.", ge=0, le=1, flags=("--tfs-z", "--tfs")
    )
    top_h: float = declare(
        1.0, "Keep tokens up to this share of the entropy; 1 is off.", ge=0, le=1
    )
    top_n_sigma: float = declare(
        -1.0,
        "Keep logits within this many deviations of the top; 0 or less is off.",
        ge=-1,
        le=1000,
        flags=("--top-n-sigma", "--top-nsigma"),
    )
    xtc_probability: float = declare(
        0.0, "The chance that a step excludes its top choices; 0 is off.", ge=0, le=1
    )
    xtc_threshold: float = declare(
        0.1, "The probability that makes a token a top choice; above 0.5 is off.", ge=0, le=1
    )
    min_keep: int = declare(
        0,
        "The fewest tokens that a filter may leave, top-k and top-n-sigma aside.",
        ge=0,
        le=INT32_MAX,
    )
    dynatemp_range: float = declare(
        0.0, "The temperature moves this far each way with the entropy; 0 is off.", ge=0, le=100
    )
    dynatemp_exponent: float = declare(
        1.0,
        "The power of the entropy in dynamic temperature.",
        ge=0,
        le=100,
        flags=("--dynatemp-exponent", "--dynatemp-exp"),
    )
    samplers: tuple[str, ...] = declare(
        STAGES, "The stages in order, separated by semicolons.", most=64
    )

    repeat_penalty: float = declare(
        1.0, "Scales down the logits of recent tokens; 1 is off.", ge=0.01, le=100
    )
    frequency_penalty: float = declare(
        0.0, "Taken off a recent token's logit for each use.", ge=-100, le=100
    )
    presence_penalty: float = declare(
        0.0, "Taken off a recent token's logit once.", ge=-100, le=100
    )
    repeat_last_n: int = declare(
        64, "Tokens that count as recent; -1 is all, 0 is none.", ge=-1, le=INT32_MAX
    )
    dry_multiplier: float = declare(
        0.0, "DRY's penalty for going on with a repeated passage; 0 is off.", ge=0, le=100
    )
    dry_base: float = declare(
        1.75, "DRY's growth for each further token; below 1 is off.", ge=0, le=100
    )
    dry_allowed_length: int = declare(2, "The length of repeat at which DRY begins.", ge=0, le=256)
    dry_penalty_last_n: int = declare(
        -1, "Tokens that DRY searches; -1 is all, 0 is none.", ge=-1, le=INT32_MAX
    )
    dry_sequence_breakers: tuple[str, ...] = declare(
        ("\n", ":", '"', "*"),
        "Strings that a repeat does not reach back over.",
        flags=("--dry-sequence-breakers", "--dry-sequence-breaker"),
        most=256,
    )

    mirostat: int = declare(0, "Mirostat 1 or 2, in place of look-ahead; 0 is off.", ge=0, le=2)
    mirostat_tau: float = declare(
        5.0,
        "The surprise, in bits, that Mirostat aims for.",
        ge=0,
        le=100,
        flags=("--mirostat-tau", "--mirostat-ent"),
    )
    mirostat_eta: float = declare(
        0.1, "Mirostat's learning rate.", ge=0, le=10, flags=("--mirostat-eta", "--mirostat-lr")
    )
    adaptive_target: float = declare(
        -1.0,
        "Adaptive-p, in place of look-ahead: the probability to aim for; below 0 is off.",
        ge=-1,
        le=1,
    )
    adaptive_decay: float = declare(0.9, "How long adaptive-p remembers.", ge=0, le=0.99)

    strategy: Literal["standard", "entropix", "entropix-attention"] = declare(
        "standard",
        "entropix sets the temperature, top-k, top-p and min-p as it goes, by the logits or by "
        "attention too.",
    )
    entropix_entropy: float = declare(
        1.0, "Entropix: the entropy, in bits, that counts as high.", ge=0, le=100
    )
    entropix_varentropy_low: float = declare(
        1.5, "Entropix: below this, varentropy is low.", ge=0, le=1000
    )
    entropix_varentropy_high: float = declare(
        2.25, "Entropix: above this, varentropy is high.", ge=0, le=1000
    )
    entropix_interval: int = declare(3, "Entropix: tokens between choices of mode.", ge=1, le=1000)
    think_text: str = declare(
        "", "Entropix: a text to insert on entering the think mode.", longest=1024
    )
    go_back: bool = declare(False, "Draw a token again if it leaves the model lost.")

    banned_strings: tuple[str, ...] = declare(
        (),
        "Phrases never to write, in any letter case.",
        most=100_000,
        longest=1024,
        from_file=True,
    )
    grammar: str = declare(
        "", "A GBNF grammar that the text must follow.", longest=_MAX_GRAMMAR, from_file=True
    )
    json_schema: str = declare(
        "", "A JSON schema that the text must follow.", longest=_MAX_GRAMMAR, from_file=True
    )
    logit_bias: Mapping[int, float] = declare(
        {}, f"Added to these tokens' logits; {BAN:.0f} or less bans a token."
    )

    seed: int = declare(-1, "Seed of the draws; -1 takes a fresh one.", ge=-1, le=2**63 - 1)
    max_tokens: int = declare(
        -1,
        "Stop after this many tokens; -1 runs to the text's or the context's end.",
        ge=-1,
        le=INT32_MAX,
        flags=("--max-tokens", "-n", "--n-predict"),
    )
    stop: tuple[str, ...] = declare((), "Stop before any of these strings.")
    ignore_eos: bool = declare(False, "Never let the model end the text.")

    context_shift: bool = declare(
        False, "Cut a prompt that is too long, and go on writing when the context is full."
    )
    n_keep: int = declare(
        KEEP_OPENING,
        "Tokens at the start that a shift never drops; -1 is the whole prompt, and -2 the BOS "
        "and the system prompt.",
        ge=KEEP_OPENING,
        le=INT32_MAX,
        flags=("--keep", "--n-keep"),
    )
    n_cache_reuse: int = declare(
        0,
        "Move cached runs of at least this many tokens into place, which is not exact; 0 is off.",
        ge=0,
        le=INT32_MAX,
        flags=("--cache-reuse", "--n-cache-reuse"),
    )
    token_healing: Literal["off", "space", "any"] = declare(
        "space", "Generate the prompt's trailing whitespace, or any last token, again."
    )

    def __post_init__(self) -> None:
        if isinstance(self.alpha, UnsetAlpha):
            is_greedy = self.temperature == self.dynatemp_range == 0 and not self.has_wave
            object.__setattr__(self, "alpha", UnsetAlpha(-1 if is_greedy else DEFAULT_ALPHA))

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
            changes["samplers"] = _stage_order(changes["samplers"])
        if isinstance(changes.get("token_healing"), bool):
            changes["token_healing"] = "any" if changes["token_healing"] else "off"
        checked = super().updated(changes)
        if max(checked.logit_bias.values(), default=0) > 1e6:
            raise SettingsError("logit_bias: a bias must be at most 1000000.")
        alpha = self.alpha if changes.get("alpha") is None else changes["alpha"]
        # pydantic has turned it into a plain float.
        return replace(checked, alpha=alpha) if isinstance(alpha, UnsetAlpha) else checked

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
    def draws_itself(self) -> bool:
        """Whether Mirostat or adaptive-p takes the place of look-ahead."""
        return self.mirostat > 0 or self.adaptive_target >= 0

    @property
    def looks_ahead(self) -> bool:
        return (self.alpha > -1 or self.has_wave) and not self.draws_itself

    @property
    def rewinds(self) -> bool:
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
        """How many further sequences run beside the text."""
        return bool(self.contrast_premise) + self.has_negative

    @property
    def forks(self) -> bool:
        return self.looks_ahead or self.exhaustive


def fresh_seed() -> int:
    return secrets.randbits(31)  # Every client's integers hold it.


def stage_named(name: str) -> str | None:
    return _STAGE_NAMES.get(re.sub("[-_ ]", "", name.lower()))


def _stage_order(given: str | list[Any] | tuple[Any, ...]) -> list[str]:
    text = given if isinstance(given, str) else ";".join(map(str, given))
    names = [name for name in re.split("[;,]", text) if name.strip()]
    if unknown := [name for name in names if stage_named(name) is None]:
        raise SettingsError(
            f"samplers has no stage {unknown[0][:40]!r}. There are: {', '.join(STAGES)}."
        )
    return [stage for name in names if (stage := stage_named(name))]
