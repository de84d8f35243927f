"""The tags that models put around reasoning, and a streaming splitter for them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from entropy_sampler.text.stream import start_of_partial


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    opening: str
    closing: str
    answer_header: str = ""
    """The text that precedes the answer, whether or not there was reasoning."""
    closes_on_new_line: bool = False
    """Whether a forced closing tag needs a newline, without which the model starts a new turn."""


THINK = ReasoningFormat("<think>", "</think>", closes_on_new_line=True)  # Qwen3, SmolLM3 and most
HARMONY = ReasoningFormat(  # gpt-oss
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
)
FORMATS = (
    HARMONY,
    ReasoningFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    ReasoningFormat("[THINK]", "[/THINK]"),  # Magistral and Ministral
    ReasoningFormat("<seed:think>", "</seed:think>"),  # Seed-OSS
    ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
    ReasoningFormat("<mm:think>", "</mm:think>"),  # MiniMax M3
    ReasoningFormat("<ifm|think>", "</ifm|think>"),  # K2
    THINK,
)


def reasoning_format_of(template: str, is_token: Callable[[str], bool]) -> ReasoningFormat | None:
    """The format whose tag appears in the template, else the one whose tag is a single token."""
    named = (tags for tags in FORMATS if tags.opening in template)
    return next(named, None) or next((tags for tags in FORMATS if is_token(tags.opening)), None)


class ReasoningSplitter:
    """Splits a streamed reply into reasoning and answer.

    Reasoning is recognised only at the start of a reply. Whitespace around the tags is dropped.
    """

    def __init__(
        self, is_inside: bool, has_begun: bool = False, tags: ReasoningFormat = THINK
    ) -> None:
        self._opening, self._closing = tags.opening, tags.closing
        self._part: Literal["start", "reasoning", "answer"] = (
            "reasoning" if is_inside else "answer" if has_begun else "start"
        )
        self._follows_tag = is_inside and not has_begun
        self._buffer = ""

    def push(self, text: str, *, final: bool = False) -> tuple[str, str]:
        """Consumes `text`, and returns the reasoning and answer text that are ready to emit."""
        text, self._buffer, reasoning = self._buffer + text, "", ""
        if self._part == "start":
            if (stripped := text.lstrip()).startswith(self._opening):
                self._part, self._follows_tag = "reasoning", True
                text = stripped.removeprefix(self._opening)
            elif self._opening.startswith(stripped) and not final:
                self._buffer = text
                return "", ""
            else:
                self._part = "answer"
        if self._part == "reasoning":
            text = self._strip_after_tag(text)
            reasoning, tag, answer = text.partition(self._closing)
            if not tag:
                cut = len(text) if final else start_of_partial(text, self._closing)
                reasoning = text[:cut].rstrip()
                self._buffer = text[len(reasoning) :]
                return reasoning, ""
            self._part, self._follows_tag, text = "answer", True, answer
        return reasoning.rstrip(), self._strip_after_tag(text)

    def _strip_after_tag(self, text: str) -> str:
        if self._follows_tag:
            text = text.lstrip()
            self._follows_tag = not text
        return text
