"""The settings of look-ahead and steering, and of what the model is told besides the prompt."""

from dataclasses import dataclass

from entropy_sampler.config.declared import INT32_MAX, Declared, declare

DEFAULT_ALPHA = -0.3
BUILT_IN_SCORES = ("certainty", "entropy")
MAX_TEXT_LENGTH = 65_536


class UnsetAlpha(float):
    """Marks the default alpha, which becomes -1 at temperature 0 so that sampling is greedy."""


class UnsetScore(str):
    """Marks the default future score, which becomes `entropy` once alpha or a wave is given."""


@dataclass(frozen=True, kw_only=True)
class MethodSettings(Declared):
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
        max_characters=MAX_TEXT_LENGTH,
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
        max_characters=MAX_TEXT_LENGTH,
    )
    direction: str = declare(
        "",
        "What should happen next, such as 'she refuses'. The model is told, and the text does not "
        "show it.",
        max_characters=MAX_TEXT_LENGTH,
    )
    rewrite: str = declare(
        "",
        "A passage that the completion replaces. The model reads it, and `direction` says how to "
        "change it.",
        max_characters=MAX_TEXT_LENGTH,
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
        max_characters=MAX_TEXT_LENGTH,
    )

    plain_reasoning: bool = declare(
        True,
        "Use ordinary sampling for reasoning, and apply look-ahead, steering, bans and grammars "
        "only to the answer.",
    )
    reasoning_budget: int = declare(
        -1, "Maximum number of reasoning tokens; -1 is unlimited.", ge=-1, le=INT32_MAX
    )
