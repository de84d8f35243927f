"""Splits a streamed chat reply into reasoning, content and tool calls."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import regex

from entropy_sampler.chat.reasoning import THINK, ReasoningFormat
from entropy_sampler.chat.tools.calls import CallFormat, Tools, as_regex
from entropy_sampler.chat.tools.parser import head_regex, parse_call

Start = Literal["start", "reasoning", "header", "answer"]
Kind = Literal["reasoning", "content", "call", "arguments"]
# A call is parsed from its start each time, so that waits until it has grown by this factor.
_GROWTH = 1.04


@dataclass(frozen=True, slots=True)
class Reply:
    """The format of the reply that a rendered prompt leads into."""

    reasoning: ReasoningFormat | None = None
    starts_in: Start = "answer"
    """At `start`, the model may still open a reasoning block. Few formats have a `header`."""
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
    def has_strict_tools(self) -> bool:
        return bool(self.tools and self.tools.strict)

    @property
    def markers(self) -> list[str]:
        """The reasoning and tool-call tags. Detokenizing must keep their control tokens."""
        tags, call_tags = self.reasoning, self.tools.format.fixed_texts() if self.tools else ()
        return [*call_tags, *((tags.opening, tags.closing, tags.answer_header) if tags else ())]


class Part(NamedTuple):
    """A `call` has a tool's name and the start of its JSON arguments. `arguments` has more."""

    kind: Kind
    text: str
    name: str = ""


def joined_text(parts: Iterable[Part], kind: Kind) -> str:
    return "".join(part.text for part in parts if part.kind == kind)


@dataclass
class _OpenCall:
    """The call that is being read. Its head, the text before its arguments, is known."""

    form: CallFormat
    name: str
    head_end: int
    parsed: int = 0
    """How long the text was when it was last parsed."""
    sent: int | None = None
    """How much of the arguments is out. None until the call's first part is."""


class ReplyParser:
    """Whitespace around the tags is dropped.

    A malformed call comes as content, unless `streams_calls` has let a part of it out already.
    """

    def __init__(self, reply: Reply, *, streams_calls: bool = False) -> None:
        self._tags, self._tools = reply.reasoning or THINK, reply.tools
        self._streams_calls = streams_calls
        self._patterns = _patterns(self._tags, reply.tools)
        has_headers = bool(self._tags.answer_header)
        self._state = "between" if reply.is_constrained else "start"
        if reply.starts_in == "reasoning":
            self._state = "reasoning"
        elif reply.has_begun or (has_headers and reply.starts_in == "answer"):
            self._state = "content"
        self._skips_space = self._state == "reasoning" and not reply.has_begun
        self._text = self._gap = ""
        self._has_content = self._has_called = self._is_reasoning_open = False
        self._call: _OpenCall | None = None

    @property
    def is_reasoning(self) -> bool:
        return self._state == "reasoning"

    def push(self, text: str, *, final: bool = False, is_cut: bool = False) -> list[Part]:
        """Consumes `text`, and returns what is now certain. A limit ended a reply that `is_cut`."""
        self._text += text
        parts: list[Part] = []
        while (
            self._read_call(self._call, parts, final, is_cut)
            if self._call
            else self._read_text(parts, final)
        ):
            pass
        return [part for part in parts if part.text or part.name]

    def _read_text(self, parts: list[Part], final: bool) -> bool:
        """Goes on to the next tag, and returns whether there may be more to read."""
        if self._skips_space:
            self._text = self._text.lstrip()
        text, pattern = self._text, self._patterns[self._state]
        if self._state not in ("reasoning", "content"):
            found = pattern.match(text, len(text) - len(text.lstrip()), partial=True)
            if found and found.partial and (not final or self._state == "after call"):
                return False
            if not found or found.partial:
                self._state = "reasoning" if self._is_reasoning_open else "content"
                return True
            done = found.start()
        else:
            found = pattern.search(text, partial=not final)
            before = text[: found.start()] if found else text
            is_whole = bool(found and not found.partial)
            may_end = self._tools and (is_whole or not final)
            self._add(parts, before := before.rstrip() if self.is_reasoning or may_end else before)
            self._text = text[(done := len(before)) :]
            if not (found and is_whole):
                return False
        following = _group_of(found)
        if self._tools and following.startswith("call"):
            form = self._tools.format.variants[int(following.removeprefix("call"))]
            self._call = _OpenCall(form, found.groupdict().get("name") or "", found.end() - done)
            self._text = text[done:]  # With the space before it, in case it is no call.
        else:
            self._text = text[found.end() :]
            self._skips_space |= "reasoning" in (following, self._state)
            self._is_reasoning_open &= found[0] != self._tags.closing
            if self._tags.answer_header and self._state == "content" and self._has_content:
                self._gap = "\n"  # Between two messages.
            is_call_over = self._state == "after call" and following == "between"
            self._state = self._state if is_call_over else following
        return True

    def _add(self, parts: list[Part], text: str) -> None:
        self._skips_space &= not text
        if self.is_reasoning:
            parts.append(Part("reasoning", text))
        elif text:
            parts.append(Part("content", self._gap + text))
            self._gap, self._has_content = "", True

    def _read_call(self, current: _OpenCall, parts: list[Part], final: bool, is_cut: bool) -> bool:
        text, tools = self._text, self._tools
        if not tools or (len(text) < current.parsed * _GROWTH and not final):
            return False
        is_whole = final and not is_cut
        call = parse_call(current.form, tools, current.name, text, current.head_end, is_whole)
        current.parsed = len(text)
        is_early = self._streams_calls and not final and call.name not in ("", *tools.custom)
        if current.sent is not None:
            parts.append(Part("arguments", call.arguments[current.sent :]))
            current.sent = max(current.sent, len(call.arguments))
        elif (is_early or call.end is not None) and (tools.is_parallel or not self._has_called):
            parts.append(Part("call", call.arguments, call.name))
            current.sent = len(call.arguments)
        if call.end is None and not final:
            return False
        self._call = None
        if call.end is None and current.sent is None:  # It is text, and a call may still follow.
            self._state = "reasoning" if self.is_reasoning else "content"
            self._add(parts, text[: (end := max(1, current.head_end))])
            self._text = text[end:]
            return True
        self._text, self._has_called = text[call.end or call.parsed :], True
        self._is_reasoning_open |= self.is_reasoning
        self._state, self._skips_space = "after call", True
        self._gap = "\n" if self._has_content else ""
        return True


def _group_of(found: "regex.Match[str]") -> str:
    return next(
        key for key, text in found.groupdict().items() if text is not None and key != "name"
    )


def _patterns(tags: ReasoningFormat, tools: Tools | None) -> dict[str, "regex.Pattern[str]"]:
    """For each state, the tags that end it. A tag's group is named after the next state."""

    def group(state: str, *regexes: str) -> list[str]:
        return [f"(?P<{state}>{each})" for each in regexes if each]

    def fixed(state: str, *texts: str) -> list[str]:
        return group(state, *map(regex.escape, texts))

    first, anywhere, further = list[str](), list[str](), list[str]()
    for number, form in enumerate(tools.format.variants if tools else ()):
        first += group(f"call{number}", head_regex(form, form.start))
        anywhere += first[-1:] if form.start else []
        further += group("between", as_regex(form.end))
        if form.between is not None:
            further += group(f"call{number}", head_regex(form, form.between))
    has_headers = bool(tags.answer_header)
    opening, closing = fixed("reasoning", tags.opening), fixed("between", tags.closing)
    ignored = fixed("between", *tags.ignored) + (closing if has_headers else [])
    between = [*(opening if has_headers else ()), *fixed("content", tags.answer_header.lstrip(" "))]
    between += first + ignored + group("content", as_regex(tags.any_header))
    in_reasoning = anywhere if tools and tools.format.ends_reasoning else []
    states = {
        "start": opening + between,
        "between": between,
        "after call": further + between + closing,
        "reasoning": closing + in_reasoning + (ignored if has_headers else []),
        "content": ignored + anywhere,
    }
    names = list(tools.schemas) if tools else []
    return {
        state: regex.compile("|".join(each) or "(?!)", names=names, ignore_unused=True)
        for state, each in states.items()
    }
