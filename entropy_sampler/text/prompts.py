"""Turns a prompt or a conversation into tokens."""

import operator
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from entropy_sampler.errors import PromptError, PromptTooLongError
from entropy_sampler.options import LoadOptions
from llama_capi import Model, Vocab

if TYPE_CHECKING:
    from entropy_sampler.text.template import ChatTemplate, Message

# While the template runs, a control token's text in a message is hidden between noncharacters.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_HIDDEN = re.compile(f"{_OPEN}((?:[0-9a-f][0-9a-f])+){_CLOSE}")
_TYPICAL_TOKEN_CHARACTERS = 32
_USUAL_OPTIONS = LoadOptions()


class PromptEncoder:
    """`chat_template` replaces the model's own. `limit` is the context's size.

    `options` tell the template the date, and whether to let the model think.
    """

    def __init__(
        self,
        model: Model,
        limit: int,
        chat_template: str | None = None,
        options: LoadOptions = _USUAL_OPTIONS,
    ) -> None:
        if chat_template is not None and "messages" not in chat_template:
            raise PromptError("the chat template never uses `messages`. Give a Jinja template.")
        self.template_source = chat_template or model.chat_template
        self.vocab = model.vocab
        self.limit = limit
        self._options = options
        if chat_template is not None:
            self._template  # noqa: B018 - a faulty one is reported now, not at the first chat

    def encode_raw(self, text: str) -> list[int]:
        """Control tokens written in `text` count as such."""
        return self.encode_pieces([text])

    def encode_pieces(self, pieces: Sequence[str | int]) -> list[int]:
        """Raw text mixed with token ids. It gets a BOS only if it starts with text."""
        if all(piece == "" for piece in pieces):
            raise PromptError("the prompt is empty. Give some text to continue.")
        self.refuse_hopeless(sum(len(piece) for piece in pieces if isinstance(piece, str)))
        tokens: list[int] = []
        for piece in pieces:
            tokens += self.tokenize_raw(piece) if isinstance(piece, str) else [piece]
        return self.with_one_bos(tokens) if isinstance(pieces[0], str) else tokens

    def encode_chat(self, messages: Sequence["Message"]) -> list[int]:
        """Control tokens written in a message stay text."""
        return self.encode_rendered(self.render_chat(messages))

    def render_chat(self, messages: Sequence["Message"], **variables: object) -> str:
        """The template's text, with the messages' control tokens hidden."""
        if not messages:
            raise PromptError("there are no messages. Give at least one.")
        if not all(isinstance(m.get(key), str) for m in messages for key in ("role", "content")):
            raise PromptError("every message needs a `role` and a `content`, both strings.")
        hidden = [{key: self._hide(text) for key, text in m.items()} for m in messages]
        if (reasoning := self._options.reasoning_in_force) != "auto":
            variables.setdefault("enable_thinking", reasoning == "on")
        return self._template.render(hidden, **variables)

    def revealed(self, rendered: str) -> str:
        return _HIDDEN.sub(lambda match: bytes.fromhex(match[1]).decode(errors="replace"), rendered)

    def encode_rendered(self, text: str) -> list[int]:
        self.refuse_hopeless(len(_HIDDEN.sub("?", text)))
        return self.with_one_bos(self.tokenize_rendered(text))

    def tokenize_rendered(self, text: str) -> list[int]:
        if _OPEN not in text:
            return self.tokenize_raw(text)
        tokens: list[int] = []
        for part in self._control_text.split(text):
            if part in self._control_tokens:
                tokens.append(self._control_tokens[part])
            else:
                tokens += self.tokenize(self.revealed(part), parse_special=False)
        return tokens

    def tokenize_raw(self, text: str) -> list[int]:
        return self.tokenize(text, parse_special=True)

    def tokenize(self, text: str, *, parse_special: bool) -> list[int]:
        try:
            return self.vocab.tokenize(text, parse_special=parse_special)
        except ValueError as error:
            raise PromptError(f"{error}. Give the prompt as UTF-8.") from error

    def decode(self, tokens: Sequence[int]) -> str:
        try:
            pieces = [self.vocab.piece(token, special=True) for token in tokens]
        except ValueError as error:
            raise PromptError(f"{error}.") from error
        return b"".join(pieces).decode(errors="replace")

    def token_text(self, token: int | None) -> str:
        return "" if token is None else self.vocab.text(token)

    @cached_property
    def _template(self) -> "ChatTemplate":
        from entropy_sampler.text.template import ChatTemplate

        if self.template_source is None:
            raise PromptError(
                "this model has no chat template, so it takes no messages or system prompt. "
                "Give one with --chat-template, or use a raw prompt."
            )
        bos, eos = self.token_text(self.vocab.bos), self.token_text(self.vocab.eos)
        return ChatTemplate(
            self.template_source, bos_token=bos, eos_token=eos, date=self._options.date
        )

    @cached_property
    def _control_tokens(self) -> dict[str, int]:
        return {text: t for t in self.vocab.control_tokens if (text := self.token_text(t))}

    @cached_property
    def _control_text(self) -> re.Pattern[str]:
        longest_first = sorted(self._control_tokens, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @cached_property
    def _longest_token(self) -> int:
        return max(len(self.vocab.piece(t, special=True)) for t in range(len(self.vocab)))

    def _hide(self, text: str) -> str:
        if not isinstance(text, str):
            return text
        text = text.replace(_OPEN, _conceal(_OPEN))
        return self._control_text.sub(lambda match: _conceal(match[0]), text)

    def refuse_hopeless(self, characters: int) -> None:
        """Tokenizing megabytes takes seconds, so a text that cannot fit is refused first."""
        if characters > max(self.limit * _TYPICAL_TOKEN_CHARACTERS, 500_000):
            fewest = characters // self._longest_token
            if fewest > self.limit:
                raise PromptTooLongError(f"{characters} characters, at least {fewest}", self.limit)

    def with_one_bos(self, tokens: list[int]) -> list[int]:
        bos = self.vocab.bos
        if bos is None or not self.vocab.adds_bos:
            return tokens
        start = next((i for i, token in enumerate(tokens) if token != bos), len(tokens))
        return [bos, *tokens[start:]]


def sort_prompt(
    prompt: Any, encoder: PromptEncoder, system: str | None, raw: bool
) -> tuple[list["Message"], Sequence[str | int]]:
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
