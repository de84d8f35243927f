"""The tags that models put around their reasoning and their answer."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    opening: str
    closing: str
    answer_header: str = ""
    """The text that precedes the answer, in a reply that is a series of messages."""
    ignored: tuple[str, ...] = ()
    """Other tags, which end or begin a part of the reply and are no part of its text."""
    closes_on_new_line: bool = False
    """Whether a forced closing tag needs a newline, without which the model starts a new turn."""
    any_header: str = ""
    """A tool-call pattern for the other headers that text may have."""
    reply_start: str = ""
    """What every reply starts with, where a template may leave that to the model."""


def _messages(opening: str, header: str, end: str, start: str, **more: str) -> ReasoningFormat:
    return ReasoningFormat(opening, end + start, header, (end, start), False, **more)


def _tags(name: str) -> ReasoningFormat:
    return ReasoningFormat(f"<{name}>", f"</{name}>")


THINK = ReasoningFormat("<think>", "</think>", closes_on_new_line=True)  # Qwen3, SmolLM3 and most
HARMONY = _messages(  # gpt-oss
    "<|channel|>analysis<|message|>",
    "<|channel|>final<|message|>",
    "<|end|>",
    "<|start|>assistant",
    any_header="$id<|channel|>$id<?<|constrain|>$id?><|message|>",
)
FORMATS = (
    HARMONY,
    ReasoningFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    ReasoningFormat("[THINK]", "[/THINK]"),  # Magistral and Ministral
    ReasoningFormat(  # Command
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        ignored=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ReasoningFormat(  # Apriel
        "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", ignored=("[END FINAL RESPONSE]",)
    ),
    ReasoningFormat(  # Kimi K3
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        "<|open|>response<|sep|>",
        ("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    _messages("<|think|>", "<|content|>", "<|end|>", "<|begin|>assistant"),  # Solar Open
    _messages(  # Muse
        "to=self<|message|>",
        " to=user<|message|>",
        "<|eom|>",
        "<|start|>assistant",
        any_header="<|message|>",
    ),
    _messages(  # Inkling
        "<|content_thinking|>",
        "<|content_text|>",
        "<|end_message|>",
        "<|message_model|>",
        reply_start="<|message_model|>",
    ),
    ReasoningFormat(">>>think\n", ">>>all\n", "all\n"),  # Functionary 3.2, which never reasons
    *map(_tags, ("seed:think", "mm:think", "think:opensource")),  # Seed-OSS, MiniMax M3 and Hy3
    *map(_tags, ("ifm|think", "ifm|think_fast", "ifm|think_faster")),  # K2 Horizon
    THINK,
)


def reasoning_format_of(text: str, is_token: Callable[[str], bool]) -> ReasoningFormat | None:
    """The format whose tags are in a template's `text`, else the one whose tag is one token."""
    named = (t for t in FORMATS if (t.opening in text or t.closing in text))
    found = next((tags for tags in named if tags.answer_header in text), None)
    plain = (tags for tags in FORMATS if not tags.answer_header or tags is HARMONY)
    return found or next((tags for tags in plain if is_token(tags.opening)), None)
