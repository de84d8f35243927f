"""Renders a conversation as a prompt, and works out how the model's reply will start."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from entropy_sampler.chat.reasoning import FORMATS, HARMONY, ReasoningFormat
from entropy_sampler.chat.repair import Message
from entropy_sampler.chat.replies import Reply, ReplyParser, Start, joined_text
from entropy_sampler.chat.tools.calls import CallFormat
from entropy_sampler.chat.variables import ChatOptions, simplified, tool_variables
from entropy_sampler.errors import PromptError

if TYPE_CHECKING:
    from entropy_sampler.chat.template import ChatTemplate

# The efforts to try, in turn, for a template that lacks the one asked for.
_NEAREST_EFFORTS = {
    "minimal": ("low",),
    "medium": ("high",),
    "xhigh": ("max", "high"),
    "max": ("xhigh", "high"),
}


class Rendered(NamedTuple):
    text: str
    reply: Reply


@dataclass(frozen=True)
class ChatFormatter:
    """`escape` stops control-token text in a value from being tokenized as control tokens."""

    template: "ChatTemplate"
    reasoning: ReasoningFormat | None
    escape: Callable[[Any], Any]

    @cached_property
    def call_format(self) -> CallFormat:
        from entropy_sampler.chat.probes import call_format_of

        return call_format_of(self.template)

    @cached_property
    def _teaches_calls(self) -> bool:
        from entropy_sampler.chat.probes import teaches_calls

        return teaches_calls(self.template, self.call_format)

    def render(self, messages: Sequence[Message], options: ChatOptions) -> Rendered:
        try:
            return self._render(messages, options)
        except PromptError:
            if not (tools := options.tools):
                raise
        tools = replace(tools, definitions=simplified(list(tools.definitions)))
        return self._render(messages, replace(options, tools=tools))

    def _render(self, messages: Sequence[Message], options: ChatOptions) -> Rendered:
        tags, tools, ending = self.reasoning, options.tools, options.ending
        variables, messages = dict(options.variables), list(messages)
        if isinstance(effort := variables.get("reasoning_effort"), str):
            variables["reasoning_effort"] = self._known_effort(effort)
        if tools and self._teaches_calls:
            variables |= tool_variables(tools.definitions)
        elif tools:
            messages = with_system_text(messages, tools.instructions())
        last, variables = messages[-1], self.escape(variables)
        is_continued = last["role"] == "assistant" and ending == "reply"
        if is_continued and last.get("tool_calls"):
            is_continued, ending = False, "new"
        earlier = [self.escape(self._for_template(m)) for m in messages[:-1]]

        if is_continued and tags and earlier and (prefill := _reasoning_so_far(last, tags)):
            prompt = self.template.render(earlier, "new", variables)
            text = _without_last_block(prompt, tags) + self._escape_between_tags(prefill, tags)
            is_open = tags.closing not in prefill
            answer = prefill.partition(tags.closing)[2].removeprefix(tags.answer_header).lstrip()
            start: Start = "reasoning" if is_open else "answer"
            return Rendered(text, Reply(tags, start, True, False, tools, answer))

        last = last if is_continued else self._for_template(last)
        text = self.template.render([*earlier, self.escape(last)], ending, variables)
        prefill = self.escape(last["content"]) if is_continued else ""
        if tags and prefill and earlier and not tags.answer_header:
            text = self._with_empty_block(text, earlier, prefill, variables, tags)
        elif tags and not is_continued and ending != "none":
            text += "" if text.endswith(tags.reply_start) else tags.reply_start
            # K2 Horizon has other tags for each effort.
            tags = next((each for each in FORMATS if text.rstrip().endswith(each.opening)), tags)
        start = _start_after(text, prefill, tags)
        is_reasoning_off = variables.get("enable_thinking") is False
        if is_reasoning_off and tags and start == "reasoning" and not prefill:
            text, start = text + tags.closing, "header" if tags.answer_header else "answer"
        skips_reasoning = is_reasoning_off and "enable_thinking" not in self.template.source
        if tools and not all(self.escape(name) in text for name in tools.schemas):
            raise PromptError("the chat template leaves the tools out of this conversation.")
        answer = last["content"] if is_continued and start == "answer" else ""
        if tags and tags.closing in answer:
            answer = answer.partition(tags.closing)[2].lstrip()
        return Rendered(text, Reply(tags, start, bool(prefill), skips_reasoning, tools, answer))

    def _known_effort(self, effort: str) -> str:
        """gpt-oss's template passes any word on to the model, and others refuse those they lack."""
        source, nearest = self.template.source, _NEAREST_EFFORTS.get(effort, ())
        named = (e for e in (effort, *nearest) if f'"{e}"' in source or f"'{e}'" in source)
        is_usual = effort == "medium" or not nearest
        return next(named, effort if is_usual else nearest[-1])

    def _with_empty_block(
        self,
        text: str,
        earlier: list[Message],
        prefill: str,
        variables: dict[str, Any],
        tags: ReasoningFormat,
    ) -> str:
        """Gemma 4's template gives empty reasoning to a new reply, and not to a continued one."""
        before = _before_prefill(text, prefill)
        if before.endswith((tags.closing, *tags.ignored)) or tags.closing in prefill:
            return text
        with suppress(PromptError):
            prompt = self.template.render(earlier, "new", variables)
            if prompt.rstrip().endswith(tags.closing):
                return prompt + prefill
        return text

    def _for_template(self, message: Message) -> Message:
        """Moves an earlier reply's reasoning to the field where the template expects it."""
        tags, content, source = self.reasoning, message["content"], self.template.source
        if tags is None or message["role"] != "assistant":
            return message
        has_header = tags.answer_header and content.lstrip().startswith(
            tags.answer_header.strip(" ")
        )
        is_escaped = tags.answer_header or self.escape(tags.closing) != tags.closing
        if has_header or (tags.closing in content and is_escaped):
            bare = content.lstrip().removeprefix(tags.opening)
            parser = ReplyParser(Reply(tags, "start" if has_header else "reasoning"))
            parts = parser.push(bare, final=True)
            content = joined_text(parts, "content")
            message = {
                **message,
                "content": content,
                "reasoning_content": joined_text(parts, "reasoning"),
            }
        if not (reasoning := message.get("reasoning_content")) or "reasoning_content" in source:
            return message
        if tags is HARMONY and message.get("tool_calls"):  # It refuses both texts beside a call.
            return {**message, "content": "", "thinking": f"{reasoning}\n\n{content}".strip()}
        return {**message, "thinking": reasoning, "reasoning": reasoning}

    def _escape_between_tags(self, prefill: str, tags: ReasoningFormat) -> str:
        reasoning, closing, answer = prefill.removeprefix(tags.opening).partition(tags.closing)
        header = tags.answer_header if closing else ""
        answer = self.escape(answer.removeprefix(header))
        return f"{tags.opening}{self.escape(reasoning)}{closing}{header}{answer}"


def with_system_text(messages: Sequence[Message], text: str) -> list[Message]:
    if not text:
        return list(messages)
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


def _reasoning_so_far(last: Message, tags: ReasoningFormat) -> str:
    """The text of a message to be continued if it starts with reasoning, else empty."""
    content = str(last["content"])
    if content.lstrip().startswith(tags.opening):
        return content.lstrip()
    if (reasoning := last.get("reasoning_content")) and not content:
        return tags.opening + ("" if tags.answer_header else "\n") + str(reasoning)
    return ""


def _without_last_block(prompt: str, tags: ReasoningFormat) -> str:
    """Removes an open or empty reasoning block that the template put at the prompt's end."""
    before, opening, after = prompt.rpartition(tags.opening)
    if opening and after.strip() in ("", tags.closing):
        return before
    return prompt.removesuffix(tags.closing)


def _before_prefill(prompt: str, prefill: str) -> str:
    return prompt.rstrip().removesuffix(prefill.strip()).rstrip()


def _start_after(prompt: str, prefill: str, tags: ReasoningFormat | None) -> Start:
    """Which part of the reply the model is in, after a prompt that ends with `prefill`."""
    if tags is None:
        return "answer"
    before = _before_prefill(prompt, prefill)
    if before.endswith(tags.opening) or prefill.lstrip().startswith(tags.opening):
        return "answer" if tags.closing in prefill else "reasoning"
    if tags.answer_header:  # Its closing is also how every prompt ends.
        return "answer" if before.endswith(tags.answer_header.strip()) else "start"
    return "answer" if prefill or before.endswith(tags.closing) else "start"
