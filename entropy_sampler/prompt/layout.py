"""What the engine needs to know about a prompt besides its tokens."""

from dataclasses import dataclass, field

from entropy_sampler.chat.replies import Reply
from entropy_sampler.config.settings import KEEP_OPENING, Settings
from entropy_sampler.prompt.healing import Healing

MIN_SHIFT_ROOM = 16
"""A context shift needs room for this many tokens after the kept ones."""


@dataclass(frozen=True, slots=True)
class PromptLayout:
    opening: int = 0
    """How many first tokens are kept if `n_keep` is not given, such as a system prompt's."""
    turn_break: bytes = b""
    """A regular expression whose match ends where a chat turn begins."""
    dropped: int = 0
    """How many tokens were truncated from the prompt."""
    healing: Healing = field(default_factory=Healing)
    is_chat: bool = False
    has_instructions: bool = False
    """Whether a raw prompt has been given the style and the direction."""
    header: int = 0
    """How many tokens we put before a raw prompt. `n_keep` does not count them."""
    min_tokens: int = 0
    """The model is kept from ending the completion before this length."""
    window_start: int | None = None
    """The first character, or message, in the window of `notes` and `recall`, if they apply."""
    notes_left_out: int = 0
    is_infill: bool = False
    """Whether the model sees the suffix, between its fill-in-the-middle tokens."""
    suffix: str = ""
    """The start of the text that follows the completion, unless `is_infill`."""
    endings: tuple[str, ...] = ()
    """Stop strings that count as the model's own end."""
    banned_strings: tuple[str, ...] = ()
    """The suffix's first words, if the model has been shown them and might copy them."""
    is_before_word: bool = False
    """Whether the suffix starts with a word, so that the completion must end in a space."""
    is_in_quote: bool = False
    """Whether the suffix starts inside a quotation, so that the completion may leave one open."""
    negative: tuple[int, ...] = ()
    """The negative prompt's tokens, formatted like the real prompt."""
    reply: Reply = field(default_factory=Reply)
    """How a chat's reply is laid out: its reasoning, and the tools that it may call."""

    @property
    def has_added_text(self) -> bool:
        """Whether the prompt can hold text of ours, such as the suffix or a passage to rewrite."""
        return self.is_chat or self.has_instructions or self.header > 0

    def kept_tokens(self, settings: Settings, prompt_length: int, adds_bos: bool) -> int:
        """How many tokens at the start always stay. As in llama.cpp, a BOS is not counted."""
        if settings.n_keep == KEEP_OPENING:
            return max(self.opening, adds_bos)
        return (
            prompt_length if settings.n_keep < 0 else settings.n_keep + max(self.header, adds_bos)
        )
