"""Renders a Jinja chat template in a sandbox, with the globals that Transformers provides."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from typing import Any

import jinja2

from entropy_sampler.chat.repair import AFTER_PROMPT, Message, repaired
from entropy_sampler.chat.sandbox import Sandbox
from entropy_sampler.chat.variables import Ending, tool_variables
from entropy_sampler.errors import PromptError

_END_OF_CONTENT = "\ufdd2"  # A Unicode noncharacter, which no template contains.
_MARKER = re.compile(r"Zq\d+qZ")
GREETING = [{"role": "user", "content": "Hello."}]
_LANGUAGES = ("source_lang_code", "target_lang_code")


class ChatTemplate:
    """`date` (ISO 8601) overrides today's date. `functions` are extra template globals."""

    def __init__(
        self,
        source: str,
        *,
        bos_token: str = "",
        eos_token: str = "",
        date: str | None = None,
        functions: Mapping[str, Callable[..., str]] | None = None,
    ) -> None:
        self.source = source
        self._date = datetime.fromisoformat(date) if date else None
        environment = Sandbox()
        environment.globals.update(
            strftime_now=self._now,
            bos_token=bos_token,
            eos_token=eos_token,
            tools=None,
            documents=None,
            **(functions or {}),
        )
        try:
            self._template = environment.from_string(source)
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            raise PromptError(
                f"the chat template is not valid Jinja (line {getattr(error, 'lineno', '?')}): "
                f"{error}. Give another with --chat-template, or use --raw."
            ) from error

    def render(
        self,
        messages: Sequence[Message],
        ending: Ending = "reply",
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt text. Messages that the template would reject or drop are repaired first."""
        # Llama 3's and FireFunction's templates take the date only by these names.
        date = {"date_string": self._now("%d %b %Y"), "datetime": self._now("%b %d %Y")}
        variables = {**date, **self._needed_variables, **(variables or {})}
        render = partial(self._render_with_ending, ending, variables)
        renders_fully = partial(_renders_fully, render)
        fixed = messages if renders_fully(messages) else repaired(messages, renders_fully)
        if fixed is None:
            render(messages)  # The template's own error is more specific than ours.
            raise PromptError(
                "the chat template would leave some of the messages out of the prompt. "
                "Give another with --chat-template, or use a raw prompt."
            )
        text = render(fixed)
        if fixed[-1]["role"] == "tool" and ending != "none":
            with suppress(PromptError):  # A template may refuse the examples.
                return text + self._missing_opening(text, variables)
        return text

    def _now(self, pattern: str) -> str:
        return (self._date or datetime.now()).strftime(pattern)

    @cached_property
    def _needed_variables(self) -> dict[str, Any]:
        """Some tool templates fail unless they are given an empty list of tools."""
        for variables in ({}, tool_variables([])):
            with suppress(PromptError):
                self._render_with_ending("new", variables, GREETING)
                return variables
        return {}

    def _render_with_ending(
        self, ending: Ending, variables: Mapping[str, Any], messages: Sequence[Message]
    ) -> str:
        *earlier, last = messages
        if last["role"] != "assistant" or ending != "reply":
            return self._render(messages, variables, opens_reply=ending != "none")
        if last.get(AFTER_PROMPT):
            return self._render(earlier, variables, opens_reply=True) + str(last["content"])
        # The marker also stops the template from trimming trailing whitespace.
        marked = {**last, "content": last["content"] + _END_OF_CONTENT}
        whole = self._render([*earlier, marked], variables, opens_reply=False)
        text, mark, _ = whole.rpartition(_END_OF_CONTENT)
        if not mark:
            raise PromptError(
                "the chat template drops the last message, so it cannot be continued."
            )
        return text

    @cached_property
    def _end_of_turn(self) -> str:
        reply = {"role": "assistant", "content": _END_OF_CONTENT, "reasoning_content": ""}
        text = self._render([*GREETING, reply], self._needed_variables, opens_reply=False)
        return text.partition(_END_OF_CONTENT)[2]

    def _missing_opening(self, text: str, variables: Mapping[str, Any]) -> str:
        """After text, a call and its result, Gemma 4's template ends the turn and opens none."""
        if not (self._end_of_turn.strip() and text.endswith(self._end_of_turn)):
            return ""
        closed, opened = (self._render(GREETING, variables, opens_reply=o) for o in (False, True))
        opening = opened[len(closed) :] if opened.startswith(closed) else ""
        return "" if text.endswith(opening) else opening

    def _render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], *, opens_reply: bool
    ) -> str:
        if f"[{_LANGUAGES[0]}]" in self.source.replace('"', ""):
            messages = [_for_translation(message, variables) for message in messages]
        try:
            given = {"messages": messages, "add_generation_prompt": opens_reply}
            return self._template.render({**variables, **given})
        except PromptError:
            raise
        except Exception as error:  # A template can raise anything that Python can.
            raise PromptError(
                f"the chat template failed ({type(error).__name__}: {error}). "
                "Give another with --chat-template, or use --raw."
            ) from error


def _renders_fully(render: Callable[[list[Message]], str], messages: Sequence[Message]) -> bool:
    """Whether every message, name and call survives rendering, tested with unique markers."""
    marks: set[str] = set()

    def mark() -> str:
        marks.add(text := f"Zq{len(marks)}qZ")
        return text

    def marked(message: Message) -> Message:
        if message.get("name") and message["role"] != "tool":
            message = {**message, "name": mark()}
        if not (calls := message.get("tool_calls")):
            return {**message, "content": message["content"] and mark()}
        named = [{**call, "function": {**call["function"], "name": mark()}} for call in calls]
        return {**message, "tool_calls": named}

    try:
        return set(_MARKER.findall(render(list(map(marked, messages))))) >= marks
    except PromptError:
        return False


def _for_translation(message: Message, variables: Mapping[str, Any]) -> Message:
    """TranslateGemma wants the languages in each of the user's messages."""
    languages = {name: variables.get(name, "en") for name in _LANGUAGES}
    content = [{"type": "text", "text": message["content"], **languages}]
    return {**message, "content": content} if message["role"] == "user" else message
