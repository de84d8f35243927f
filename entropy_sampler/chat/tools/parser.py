"""Parses a tool call, or as much of one as has been written, into a name and JSON arguments."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

import regex

from entropy_sampler.chat.tools.calls import CallFormat, Parameters, Tools, as_regex, to_json
from entropy_sampler.chat.tools.literals import LiteralReader, UnfinishedError, as_json, compiled
from entropy_sampler.text.subschemas import Schema, json_type, member_schemas, types_of

_NAME_KEYS, _ARGUMENT_KEYS = ("name", "tool_name"), ("arguments", "parameters", "args")
_BODY = regex.compile(r"\$arguments|\$object")
_MAX_DEPTH = 50
_UNSETTLED_CHARACTERS = 16  # So much of a value may yet turn out to be part of its tag.


class Call(NamedTuple):
    name: str
    """Empty if it is not known yet."""
    arguments: str
    end: int | None
    """Where the call ends in the text. None if it is unfinished or malformed."""
    parsed: int
    """How far the text was parsed."""


def head_regex(form: CallFormat, before: str) -> str:
    """Matches `before` and a call up to its arguments. It needs the named list `names`."""
    name = r"\L<names>" if _needs_known_name(form) else r"\L<names>|[\w.-]{1,128}+"
    head = as_regex(f"{before} {_BODY.split(form.call)[0]}", name=rf"(?P<name>{name})(?=[^\w.-])")
    if not form.start and "$object" not in form.call:
        return head
    # Its arguments must begin too, since a reply may merely speak of a tag.
    starts = [r'\{\s*["}]' if "$object" in form.call else r"\{"]
    if form.parameters:
        starts.append(
            as_regex(form.parameters.pattern.split("$value")[0], key=r"[^<>\n]+?", type=r"\w+")
        )
        starts.append(as_regex(_BODY.split(form.call)[1]))
    return rf"{head}(?=\s*(?:{'|'.join(starts)}))"


def parse_call(form: CallFormat, tools: Tools, name: str, text: str, at: int, final: bool) -> Call:
    """The call whose head ends at `at`. `name` is from that head, if it has one."""
    reader, end = _CallReader(form, tools, name, text, at), None
    with suppress(UnfinishedError):
        end = reader.read(final)
    if _needs_known_name(form) and reader.name not in tools.schemas:
        return Call("", "", None, at)
    return Call(reader.name, "".join(reader.output), end if reader.name else None, reader.at)


def _needs_known_name(form: CallFormat) -> bool:
    """Without a tag, only a tool's name tells a call from an answer."""
    has_tag = "<" in form.start or "[" in form.start or "<|message|>" in form.call
    return form.is_ambiguous or not has_tag


class _CallReader(LiteralReader):
    def __init__(self, form: CallFormat, tools: Tools, name: str, text: str, at: int) -> None:
        super().__init__(text, at, form.parameters.quote if form.parameters else "")
        self.name = name
        self._form = form
        self._root: Schema = dict(tools.schemas.get(name, {}))
        self._tail = as_regex(_BODY.split(form.call)[1])

    def read(self, final: bool) -> int:
        parameters = self._form.parameters
        if "$object" in self._form.call:
            self._object()
        elif parameters and not self.take(r"(?=\{)"):
            # A model often leaves out the last tag.
            ends = [self._tail, *([f"(?={as_regex(self._form.end)})"] if self._form.end else [])]
            ends += [r"\Z"] if final and not parameters.separator else []
            self._members(parameters, [self._root], f"(?:{'|'.join(ends)})", 0)
            return self.at
        else:
            self._arguments()
        if not (final and self.take(r"\Z")):
            self.expect(self._tail)
        return self.at

    def _object(self) -> None:
        self.expect(r"\{")
        while not self.take(r"\}"):
            if (key := self.key()) in _ARGUMENT_KEYS and not self.output:
                self._arguments()
            elif isinstance(value := self._whole_value(), str) and key in _NAME_KEYS:
                self.name = self.name or value
            self.expect(r",|(?=\})")
        self.output = self.output or ["{}"]

    def _arguments(self) -> None:
        if self.take(r"(?=\{)"):
            self.value()
            return
        value = self._whole_value() or "{}"  # Some models put the JSON in a string.
        if not (isinstance(value, str) and (text := as_json(value) or "").startswith("{")):
            raise UnfinishedError
        self.output.append(text)

    def _whole_value(self) -> Any:
        reader = LiteralReader(self.text, self.at)
        reader.value()
        self.at = reader.at
        return json.loads("".join(reader.output))

    def _members(self, form: Parameters, schemas: list[Schema], end: str, depth: int) -> None:
        """An object's members, or a nested array's, and then the regex `end`."""
        before, after = form.pattern.split("$value")
        head = as_regex(before) + ("\n?" if before.endswith("\n") else "")
        is_array = bool(depth and self.take(f"(?={as_regex(before, key='item')})"))
        is_array &= "object" not in types_of(schemas, self._root)
        self.output.append("[" if is_array else "{")
        comma = ""
        while not self.take(rf",?\s*{end}"):
            tag = self.expect((r",\s*" if comma and form.separator else "") + head)
            key, hint = tag["key"].strip(), tag.groupdict().get("type")
            self.output.append(comma if is_array else f"{comma}{to_json(key)}: ")
            comma, own = ", ", member_schemas(schemas, None if is_array else key, self._root)
            closing = as_regex(after, key=regex.escape(key))
            if not after:
                self.value()
            elif form.nests and self._has_members(before, depth):
                self._members(form, own, closing, depth + 1)
            else:
                # A value may hold its own closing tag, so another tag has to follow that.
                line = "\n?" if after.startswith("\n") else ""
                ending = rf"{line}{closing}(?=\s*(?:{head}|{end}))"
                self._bare_value(ending, types_of(own, self._root), hint)
        self.output.append("]" if is_array else "}")

    def _has_members(self, before: str, depth: int) -> bool:
        opening = compiled(as_regex(before, key="[^/][^<>]*"))
        found = opening.match(self.text, self.at, partial=True)
        if found and (found.partial or depth > _MAX_DEPTH):
            raise UnfinishedError
        return bool(found)

    def _bare_value(self, ending: str, types: set[str], hint: str | None) -> None:
        """It is JSON if that gives one of the `types`, and else a string."""
        text, is_whole = self.until(ending)
        is_string = types == {"string"} or hint in ("true", "string")
        if not (is_whole or (is_string and len(text) > _UNSETTLED_CHARACTERS)):
            raise UnfinishedError
        empty = "[]" if "array" in types else "{}" if "object" in types else ""
        value = None if is_string else as_json(text or ("" if "string" in types else empty))
        is_quoted = bool(value and value.startswith('"') and "string" in types)
        if value and not is_quoted and (not types or types & json_type(json.loads(value))):
            self.output.append(value)
        else:
            self.add_string(text, is_whole)
