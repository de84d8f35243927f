"""The part of planning that finds sampling settings which another setting overrules."""

from entropy_sampler.config.method import BUILT_IN_SCORES, UnsetAlpha
from entropy_sampler.config.settings import Settings
from entropy_sampler.config.stages import MAX_CANDIDATES, STAGE_SETTINGS
from entropy_sampler.engine.request import Request
from entropy_sampler.sampling.chain import stage_order

_DEFAULTS = Settings()
_SET_BY_ENTROPIX = ("temperature", "top_k", "top_p", "min_p")


def unused_settings(request: Request) -> list[str]:
    """A warning for each. A setting that has its default value was not asked for."""
    settings, layout = request.settings, request.layout
    reasons = _unused_stages(settings)

    def unused(name: str, is_overruled: object, reason: str) -> None:
        if is_overruled and getattr(settings, name) != getattr(_DEFAULTS, name):
            reasons[name] = reason

    rival = "Mirostat" if settings.mirostat else "adaptive-p"
    if (
        settings.replaces_look_ahead
        and settings.alpha > -1
        and not isinstance(settings.alpha, UnsetAlpha)
    ):
        reasons["alpha"] = f"{rival} replaces look-ahead"
    unused("wave_period", settings.replaces_look_ahead, f"{rival} replaces look-ahead")
    unused("adaptive_target", settings.mirostat, "Mirostat replaces it")
    if settings.confidence_threshold < 1:
        unused("confidence_threshold", not settings.looks_ahead, "look-ahead is off")
    has_own_score = request.future_score or settings.future_score not in BUILT_IN_SCORES
    if has_own_score and not settings.forks:
        reasons["future_score"] = "look-ahead is off"
    unused("think_text", settings.strategy == "standard", "entropix is off")
    unused("earlier_texts", not settings.divergence, "divergence is 0")
    unused("depth", not settings.forks, "look-ahead is off")
    for name in ("style", "direction"):
        reason = "it needs a chat template, and a prompt that is text and is not scored or infilled"
        unused(name, not (layout.is_chat or layout.has_instructions), reason)
    for name in ("notes", "recall"):
        unused(name, layout.window_start is None, "the prompt is token ids, or is scored")
    unused("rewrite", not layout.has_added_text, "the prompt is not text, or is scored or infilled")
    if settings.rewrite and settings.has_negative and settings.contrast_manuscript:
        unused("negative_prompt", not layout.negative, "a passage is rewritten")
    unused("reasoning_budget", not layout.is_chat, "a raw prompt has no reasoning")

    warnings = [f"{name} is not used, since {reason}." for name, reason in reasons.items()]
    if settings.looks_ahead and settings.top_k > MAX_CANDIDATES:
        warnings.append(f"top_k is {MAX_CANDIDATES}, which is the most that look-ahead takes.")
    if layout.notes_left_out:
        warnings.append(
            f"{layout.notes_left_out} of the notes that the text names found no room, since such "
            "notes may take a quarter of the context."
        )
    if settings.token_healing == "any" and settings.has_grammar:
        warnings.append("token_healing covers only whitespace, since there is a grammar.")
    return warnings


def _unused_stages(settings: Settings) -> dict[str, str]:
    """The reason for each setting that turns on a stage which will not run."""
    reasons, order = {}, stage_order(settings)
    for stage, off_values in STAGE_SETTINGS.items():
        for name, off in off_values.items():
            value = getattr(settings, name)
            is_off = value == off or (name in ("top_k", "top_n_sigma") and value <= 0)
            if is_off or value == getattr(_DEFAULTS, name):
                continue
            if settings.mirostat and name != "temperature":
                reasons[name] = "Mirostat replaces every stage but the temperature"
            elif settings.strategy == "entropix" and name in _SET_BY_ENTROPIX:
                reasons[name] = "entropix sets it for each token"
            elif stage not in order:
                reasons[name] = f"samplers leaves out the stage {stage}"
    return reasons
