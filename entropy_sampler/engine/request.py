"""What a caller asks the engine to generate."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from entropy_sampler.config.settings import Settings, fresh_seed
from entropy_sampler.prompt.layout import PromptLayout
from entropy_sampler.sampling.divergence import Siblings
from entropy_sampler.sampling.futures import ScoreFunction


@dataclass(frozen=True, slots=True)
class Request:
    """One completion of one prompt."""

    prompt: list[int]
    settings: Settings
    choice: int = 0
    """Its index among the completions for one prompt and seed."""
    lists_candidates: bool = True
    top_logprobs: int | None = None
    """Fills `Output.logprobs`, with this many alternatives for each token."""
    scores_from: int | None = None
    """Fills `Output.prompt_logprobs` from this position, 1 or more. The cache is not used there."""
    reuses_prefix: bool = True
    cache_salt: str = ""
    """Only requests with the same salt reuse each other's prefixes."""
    expendable: bool = False
    """Its prefix is the first to be evicted from the cache."""
    layout: PromptLayout = field(default_factory=PromptLayout)
    future_score: ScoreFunction | None = None
    """The caller's own score for the logits after a candidate, in place of their entropy."""
    siblings: Siblings | None = None
    """The other choices for this prompt, for `divergence`."""
    parallel: int = 0
    """How many requests are to run together, if that is more than the engine was sized for."""
    owner: object = None
    """Requests with the same owner share one client's part of the batch."""


def number_choices(requests: Iterable[Request]) -> list[Request]:
    """Makes a batch's completions independent of each other.

    Requests with the same prompt become its choices. Without a seed, each prompt gets its own.
    """
    latest: dict[object, Request] = {}
    numbered = []
    for request in requests:
        key, settings = (tuple(request.prompt), request.layout.healing), request.settings
        if same := latest.get(key):
            latest[key] = replace(same, choice=same.choice + 1)
        else:
            seeded = replace(settings, seed=fresh_seed()) if settings.seed < 0 else settings
            latest[key] = replace(request, settings=seeded, siblings=Siblings())
        numbered.append(latest[key])
    return numbered
