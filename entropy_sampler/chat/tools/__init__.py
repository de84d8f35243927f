"""Tool-call formats, one module per model family."""

from entropy_sampler.chat.tools.calls import CallFormat
from entropy_sampler.chat.tools.harmony import Harmony
from entropy_sampler.chat.tools.hermes import Hermes
from entropy_sampler.chat.tools.llama3 import Llama3
from entropy_sampler.chat.tools.mistral import Mistral
from entropy_sampler.chat.tools.qwen_xml import QwenXml


def call_format_of(template: str) -> CallFormat | None:
    """The tool-call format that a chat template uses, if we support it."""
    kinds = (Harmony, Mistral, QwenXml, Hermes, Llama3)
    return next(filter(None, (kind.detect(template) for kind in kinds)), None)
