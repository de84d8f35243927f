"""What is asked of the engine, what it takes to run, and whether it can be run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from entropy_sampler.engine.transcript import Transcript
from entropy_sampler.errors import PromptTooLongError
from entropy_sampler.sampling.divergence import Siblings
from entropy_sampler.sampling.rows import Row
from entropy_sampler.sampling.selector import Selector
from entropy_sampler.settings import Settings, fresh_seed
from entropy_sampler.text.framing import Framing
from entropy_sampler.text.prompts import check_prompt_tokens
from llama_capi import Vocab


@dataclass(frozen=True, slots=True)
class Request:
    prompt: list[int]
    settings: Settings
    choice: int = 0
    """Tells apart several texts for one prompt and seed."""
    lists_candidates: bool = True
    top_logprobs: int | None = None
    """Fills `Output.logprobs`, with this many alternatives for each token."""
    scores_from: int | None = None
    """Fills `Output.prompt_logprobs` from this position, 1 or more. What follows is read afresh."""
    reuses_prefix: bool = True
    cache_salt: str = ""
    """Only requests with the same salt reuse each other's prefixes."""
    expendable: bool = False
    """Its prefix is the first to leave the cache."""
    framing: Framing = field(default_factory=Framing)
    future_score: Callable[[Row], float] | None = None
    """The caller's own measure of a future, in place of H."""
    siblings: Siblings | None = None
    """The other texts for this prompt, for `divergence`."""
    parallel: int = 0
    """How many texts are to run together, if that is more than the engine was sized for."""
    owner: object = None
    """Texts with one owner count as one client's, when the places are shared out."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    max_length: int
    """Tokens in one request, prompt included. The context has more cells, for forks."""
    parallel: int = 1
    prefill_slice: int = 128
    """Prompt tokens in a decode. It is a quarter of this while others are streaming."""
    most_guesses: int = 0
    """Guessed tokens in one text's round."""
    most_prefixes: int = 0
    """Cached prefixes, if more are wanted than have sequence ids of their own."""


def number_choices(requests: Iterable[Request]) -> list[Request]:
    """Makes a batch's texts independent of each other.

    Requests with the same prompt become its choices. Without a seed, each prompt gets its own.
    """
    latest: dict[object, Request] = {}
    numbered = []
    for request in requests:
        key, settings = (tuple(request.prompt), request.framing.healing), request.settings
        if same := latest.get(key):
            latest[key] = replace(same, choice=same.choice + 1)
        else:
            seeded = replace(settings, seed=fresh_seed()) if settings.seed < 0 else settings
            latest[key] = replace(request, settings=seeded, siblings=Siblings())
        numbered.append(latest[key])
    return numbered


def sequences_needed(settings: Settings, width: int, takes_snapshots: bool) -> int:
    """The most sequence ids that one text can hold at once."""
    count = 1 + (takes_snapshots and settings.rewinds)
    if settings.forks:  # The leader, and a round's forks.
        count += 1 + width
    return count + settings.contrasts * (1 + settings.forks)  # Each may hold a guess too.


def unused_settings(request: Request, limits: Limits) -> list[str]:
    """A warning for each setting that was asked for and cannot apply to this request."""
    settings, warnings = request.settings, []
    if settings.style and not request.framing.is_chat:
        warnings.append("style is not used, since a raw prompt has no system prompt to hold it.")
    obstacles = {
        "a negative prompt or another contrast": settings.contrasts,
        "entropix-attention": settings.reads_attention,
        "a suffix": request.framing.suffix,
        "divergence": settings.divergence and request.siblings,
    }
    if limits.most_guesses and (obstacle := next(filter(obstacles.get, obstacles), None)):
        warnings.append(f"drafting is off, since it does not work with {obstacle}.")
    return warnings


def check_settings(settings: Settings, vocab: Vocab) -> None:
    """Raises for what only a model can refuse, such as a grammar or a token id."""
    Transcript([], settings, vocab, Selector(settings, vocab).start, Framing())


def check_prompt(prompt: list[int], vocab: Vocab, max_length: int) -> None:
    check_prompt_tokens(prompt, vocab)
    if len(prompt) > max_length:
        raise PromptTooLongError(len(prompt), max_length)
