"""The one request type that every generation API is parsed into."""

from dataclasses import dataclass, field

from entropy_sampler.prompt.inputs import Prompt
from entropy_sampler.server.fields import GenerationFields


@dataclass(frozen=True, kw_only=True)
class CompletionRequest:
    fields: GenerationFields
    """The fields common to all APIs: the preset, the settings, `n` and the cache options."""
    prompts: list[Prompt]
    top_logprobs: int | None = None
    lists_candidates: bool = False
    """Whether the formatter needs each step's candidates, even without `return_steps`."""
    skipped_tools: list[str] = field(default_factory=list)
    """The types of the tools that the API's own provider would run, such as a web search."""
    expendable: bool = False
    """Whether its prompt is unlikely to be continued, and so is not worth caching."""
