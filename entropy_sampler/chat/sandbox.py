"""The Jinja environment for chat templates, which come with a model and are not trusted."""

import json
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from entropy_sampler.errors import PromptError


class Sandbox(ImmutableSandboxedEnvironment):
    """As Transformers has it, and as lenient as llama.cpp where its templates rely on that."""

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, loopcontrols],
            undefined=_Undefined,
        )
        self.filters["tojson"] = _to_json
        self.globals.update(namespace=_namespace, raise_exception=_raise_exception)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_own = isinstance(obj, _OwnList) and attr in ("append", "pop")
        return is_own or super().is_safe_attribute(obj, attr, value)


class _OwnList(list[Any]):
    """A list in a template's namespace. Kimi's templates change theirs."""


def _namespace(*mappings: Any, **values: Any) -> Namespace:
    own = {key: _OwnList(each) if type(each) is list else each for key, each in values.items()}
    return Namespace(*mappings, **own)


class _Undefined(jinja2.ChainableUndefined):
    """Counts as empty: templates assume that a parameter has a description, for one."""

    def __getattr__(self, name: str) -> Any:
        if self._undefined_exception is not jinja2.UndefinedError and name[:2] != "__":
            self._fail_with_undefined_error()
        return super().__getattr__(name)

    def __getitem__(self, name: Any) -> Any:
        return self.__getattr__("item")

    def __add__(self, other: Any) -> Any:
        return other

    __radd__ = __add__


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training. Here it just renders its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own declaration

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise PromptError(f"the chat template refused the messages: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which models were not trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)
