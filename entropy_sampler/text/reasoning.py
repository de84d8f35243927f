"""Tells a thinking model's reasoning from its answer, in a stream."""

from typing import Literal

from entropy_sampler.text.stream import start_of_partial

TAGS = _OPEN, _CLOSE = "<think>", "</think>"


def starts_inside_reasoning(prompt: str, begun: str) -> bool:
    """Whether a prompt, which ends with the `begun` part of the reply, leaves a tag open."""
    opening = prompt.rstrip().removesuffix(begun.strip()).rstrip()
    is_open = opening.endswith(_OPEN) or begun.lstrip().startswith(_OPEN)
    return is_open and _CLOSE not in begun


class ReasoningSplitter:
    """Reasoning counts only at the start of a reply. Space around the tags is dropped."""

    def __init__(self, is_inside: bool, has_begun: bool = False) -> None:
        self._part: Literal["start", "reasoning", "answer"] = (
            "reasoning" if is_inside else "answer" if has_begun else "start"
        )
        self._follows_tag = is_inside and not has_begun
        self._held = ""

    def push(self, text: str, *, final: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that `text` releases."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._part == "start":
            if (bare := text.lstrip()).startswith(_OPEN):
                self._part, self._follows_tag, text = "reasoning", True, bare.removeprefix(_OPEN)
            elif _OPEN.startswith(bare) and not final:
                self._held = text
                return "", ""
            else:
                self._part = "answer"
        if self._part == "reasoning":
            text = self._without_opening_space(text)
            reasoning, tag, answer = text.partition(_CLOSE)
            if not tag:
                cut = len(text) if final else start_of_partial(text, _CLOSE)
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
