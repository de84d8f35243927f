"""The ways in which models mark their reasoning, and telling it from the answer in a stream."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from entropy_sampler.text.stream import start_of_partial


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    opening: str
    closing: str
    answer_header: str = ""
    """What stands before the answer, whether or not there was reasoning."""
    closes_on_new_line: bool = False
    """Without that line break, a model whose reasoning is cut short starts another turn."""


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
    """The format that a model's template names, or else the one that it has tokens for."""
    named = (tags for tags in FORMATS if tags.opening in template)
    return next(named, None) or next((tags for tags in FORMATS if is_token(tags.opening)), None)


class ReasoningSplitter:
    """Reasoning counts only at the start of a reply. Space around the tags is dropped."""

    def __init__(
        self, is_inside: bool, has_begun: bool = False, tags: ReasoningFormat = THINK
    ) -> None:
        self._opening, self._closing = tags.opening, tags.closing
        self._part: Literal["start", "reasoning", "answer"] = (
            "reasoning" if is_inside else "answer" if has_begun else "start"
        )
        self._follows_tag = is_inside and not has_begun
        self._held = ""

    def push(self, text: str, *, final: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that `text` releases."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._part == "start":
            if (bare := text.lstrip()).startswith(self._opening):
                self._part, self._follows_tag, text = (
                    "reasoning",
                    True,
                    bare.removeprefix(self._opening),
                )
            elif self._opening.startswith(bare) and not final:
                self._held = text
                return "", ""
            else:
                self._part = "answer"
        if self._part == "reasoning":
            text = self._without_opening_space(text)
            reasoning, tag, answer = text.partition(self._closing)
            if not tag:
                cut = len(text) if final else start_of_partial(text, self._closing)
                reasoning = text[:cut].rstrip()
                self._held = text[len(reasoning) :]
                return reasoning, ""
            self._part, self._follows_tag, text = "answer", True, answer
        return reasoning.rstrip(), self._without_opening_space(text)

    def _without_opening_space(self, text: str) -> str:
        if self._follows_tag:
            text = text.lstrip()
            self._follows_tag = not text
        return text
