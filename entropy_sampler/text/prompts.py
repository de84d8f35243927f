"""Turns a prompt or a conversation into tokens."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

from entropy_sampler.errors import PromptError, PromptTooLongError
from entropy_sampler.options import LoadOptions
from entropy_sampler.text.chats import ChatLayout, ChatOptions, Rendered
from entropy_sampler.text.mending import Message
from entropy_sampler.text.reasoning import reasoning_format_of
from entropy_sampler.text.tools.calls import CallFormat
from llama_capi import Model, Vocab
from llama_capi.chat import apply_template, built_in_templates

# While the template runs, a control token's text in a message is hidden between noncharacters.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_HIDDEN = re.compile(f"{_OPEN}((?:[0-9a-f][0-9a-f])+){_CLOSE}")
# libllama takes these for tokens even without `parse_special`, so as text they are cut in two.
_HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
_TYPICAL_TOKEN_CHARACTERS = 32
_QUICK_CHARACTERS = 65_536
USUAL_CHAT = ChatOptions()


class PromptEncoder:
    """`chat_template` replaces the model's own: Jinja source, or the name of one of libllama's.

    `limit` is the context's size. `options` tell the template the date, and whether the
    model may think.
    """

    def __init__(
        self,
        model: Model,
        limit: int,
        chat_template: str | None = None,
        options: LoadOptions | None = None,
    ) -> None:
        if chat_template is not None and "messages" not in chat_template:
            if chat_template not in (names := built_in_templates(model.library)):
                raise PromptError(
                    "the chat template never uses `messages`. Give a Jinja template, or one of "
                    f"these names: {', '.join(names)}."
                )
            chat_template = (
                f"{{{{ built_in('{chat_template}', messages, add_generation_prompt) }}}}"
            )
        self.template_source = chat_template or model.chat_template
        self.vocab = model.vocab
        self.limit = limit
        self._reasoning = options.reasoning_in_force if options else "auto"
        self._date = options.date if options else None
        self._library = model.library
        own_for_tools = model.metadata("tokenizer.chat_template.tool_use")
        self._source_for_tools = None if chat_template else own_for_tools
        if chat_template is not None:
            self._layout  # noqa: B018 - a faulty one is reported now, not at the first chat

    def encode_raw(self, text: str) -> list[int]:
        """Control tokens written in `text` count as such."""
        return self.encode_pieces([text])

    def encode_pieces(self, pieces: Sequence[str | int]) -> list[int]:
        """Raw text mixed with token ids. It gets a BOS only if it starts with text."""
        if all(piece == "" for piece in pieces):
            raise PromptError("the prompt is empty. Give some text to continue.")
        self.refuse_hopeless("".join(piece for piece in pieces if isinstance(piece, str)))
        tokens: list[int] = []
        for piece in pieces:
            tokens += self.tokenize_raw(piece) if isinstance(piece, str) else [piece]
        return self.with_one_bos(tokens) if isinstance(pieces[0], str) else tokens

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Control tokens written in a message stay text."""
        return self.encode_rendered(self.render_chat(messages).text)

    @property
    def call_format(self) -> CallFormat | None:
        """How the template teaches the model to call tools, if in a way that we can read."""
        return self._layout_for_tools.template.call_format

    def render_chat(self, messages: Sequence[Message], chat: ChatOptions = USUAL_CHAT) -> Rendered:
        """The template's text, with the messages' control tokens hidden."""
        check_messages(messages)
        if self._reasoning != "auto":
            thinks = self._reasoning == "on"
            chat = replace(chat, variables={"enable_thinking": thinks, **chat.variables})
        return (self._layout_for_tools if chat.tools else self._layout).render(messages, chat)

    def revealed(self, rendered: str) -> str:
        return _HIDDEN.sub(lambda match: bytes.fromhex(match[1]).decode(errors="replace"), rendered)

    def encode_rendered(self, text: str) -> list[int]:
        self.refuse_hopeless(_HIDDEN.sub("?", text))
        return self.with_one_bos(self.tokenize_rendered(text))

    def tokenize_rendered(self, text: str) -> list[int]:
        if _OPEN not in text:
            return self.tokenize_raw(text)
        tokens: list[int] = []
        for part in self._control_text.split(text):
            if part in self._control_tokens:
                tokens.append(self._control_tokens[part])
            else:
                for piece in self._inside_markers.split(self.revealed(part)):
                    tokens += self.tokenize(piece, parse_special=False)
        return tokens

    def tokenize_raw(self, text: str) -> list[int]:
        return self.tokenize(text, parse_special=True)

    def tokenize(self, text: str, *, parse_special: bool) -> list[int]:
        try:
            return self.vocab.tokenize(text, parse_special=parse_special)
        except ValueError as error:
            raise PromptError(f"{error}. Give the prompt as UTF-8.") from error

    def decode(self, tokens: Sequence[int]) -> str:
        data = bytearray()  # A join would take 80 bytes a token, and keep the interpreter's lock.
        try:
            for token in tokens:
                data += self.vocab.piece(token, special=True)
        except ValueError as error:
            raise PromptError(f"{error}.") from error
        return data.decode(errors="replace")

    def token_text(self, token: int | None) -> str:
        return "" if token is None else self.vocab.text(token)

    @cached_property
    def _layout(self) -> ChatLayout:
        if self.template_source is None:
            raise PromptError(
                "this model has no chat template, so it takes no messages or system prompt. "
                "Give one with --chat-template, or use a raw prompt."
            )
        return self._layout_of(self.template_source)

    @cached_property
    def _layout_for_tools(self) -> ChatLayout:
        return self._layout_of(self._source_for_tools) if self._source_for_tools else self._layout

    def _layout_of(self, source: str) -> ChatLayout:
        from entropy_sampler.text.template import ChatTemplate

        def built_in(name: str, messages: Sequence[Message], opens_reply: bool) -> str:
            pairs = [(message["role"], message["content"]) for message in messages]
            return apply_template(self._library, name, pairs, opens_reply=opens_reply)

        template = ChatTemplate(
            source,
            bos_token=self.token_text(self.vocab.bos),
            eos_token=self.token_text(self.vocab.eos),
            date=self._date,
            functions={"built_in": built_in},
        )
        tags = reasoning_format_of(source, lambda text: len(self.tokenize_raw(text)) == 1)
        return ChatLayout(template, tags, self._hide)

    @cached_property
    def _control_tokens(self) -> dict[str, int]:
        named = {text: t for t in self.vocab.control_tokens if (text := self.token_text(t))}
        return named | self._markers

    @cached_property
    def _markers(self) -> dict[str, int]:
        found = {text: self.tokenize(text, parse_special=False) for text in _HARMONY_MARKERS}
        return {text: tokens[0] for text, tokens in found.items() if len(tokens) == 1}

    @cached_property
    def _inside_markers(self) -> re.Pattern[str]:
        places = (f"(?<=<)(?={re.escape(text[1:])})" for text in self._markers)
        return re.compile("|".join(places) or "(?!)")

    @cached_property
    def _control_text(self) -> re.Pattern[str]:
        longest_first = sorted(self._control_tokens, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @cached_property
    def _longest_token(self) -> int:
        return max(len(self.vocab.piece(t, special=True)) for t in range(len(self.vocab)))

    def _hide(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._hide, value))
        if not isinstance(value, str):
            return value
        text = value.replace(_OPEN, _conceal(_OPEN))
        return self._control_text.sub(lambda match: _conceal(match[0]), text)

    def refuse_hopeless(self, text: str) -> None:
        """Tokenizing megabytes takes seconds, so a text that cannot fit is refused first."""
        fewest = 0
        if len(text) > max(self.limit * _TYPICAL_TOKEN_CHARACTERS, 500_000):
            fewest = len(text) // self._longest_token
        if fewest <= self.limit and len(text) > _QUICK_CHARACTERS:  # Control tokens take longest.
            fewest = sum(1 for _ in islice(self._control_text.finditer(text), self.limit + 1))
        if fewest > self.limit:
            raise PromptTooLongError(f"{len(text)} characters, at least {fewest}", self.limit)

    def with_one_bos(self, tokens: list[int]) -> list[int]:
        bos = self.vocab.bos
        if bos is None or not self.vocab.adds_bos:
            return tokens
        start = next((i for i, token in enumerate(tokens) if token != bos), len(tokens))
        return [bos, *tokens[start:]]


def sort_prompt(
    prompt: Any, encoder: PromptEncoder, system: str | None, raw: bool
) -> tuple[list[Message], Sequence[str | int]]:
    """A caller's prompt as messages, or else as pieces to continue. The other one is empty."""
    if isinstance(prompt, str):
        if (system is not None or encoder.template_source is not None) and not raw:
            prompt = [{"role": "user", "content": prompt}]
    elif isinstance(prompt, bytes | Mapping) or not hasattr(prompt, "__len__"):
        raise PromptError("a prompt is a string, a list of messages, or a list of token ids.")

    if len(prompt) and all(isinstance(item, Mapping) for item in prompt):
        if raw:
            raise PromptError("messages need the chat template. Drop `raw`, or give a string.")
        opening = [] if system is None else [{"role": "system", "content": system}]
        return [*opening, *prompt], []
    if system is not None:
        raise PromptError("a raw prompt has no place for a system prompt. Drop one of them.")
    try:
        return [], [prompt] if isinstance(prompt, str) else [*map(operator.index, prompt)]
    except TypeError:
        raise PromptError("a prompt that is a list holds messages, or token ids.") from None


def check_messages(messages: Sequence[Message]) -> None:
    if not messages:
        raise PromptError("there are no messages. Give at least one.")
    if not all(isinstance(m.get(key), str) for m in messages for key in ("role", "content")):
        raise PromptError("every message needs a `role` and a `content`, both strings.")
    for call in (call for message in messages for call in message.get("tool_calls") or ()):
        function = call.get("function") if isinstance(call, Mapping) else None
        if not (isinstance(function, Mapping) and {"name", "arguments"} <= function.keys()):
            raise PromptError("every tool call needs a `function`, with `name` and `arguments`.")


def check_prompt_tokens(tokens: Sequence[int], vocab: Vocab) -> None:
    if not tokens:
        raise PromptError("the prompt is empty. Give some text to continue.")
    try:
        vocab.check_token(min(tokens))
        vocab.check_token(max(tokens))
    except ValueError as error:
        raise PromptError(f"in the prompt, {error}.") from error


def _conceal(text: str) -> str:
    return f"{_OPEN}{text.encode().hex()}{_CLOSE}"
