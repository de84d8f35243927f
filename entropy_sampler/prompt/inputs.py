"""The two kinds of prompt that front ends give to the encoder."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import ClassVar

from entropy_sampler.chat.repair import Message
from entropy_sampler.chat.variables import ChatOptions


@dataclass(frozen=True, slots=True)
class RawPrompt:
    pieces: Sequence[str | int]
    """Text, token ids or both, to be continued as they are."""
    suffix: str = ""
    """The text that follows the completion."""
    files: Sequence[tuple[str, str]] | None = None
    """For /infill: other files, as (name, text)."""
    is_scored: bool = False
    """Its log-probabilities are wanted, so it is neither healed nor truncated."""


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    messages: Sequence[Message]
    options: ChatOptions = field(default_factory=ChatOptions)
    suffix: str = ""
    is_scored: ClassVar[bool] = False

    @property
    def system_messages(self) -> list[Message]:
        """Those that come before the first turn."""
        return list(takewhile(lambda message: message["role"] == "system", self.messages))


Prompt = RawPrompt | ChatPrompt
