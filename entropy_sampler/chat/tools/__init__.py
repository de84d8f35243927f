"""The ways in which models write tool calls, each in a module of its own."""

from entropy_sampler.chat.tools.calls import CallFormat
from entropy_sampler.chat.tools.harmony import Harmony
from entropy_sampler.chat.tools.hermes import Hermes
from entropy_sampler.chat.tools.llama3 import Llama3
from entropy_sampler.chat.tools.mistral import Mistral
from entropy_sampler.chat.tools.qwen_xml import QwenXml


def call_format_of(template: str) -> CallFormat | None:
    """The format that a chat template teaches its model, if it is one of ours."""
    kinds = (Harmony, Mistral, QwenXml, Hermes, Llama3)
    return next(filter(None, (kind.taught_by(template) for kind in kinds)), None)
