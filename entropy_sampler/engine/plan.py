"""Decides for one request which features run, what they need, and which cannot apply.

Every rule about combining features is here, or in `warnings.py` if it only concerns sampling.
"""

from dataclasses import dataclass
from typing import NamedTuple

from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.request import Request
from entropy_sampler.engine.warnings import unused_settings
from entropy_sampler.errors import PromptError, PromptTooLongError, SettingsError
from entropy_sampler.prompt.layout import MIN_SHIFT_ROOM
from entropy_sampler.sampling.fork_width import MAX_FORK_WIDTH

SUFFIX_TOKENS = 12
"""How many tokens of a suffix are scored at each position where the completion could end."""
_CONTRAST_TOKENS = 256


@dataclass(frozen=True, slots=True, kw_only=True)
class Capabilities:
    """What one engine and its models can do."""

    max_length: int
    """The most tokens in one request, prompt included."""
    cells: int
    """The KV cache's size. It is larger than `max_length`, which leaves room for forks."""
    seq_ids: int
    """The sequence ids that running requests share."""
    parallel: int = 1
    windows: int = 0
    """How many sequences a small sliding-window cache can decode at once; 0 is any number."""
    prefill_chunk: int = 128
    """Prompt tokens in one decode. It is a quarter of this while other requests are streaming."""
    max_draft_tokens: int = 0
    is_recurrent: bool = False
    can_run_ahead: bool = True
    """Whether tokens that were decoded in advance can be removed from the KV cache again."""
    can_shift: bool = True
    has_attention: bool = False
    """Whether the model was loaded with `--attention`."""
    adds_bos: bool = False

    def max_running(self, request: Request) -> int:
        """How many requests may run at once. One sliding window is kept for forks and prefixes."""
        wanted = max(self.parallel, request.parallel)
        return min(wanted, self.windows - 1) if self.windows else wanted


class ContrastPlan(NamedTuple):
    weight: float
    prompt: tuple[int, ...]
    """The tokens in place of the real prompt. If there are none, a BOS or newline is used."""
    max_generated: int
    """The most generated tokens that follow them."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    fork_width: int
    """The candidates in one decode: exactly, if the setting is given, and otherwise at most."""
    contrasts: tuple[ContrastPlan, ...]
    suffix_tokens: int
    """How many tokens of the suffix are scored; 0 if there is none to score."""
    max_draft_tokens: int
    max_draft_length: int
    """Drafting stops at this length, where the KV cache has no cells left for it."""
    runs_ahead: bool
    """Whether tokens that were decoded ahead stay in the KV cache, in case they are drawn."""
    guards_loops: bool
    min_cache_reuse: int
    """`n_cache_reuse`, or 0 if it cannot apply."""
    max_length: int
    """The most tokens that the prompt and its completion may have together."""
    kept_tokens: int | None
    """How many tokens at the start a context shift keeps. None if the context never shifts."""
    seq_ids: int
    """The most sequence ids that it holds at once."""
    needs_costs: bool
    """Whether the size of its decodes is chosen by how long they take."""
    warnings: tuple[str, ...]
    """One for each setting that was asked for and does not apply."""


def plan(request: Request, can: Capabilities) -> Plan:
    """Raises for a request that cannot run."""
    settings, layout = request.settings, request.layout
    _refuse_impossible(request, can)
    warnings = unused_settings(request)

    draft_tokens = can.max_draft_tokens if settings.max_tokens else 0
    # Scoring a suffix takes every spare cell. With divergence, choices must advance together.
    runs_ahead = can.can_run_ahead and not (
        layout.suffix or (settings.divergence and request.siblings)
    )
    if draft_tokens and (settings.reads_attention or not runs_ahead):
        draft_tokens = 0
        obstacle = _draft_obstacle(request, can)
        warnings.append(f"drafting is off, since it does not work with {obstacle}.")

    width = _fork_width(request, can)
    if settings.forks and width < settings.fork_width:
        warnings.append(f"fork_width is {width}, since the context has no room for more.")
    if (seq_ids := _seq_ids(request, can, width)) > can.seq_ids:
        raise SettingsError(
            f"these settings need {seq_ids} sequences, and the context has {can.seq_ids}. "
            "Use fewer contrasts, or raise --parallel."
        )

    reuses_runs = can.can_shift and request.scores_from is None
    if settings.n_cache_reuse and not reuses_runs:
        reason = "the prompt is scored" if can.can_shift else "this model cannot shift its KV cache"
        warnings.append(f"n_cache_reuse is not used, since {reason}.")

    contrasts = _contrasts(request, can)
    suffix_tokens = max(1, min(SUFFIX_TOKENS, can.max_length // 4)) if layout.suffix else 0
    max_length = _max_length(settings, can, width, contrasts, suffix_tokens)
    # The first token is the attention sink, and output degrades without it.
    kept = max(1, layout.kept_tokens(settings, len(request.prompt), can.adds_bos))
    shifts = settings.context_shift and max_length - kept >= MIN_SHIFT_ROOM
    if settings.context_shift and not shifts:
        warnings.append(
            f"context_shift is not used, since the {kept} kept tokens fill the context."
        )
    if contrasts and len(request.prompt) >= max_length and not shifts:
        advice = "The contrasts take the rest. Use fewer, raise --ctx-size or give --context-shift."
        raise PromptTooLongError(f"{len(request.prompt)} + 1", max_length, advice)

    return Plan(
        fork_width=width,
        contrasts=contrasts,
        suffix_tokens=suffix_tokens,
        max_draft_tokens=draft_tokens,
        # The target and each contrast may hold one draft while their forks decode the next.
        max_draft_length=max_length - (2 * draft_tokens * (1 + len(contrasts)) if contrasts else 0),
        runs_ahead=runs_ahead,
        guards_loops=settings.guards_loops and request.scores_from is None,
        min_cache_reuse=settings.n_cache_reuse if reuses_runs else 0,
        max_length=max_length,
        kept_tokens=kept if shifts else None,
        seq_ids=seq_ids,
        needs_costs=bool(draft_tokens) or (settings.forks and not settings.fork_width),
        warnings=tuple(warnings),
    )


def seq_ids_needed(settings: Settings, fork_width: int, is_recurrent: bool) -> int:
    """The most sequence ids that one request holds at once, if it has no suffix."""
    count = 2 if is_recurrent and settings.backtracks else 1  # The sequence, and its checkpoint.
    if settings.forks:  # The best fork so far, and those of one decode.
        count += 1 + fork_width
    return count + settings.contrasts * (2 if settings.forks else 1)


def _refuse_impossible(request: Request, can: Capabilities) -> None:
    settings = request.settings
    if len(request.prompt) > can.max_length:
        raise PromptTooLongError(len(request.prompt), can.max_length)
    if settings.reads_attention and not can.has_attention:
        raise SettingsError(
            "entropix-attention needs a model that was loaded for it. Start with --attention "
            "(attention=True in Python)."
        )
    if settings.has_negative and settings.contrast_manuscript and request.layout.is_infill:
        raise PromptError(
            "this model uses fill-in-the-middle tokens for a suffix, and they do not work with "
            "a negative prompt. Drop the negative prompt or the suffix."
        )


def _draft_obstacle(request: Request, can: Capabilities) -> str:
    if not can.can_run_ahead:
        return "this model, which cannot remove tokens from its cache"
    if request.settings.reads_attention:
        return "entropix-attention"
    return "a suffix" if request.layout.suffix else "divergence"


def _fork_width(request: Request, can: Capabilities) -> int:
    """The widest fork that the spare cells, sliding windows and sequence ids allow."""
    settings, running = request.settings, can.max_running(request)
    spare_cells = can.cells - can.max_length - settings.followed_tokens - can.max_draft_tokens
    width = min(
        settings.fork_width or MAX_FORK_WIDTH, spare_cells // (1 + settings.followed_tokens)
    )
    if can.windows:
        width = min(width, max(1, can.windows // running - settings.contrasts))
    while width > 1 and seq_ids_needed(settings, width, can.is_recurrent) > can.seq_ids // running:
        width -= 1
    return width


def _seq_ids(request: Request, can: Capabilities, width: int) -> int:
    # The fork that scores a suffix is released before look-ahead begins, so the two share an id.
    for_suffix = 1 if request.layout.suffix and not request.settings.forks else 0
    return for_suffix + seq_ids_needed(request.settings, width, can.is_recurrent)


def _contrasts(request: Request, can: Capabilities) -> tuple[ContrastPlan, ...]:
    settings, negative = request.settings, request.layout.negative
    span = max(2, min(_CONTRAST_TOKENS, can.max_length // 4))
    wanted = [ContrastPlan(settings.contrast_premise, (), span)]
    if negative:
        wanted.append(ContrastPlan(settings.contrast_negative, negative, span))
    return tuple(contrast for contrast in wanted if contrast.weight)


def _max_length(
    settings: Settings,
    can: Capabilities,
    width: int,
    contrasts: tuple[ContrastPlan, ...],
    suffix_tokens: int,
) -> int:
    """The context length, less what the suffix and the contrasts need."""
    length = can.max_length - max(0, suffix_tokens - 1)
    if not contrasts:
        return length
    contrast_cells = sum(max(1, len(each.prompt)) + each.max_generated + 1 for each in contrasts)
    fork_cells = width * (1 + settings.followed_tokens)
    if settings.forks:
        fork_cells += 2 * settings.followed_tokens
    return min(length, can.cells - max(SUFFIX_TOKENS, fork_cells) - contrast_cells)
