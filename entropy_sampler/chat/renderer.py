"""Validates a conversation, and renders it with the right chat template."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from entropy_sampler.chat.formatter import ChatFormatter, Rendered, with_system_text
from entropy_sampler.chat.reasoning import reasoning_format_of
from entropy_sampler.chat.repair import Message
from entropy_sampler.chat.tools.calls import CallFormat
from entropy_sampler.chat.variables import ChatOptions
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.errors import PromptError
from llama_capi import Model
from llama_capi.chat import apply_template, built_in_templates


class ChatRenderer:
    """`template` overrides the model's own: Jinja source, or a libllama template's name.

    `options` give the date and the reasoning mode. `escape` stops control-token text in a message
    from being tokenized as control tokens.
    """

    def __init__(
        self,
        model: Model,
        template: str | None,
        options: LoadOptions | None,
        escape: Callable[[Any], Any],
    ) -> None:
        if template is not None and "messages" not in template:
            if template not in (names := built_in_templates(model.library)):
                raise PromptError(
                    "the chat template never uses `messages`. Give a Jinja template, or one of "
                    f"these names: {', '.join(names)}."
                )
            template = f"{{{{ built_in('{template}', messages, add_generation_prompt) }}}}"
        self.source = template or model.chat_template
        self.bos_token, self.eos_token = (
            "" if token is None else model.vocab.text(token)
            for token in (model.vocab.bos, model.vocab.eos)
        )
        self._model = model
        self._escape = escape
        self._reasoning = options.effective_reasoning if options else "auto"
        self._date = options.date if options else None
        self._tool_source = None if template else model.metadata("tokenizer.chat_template.tool_use")
        if template is not None:
            self._formatter  # noqa: B018 - report an invalid template now, not at first use

    @property
    def call_format(self) -> CallFormat:
        return self._tool_formatter.call_format

    def render(
        self, messages: Sequence[Message], options: ChatOptions, style: str = ""
    ) -> Rendered:
        """`style` is added to the system prompt. Control tokens in the messages stay escaped."""
        check_messages(messages)
        if self._reasoning != "auto":
            thinks = self._reasoning == "on"
            options = replace(options, variables={"enable_thinking": thinks, **options.variables})
        formatter = self._tool_formatter if options.tools else self._formatter
        return formatter.render(with_system_text(messages, style), options)

    @cached_property
    def _formatter(self) -> ChatFormatter:
        if self.source is None:
            raise PromptError(
                "this model has no chat template, so it takes no messages or system prompt. "
                "Give one with --chat-template, or use a raw prompt."
            )
        return self._formatter_for(self.source)

    @cached_property
    def _tool_formatter(self) -> ChatFormatter:
        return self._formatter_for(self._tool_source) if self._tool_source else self._formatter

    def _formatter_for(self, source: str) -> ChatFormatter:
        from entropy_sampler.chat.probes import source_and_example
        from entropy_sampler.chat.template import ChatTemplate

        def built_in(name: str, messages: Sequence[Message], opens_reply: bool) -> str:
            pairs = [(message["role"], message["content"]) for message in messages]
            return apply_template(self._model.library, name, pairs, opens_reply=opens_reply)

        def is_token(text: str) -> bool:
            return len(self._model.vocab.tokenize(text, parse_special=True)) == 1

        template = ChatTemplate(
            source,
            bos_token=self.bos_token,
            eos_token=self.eos_token,
            date=self._date,
            functions={"built_in": built_in},
        )
        reasoning = reasoning_format_of(source_and_example(template), is_token)
        return ChatFormatter(template, reasoning, self._escape)


def check_messages(messages: Sequence[Message]) -> None:
    if not messages:
        raise PromptError("there are no messages. Give at least one.")
    if not all(isinstance(m.get(key), str) for m in messages for key in ("role", "content")):
        raise PromptError("every message needs a `role` and a `content`, both strings.")
    for call in (call for message in messages for call in message.get("tool_calls") or ()):
        function = call.get("function") if isinstance(call, Mapping) else None
        if not (isinstance(function, Mapping) and {"name", "arguments"} <= function.keys()):
            raise PromptError("every tool call needs a `function`, with `name` and `arguments`.")
