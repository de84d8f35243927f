"""Describes a tool-call format, and the tools of a request.

A format is made of patterns: the text as the model writes it, with `$name`, `$arguments` and the
like for what varies. `$id` is an id or a number that we do not use. Text between `<?` and `?>`
may be left out, and so may whitespace.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import regex

Schema = Mapping[str, Any]
PLACEHOLDER = regex.compile(r"(\$[a-z]+|<\?|\?>)")
_PIECES = regex.compile(r"(\$[a-z]+|<\?|\?>|\s+|[{}\[\]:,])")
_OPTIONAL = regex.compile(r"<\?.*?\?>")
_SPACE = r"\s{0,200}+"
_REGEXES = {
    "$id": r'[^<>"\[\]{}\n]{0,80}',
    "$key": r'(?P<key>[^<>"\n]{1,200}?)',
    "$type": r"(?P<type>\w{1,10})",
}


@dataclass(frozen=True)
class Parameters:
    """Arguments that are written one by one, and not as a JSON object."""

    pattern: str
    """With `$key` and `$value`. A string is bare, unless nothing follows `$value`."""
    separator: str = ""
    quote: str = ""
    """What stands around a string, where that is not JSON's quote."""
    type_names: tuple[str, str] | None = None
    """What `$type` is for a string and for anything else. By default it is JSON Schema's name."""
    nests: bool = False
    """Whether the members of an object or an array follow the pattern too."""


@dataclass(frozen=True)
class CallFormat:
    start: str
    """What comes before the first call. Without it, a call can only open a message."""
    call: str
    """With `$name` and `$arguments`, or with `$object`."""
    between: str | None = None
    """What comes between two calls. None if a reply has only one."""
    end: str = ""
    parameters: Parameters | None = None
    object: str = '{"name": "$name", "arguments": $arguments}'
    """`$object`: a JSON object with the name and the arguments. It is parsed in any order."""
    signs: tuple[str, ...] = ()
    """For a format without a `start`: text that shows that a call has begun."""
    ends_reasoning: bool = False
    """Whether the model may begin a call without closing its reasoning."""
    is_ambiguous: bool = False
    """Whether other text has the same tags, so that only a tool's name tells a call from it."""
    others: tuple["CallFormat", ...] = ()
    """Other ways in which such a model writes a call."""

    @property
    def variants(self) -> tuple["CallFormat", ...]:
        return (self, *self.others)

    @property
    def openings(self) -> list[str]:
        return [text for each in self.variants for text in (each.start, *each.signs) if text]

    @property
    def expanded_call(self) -> str:
        """`call` as it is written, with `$name` and `$arguments`."""
        return without_optional(self.call).replace("$object", self.object)

    def fixed_texts(self) -> Iterator[str]:
        for each in self.variants:
            inner = (each.parameters.pattern, each.parameters.quote) if each.parameters else ()
            for pattern in (each.start, each.call, each.between or "", each.end, *inner):
                yield from PLACEHOLDER.split(pattern)[::2]

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        """One call. Its arguments are JSON, which every format's parser takes."""
        values = {"$name": name, "$arguments": to_json(arguments), "$id": "0"}
        call = PLACEHOLDER.sub(lambda found: values[found[0]], self.expanded_call)
        return self.start + call + self.end


@dataclass(frozen=True)
class Tools:
    """The tools that a request offers, and how the model may use them."""

    definitions: Sequence[Mapping[str, Any]]
    """As in OpenAI's API, for the chat template."""
    schemas: Mapping[str, Schema]
    """The parameters of each tool that may be called."""
    format: CallFormat
    is_required: bool = False
    is_parallel: bool = True
    strict: frozenset[str] = frozenset()
    """The tools whose calls are held to their schemas even if no call is required."""
    custom: frozenset[str] = frozenset()
    """The tools that take free text. To the model, that is their one parameter, `input`."""

    def instructions(self) -> str:
        """A system prompt for a template that does not list the tools itself."""
        listed = "\n".join(to_json(definition["function"]) for definition in self.definitions)
        example = self.format.write("NAME", {"ARGUMENT": "VALUE"})
        when = "Reply by calling one," if self.is_required else "If you need one, call it"
        return f"You have these tools:\n{listed}\n\n{when} in this form:\n{example}"


def as_regex(pattern: str, **regexes: str) -> str:
    """`regexes` are for further placeholders. Whitespace may also stand around punctuation."""
    known = _REGEXES | {f"${name}": value for name, value in regexes.items()}
    result, follows_gap, has_text = "", False, False
    for piece in filter(None, _PIECES.split(pattern.strip())):
        if piece in ("<?", "?>"):
            result += "(?:" if piece == "<?" else ")?"
        elif piece.isspace():
            follows_gap = True
        else:
            is_punctuation = piece in "{}[]:,"
            result += _SPACE if has_text and (follows_gap or is_punctuation) else ""
            result += known.get(piece) or regex.escape(piece)
            follows_gap, has_text = is_punctuation, True
    return result


def without_optional(pattern: str) -> str:
    return _OPTIONAL.sub("", pattern)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
