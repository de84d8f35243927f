"""Renders a conversation as a prompt, and works out how the model's reply will start."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from entropy_sampler.chat.reasoning import ReasoningFormat, ReasoningSplitter
from entropy_sampler.chat.repair import Message
from entropy_sampler.chat.replies import Reply, Start, parser_for
from entropy_sampler.chat.tools.hermes import instructions
from entropy_sampler.chat.variables import ChatOptions, tool_variables
from entropy_sampler.errors import PromptError

if TYPE_CHECKING:
    from entropy_sampler.chat.template import ChatTemplate


class Rendered(NamedTuple):
    text: str
    reply: Reply


@dataclass(frozen=True)
class ChatFormatter:
    """`escape` stops control-token text in a value from being tokenized as control tokens."""

    template: "ChatTemplate"
    reasoning: ReasoningFormat | None
    escape: Callable[[Any], Any]

    def render(self, messages: Sequence[Message], options: ChatOptions) -> Rendered:
        tags, tools, ending = self.reasoning, options.tools, options.ending
        variables, messages = dict(options.variables), list(messages)
        if tools and self.template.call_format:
            variables |= tool_variables(tools.definitions)
        elif tools:
            messages = with_system_text(messages, instructions(tools))
        last, variables = messages[-1], self.escape(variables)
        is_continued = last["role"] == "assistant" and ending == "reply"
        if is_continued and last.get("tool_calls"):
            is_continued, ending = False, "new"
        earlier = [self.escape(self._without_inline_reasoning(m)) for m in messages[:-1]]

        if is_continued and tags and earlier and (prefill := _reasoning_so_far(last, tags)):
            prompt = self.template.render(earlier, "new", variables)
            text = _without_last_block(prompt, tags) + self._escape_between_tags(prefill, tags)
            is_open = tags.closing not in prefill
            answer = prefill.partition(tags.closing)[2].removeprefix(tags.answer_header).lstrip()
            start: Start = "reasoning" if is_open else "answer"
            return Rendered(text, Reply(tags, start, True, False, tools, answer))

        last = last if is_continued else self._without_inline_reasoning(last)
        text = self.template.render([*earlier, self.escape(last)], ending, variables)
        prefill = self.escape(last["content"]) if is_continued else ""
        start = _start_after(text, prefill, tags, is_continued=is_continued)
        is_reasoning_off = variables.get("enable_thinking") is False
        if is_reasoning_off and tags and start == "reasoning" and not prefill:
            text, start = text + tags.closing, "answer"
        skips_reasoning = is_reasoning_off and "enable_thinking" not in self.template.source
        if tools and not all(self.escape(name) in text for name in tools.schemas):
            raise PromptError("the chat template leaves the tools out of this conversation.")
        answer = last["content"] if is_continued and start == "answer" else ""
        if tags and tags.closing in answer:
            answer = answer.partition(tags.closing)[2].lstrip()
        return Rendered(text, Reply(tags, start, bool(prefill), skips_reasoning, tools, answer))

    def _without_inline_reasoning(self, message: Message) -> Message:
        """Moves an earlier reply's inline reasoning to the field where templates expect it."""
        tags, content = self.reasoning, message["content"]
        if tags is None or message["role"] != "assistant":
            return message
        if tags.answer_header and content.lstrip().startswith("<|channel|>"):
            delta = parser_for(Reply(tags, "start")).push(content, final=True)
            message = {**message, "content": delta.content, "reasoning_content": delta.reasoning}
        elif tags.closing in content and self.escape(tags.closing) != tags.closing:
            bare = content.lstrip().removeprefix(tags.opening)
            reasoning, answer = ReasoningSplitter(True, tags=tags).push(bare, final=True)
            message = {**message, "content": answer, "reasoning_content": reasoning}
        if tags.answer_header and message.get("reasoning_content") and not message["content"]:
            return {**message, "thinking": message["reasoning_content"]}  # Harmony's name for it.
        return message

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


def _start_after(
    prompt: str, prefill: str, tags: ReasoningFormat | None, *, is_continued: bool
) -> Start:
    """Which part of the reply the model is in, after a prompt that ends with `prefill`."""
    if tags is None:
        return "answer"
    before = prompt.rstrip().removesuffix(prefill.strip()).rstrip()
    if before.endswith(tags.opening) or prefill.lstrip().startswith(tags.opening):
        return "answer" if tags.closing in prefill else "reasoning"
    if tags.answer_header:  # Its closing is also how every prompt ends.
        return "answer" if is_continued and before.endswith(tags.answer_header) else "start"
    return "answer" if prefill or before.endswith(tags.closing) else "start"
