"""Renders a chat template in a sandbox, with what Transformers gives templates."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from entropy_sampler.errors import PromptError

Message = Mapping[str, str]

_END_OF_CONTENT = "\ufdd2"  # A noncharacter, which no template holds.


class ChatTemplate:
    """`date`, in ISO's form, stands in for the present."""

    def __init__(
        self, source: str, *, bos_token: str = "", eos_token: str = "", date: str | None = None
    ) -> None:
        fixed = datetime.fromisoformat(date) if date else None
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            raise_exception=_refuse,
            strftime_now=lambda pattern: (fixed or datetime.now()).strftime(pattern),
            bos_token=bos_token,
            eos_token=eos_token,
            tools=None,
            documents=None,
        )
        try:
            self._template = environment.from_string(source)
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            raise PromptError(
                f"the chat template is not valid Jinja (line {getattr(error, 'lineno', '?')}): "
                f"{error}. Give another with --chat-template, or use --raw."
            ) from error

    def render(self, messages: Sequence[Message], **variables: object) -> str:
        """The text that leads up to the reply. A last message of the assistant's is continued."""
        *earlier, last = messages
        if last["role"] != "assistant":
            return self._render(messages, add_generation_prompt=True, **variables)
        marked = {**last, "content": last["content"] + _END_OF_CONTENT + " "}
        whole = self._render([*earlier, marked], add_generation_prompt=False, **variables)
        text, mark, after = whole.rpartition(_END_OF_CONTENT)
        if not mark:
            raise PromptError(
                "the chat template drops the last message, so it cannot be continued."
            )
        return text if after.startswith(" ") else text.rstrip()  # As the template trims it.

    def _render(self, messages: Sequence[Message], **variables: Any) -> str:
        try:
            return self._template.render(messages=messages, **variables)
        except PromptError:
            raise
        except Exception as error:  # A template can raise anything that Python can.
            raise PromptError(
                f"the chat template failed ({type(error).__name__}: {error}). "
                "Give another with --chat-template, or use --raw."
            ) from error


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training. Here it is only its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own declaration

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise PromptError(f"the chat template refused the messages: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which models were not trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
