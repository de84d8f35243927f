"""Splits a streamed chat reply into reasoning, content and tool calls."""

import re
from dataclasses import dataclass, field
from typing import Literal, Protocol

from entropy_sampler.chat.reasoning import HARMONY, THINK, ReasoningFormat, ReasoningSplitter
from entropy_sampler.chat.tools.calls import Call, Tools
from entropy_sampler.text.stream import start_of_partial

Start = Literal["start", "reasoning", "header", "answer"]
_MAX_FAILED_PARSES = 64  # Each attempt parses the whole call, so after this many, wait for the end.
_MAY_BE_HEADER = re.compile(r"\s*+(?:<\||to=|(?:<|to?)?\Z)")


@dataclass(frozen=True, slots=True)
class Reply:
    """The format of the reply that a rendered prompt leads into."""

    reasoning: ReasoningFormat | None = None
    starts_in: Start = "answer"
    """At `start`, the model may still open a reasoning block. Only Harmony has a `header`."""
    has_begun: bool = False
    """Whether the prompt already holds the start of the reply (an assistant prefill)."""
    skips_reasoning: bool = False
    """Whether reasoning must be suppressed, because the template has no switch for it."""
    tools: Tools | None = None
    answer_so_far: str = ""
    """The part of the answer that the prompt already holds."""
    is_constrained: bool = False
    """Whether a grammar constrains the whole reply, which then has no reasoning."""

    @property
    def must_call(self) -> bool:
        return self.tools is not None and self.tools.is_required

    @property
    def markers(self) -> list[str]:
        """The reasoning and tool-call tags. Detokenizing must keep their control tokens."""
        tags, calls = self.reasoning, self.tools and self.tools.format
        call_tags = [*calls.openings, calls.closing, *calls.other_markers] if calls else []
        return call_tags + ([tags.opening, tags.closing, tags.answer_header] if tags else [])


@dataclass(slots=True)
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class ReplyReader(Protocol):
    def push(self, text: str, *, final: bool = False) -> Delta:
        """Consumes `text`. A tool call is emitted whole, or as content if it is malformed."""


def parser_for(reply: Reply) -> ReplyReader:
    return _ChannelReader(reply) if reply.reasoning is HARMONY else _TagReader(reply)


class _TagReader:
    def __init__(self, reply: Reply) -> None:
        is_inside = reply.starts_in == "reasoning"
        has_begun = reply.has_begun or reply.is_constrained
        self._splitter = ReasoningSplitter(is_inside, has_begun, reply.reasoning or THINK)
        self._tools = reply.tools
        self._buffer = ""
        self._is_in_call = self._follows_call = self._has_content = False
        self._searched = self._failed_parses = 0

    def push(self, text: str, *, final: bool = False) -> Delta:
        reasoning, answer = self._splitter.push(text, final=final)
        if self._tools is None:
            return Delta(reasoning, answer)
        delta, self._buffer = Delta(reasoning), self._buffer + answer
        while self._is_in_call or self._find_opening(self._tools, delta, final):
            if not self._find_calls(self._tools, delta, final):
                break
        return delta

    def _find_opening(self, tools: Tools, delta: Delta, final: bool) -> bool:
        """Emits the content before a call, and returns whether a call has started."""
        text = self._buffer.lstrip() if self._follows_call else self._buffer
        if self._follows_call and self._has_content and text:
            text = f"\n{text}"  # The whitespace around the call was dropped.
        openings, cut = tools.format.openings, len(text)
        starts = [at for opening in openings if (at := text.find(opening)) >= 0]
        if starts or not final:
            cut = min(starts or [start_of_partial(text, opening) for opening in openings])
        if tools.format.is_whole_reply and (self._has_content or text[:cut].strip()):
            starts, cut = [], len(text)
        content = text[:cut] if final and not starts else text[:cut].rstrip()
        delta.content += content
        self._has_content |= bool(content)
        self._follows_call &= not content
        self._buffer, self._is_in_call = text[len(content) :], bool(starts)
        return self._is_in_call

    def _find_calls(self, tools: Tools, delta: Delta, final: bool) -> bool:
        """Emits the next complete call, and returns whether to keep scanning after it."""
        text, closing = self._buffer, tools.format.closing
        while (
            closing
            and self._failed_parses < _MAX_FAILED_PARSES
            and (at := text.find(closing, self._searched)) >= 0
        ):
            self._searched = end = at + len(closing)  # The tag may be inside a string.
            if calls := tools.format.read(text[:end].lstrip(), tools.schemas):
                delta.calls += calls
                self._buffer, self._searched, self._failed_parses = text[end:], 0, 0
                self._is_in_call, self._follows_call = False, True
                return True
            self._failed_parses += 1
        self._searched = max(self._searched, len(text) - len(closing))
        if final:
            calls = tools.format.read(text.strip(), tools.schemas)
            delta.calls += calls or []
            delta.content += "" if calls else text
        return False


class _ChannelReader:
    """Harmony's reply is a series of messages, each with a header that names its channel."""

    _BODY, _END = "<|message|>", "<|end|>"

    def __init__(self, reply: Reply) -> None:
        self._tools = reply.tools
        self._header = {"reasoning": "analysis", "answer": "final"}.get(reply.starts_in)
        self._buffer = ""

    def push(self, text: str, *, final: bool = False) -> Delta:
        text, at, deltas = self._buffer + text, 0, []
        searched = len(self._buffer) - len(self._END)
        while True:
            if self._header is None and not _MAY_BE_HEADER.match(text, at):
                self._header = "final"  # No header: treat the rest as the answer.
            elif self._header is None:
                if (end := text.find(self._BODY, at)) < 0:
                    break
                self._header, at = text[at:end], end + len(self._BODY)
            if (end := text.find(self._END, max(at, searched))) < 0 and not final:
                if "to=" not in self._header:
                    end = max(at, start_of_partial(text, self._END))
                    deltas.append(self._read(self._header, text[at:end]))
                    at = end
                break
            end = len(text) if end < 0 else end
            deltas.append(self._read(self._header, text[at:end]))
            self._header, at = None, end + len(self._END)
        self._buffer = text[at:]
        return Delta(
            "".join(delta.reasoning for delta in deltas),
            "".join(delta.content for delta in deltas),
            [call for delta in deltas for call in delta.calls],
        )

    def _read(self, header: str, body: str) -> Delta:
        tools, message = self._tools, header + self._BODY + body
        if tools and (calls := tools.format.read(message, tools.schemas)):
            return Delta(calls=calls)
        return Delta(reasoning=body) if "analysis" in header else Delta(content=body)
