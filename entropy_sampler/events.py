"""What a generation reports. Every event has `text`, and those join into the whole completion."""

from dataclasses import dataclass
from typing import Literal

from entropy_sampler.config.settings import Settings

FinishReason = Literal["stop", "length"]
FinishCause = Literal["end", "stop_string", "max_tokens", "context", "grammar", "stuck"]
Mode = Literal["argmax", "sample", "think", "resample", "adaptive"]


@dataclass(frozen=True, slots=True)
class Candidate:
    id: int
    text: str
    p: float
    """Its probability before the filters."""
    future_entropy: float | None
    """Not capped by `entropy_ceiling`. None if the search did not need to measure it."""
    post_sampling_p: float = 0.0
    """Its probability after the filters, the temperature and any steering, without look-ahead."""


@dataclass(frozen=True, slots=True)
class Attention:
    """Statistics of the last layer's attention weights for the newest token."""

    entropy: float
    """The mean over heads of each head's entropy, in bits."""
    varentropy: float
    """The variance of those entropies."""
    agreement: float
    """The mean absolute difference between a head's weights and the heads' mean weights."""
    interaction: float
    """The mean absolute score, before the softmax."""


@dataclass(frozen=True, slots=True)
class Step:
    token_id: int
    alpha: float
    candidates: tuple[Candidate, ...]
    """Likeliest first. The chosen token is always among them."""
    entropy: float | None = None
    """Of the whole distribution, in bits. This and the next two are set only by entropix."""
    varentropy: float | None = None
    mode: Mode | None = None
    plain_token_id: int | None = None
    """What the same noise would have drawn here without look-ahead."""
    is_gated: bool = False
    """Whether the top token reached `confidence_threshold`, and was taken without look-ahead."""
    preceding_entropy: float | None = None
    """The previous token's future entropy, at word depth 0. None if candidates are not listed."""
    attention: Attention | None = None
    """Only with the strategy `entropix-attention`."""


@dataclass(slots=True)
class Stats:
    """`rows`, `decodes` and `seconds` count from the end of the prefill."""

    rows: int = 0
    decodes: int = 0
    seconds: float = 0.0
    rewinds: int = 0
    cached_tokens: int = 0
    prefill_seconds: float = 0.0
    gated_steps: int = 0
    """The steps in which the top token reached `confidence_threshold`."""
    dropped_tokens: int = 0
    """The tokens that `context_shift` truncated from the prompt, or dropped while generating."""
    drafted_tokens: int = 0
    """The draft tokens that the target model verified. Each counts in `rows`."""
    kept_draft_tokens: int = 0
    """The draft tokens that were accepted."""
    draft_rows: int = 0
    """The rows that a draft model decoded."""


@dataclass(frozen=True, slots=True)
class Result:
    text: str
    token_ids: list[int]
    """Without the end token, and with the tokens that made up a stop string."""
    prompt_token_ids: list[int]
    """As the model saw it, after truncation and token healing."""
    finish_reason: FinishReason
    stop_string: str | None
    is_stuck: bool
    """Whether generation stopped because bans or a grammar allowed no continuation."""
    seed: int
    settings: Settings
    stats: Stats
    finish_cause: FinishCause = "end"
    """Why it ended, in more detail than `finish_reason`."""
    warnings: tuple[str, ...] = ()
    """The settings that were asked for and could not apply, each with the reason."""


@dataclass(frozen=True, slots=True)
class PromptProgress:
    """`read` of a long prompt's `total` tokens are prefilled. A draft model doubles `total`."""

    read: int
    total: int
    text: str = ""


@dataclass(frozen=True, slots=True)
class Token:
    """A committed token. `text` lags while a character or a stop string is incomplete."""

    text: str
    step: Step


@dataclass(frozen=True, slots=True)
class Finished:
    """The last event. `text` is what was still held back."""

    text: str
    result: Result


Event = PromptProgress | Token | Finished
