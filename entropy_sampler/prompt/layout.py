"""What the engine needs to know of a prompt beside its tokens."""

from dataclasses import dataclass, field

from entropy_sampler.chat.replies import Reply
from entropy_sampler.config.settings import KEEP_OPENING, Settings
from entropy_sampler.prompt.healing import Healing

MIN_SHIFT_ROOM = 16
"""A window that has fewer tokens than this after the kept ones does not move."""


@dataclass(frozen=True, slots=True)
class PromptLayout:
    opening: int = 0
    """The tokens that stay unless `n_keep` says otherwise, such as a chat's system prompt."""
    turn_break: bytes = b""
    """A pattern that ends where a turn begins."""
    dropped: int = 0
    """The tokens that were cut from the prompt to make it fit."""
    healing: Healing = field(default_factory=Healing)
    is_chat: bool = False
    is_infill: bool = False
    """Whether the model sees the suffix, between its fill-in-the-middle tokens."""
    suffix: str = ""
    """The start of a text that this one has to lead into, if the model does not see it."""
    is_before_word: bool = False
    """Whether a word follows the text to write, so that a space has to stand between them."""
    negative: tuple[int, ...] = ()
    """The negative prompt, laid out to stand where the prompt does."""
    reply: Reply = field(default_factory=Reply)
    """How a chat's reply is laid out: its reasoning, and the tools that it may call."""

    def kept_tokens(self, settings: Settings, prompt_length: int, adds_bos: bool) -> int:
        """How many tokens at the start always stay. As in llama.cpp, a BOS is not counted."""
        if settings.n_keep == KEEP_OPENING:
            return max(self.opening, adds_bos)
        return prompt_length if settings.n_keep < 0 else settings.n_keep + adds_bos
