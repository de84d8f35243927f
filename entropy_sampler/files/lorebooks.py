"""Reads notes from plain text, or from SillyTavern's lorebooks and character cards."""

import base64
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from entropy_sampler.errors import PromptError
from entropy_sampler.files.json_text import parse_json
from entropy_sampler.files.manuscripts import manuscript_text
from entropy_sampler.files.reading import read_bytes, read_text, without_fence
from entropy_sampler.terminal import notice
from entropy_sampler.text.notes import ALWAYS, IN_CHAT, KEYS_LINE

_PICTURE = re.compile(rb"(?s)\x89PNG|\xff\xd8\xff|RIFF....WEBP")
_CARD_FIELDS = {"description": "", "personality": "Personality: ", "scenario": "Scenario: "}
_UNUSED_CARD_FIELDS = ("first_mes", "mes_example", "system_prompt", "post_history_instructions")
_MISTYPED_KEYS_LINE = re.compile(r"(?im)^(?!keys:)[-#*_ \t]*+keys[*_ \xa0]*+[:\uff1a].*")
_REGEX_KEY = re.compile(r"/.+/[a-z]*")


class Notes(NamedTuple):
    text: str
    warning: str = ""


def read_notes(path: Path) -> str:
    text, warning = notes_from(read_bytes(path), str(path))
    if warning:
        notice(f"warning: {warning}")
    return text


def notes_from(data: bytes, name: str) -> Notes:
    """The result starts with a `Keys:` line, so it can follow other notes."""
    is_card = _PICTURE.match(data)
    if is_card:
        text = read_text(io.BytesIO(_embedded_card(data, name)), name)
    elif not (text := manuscript_text(data, name).strip()):
        raise PromptError(f"{name} is empty.")
    if text.startswith("```"):
        text = without_fence(text)
    if not (is_card or name.lower().endswith(".json") or re.match(r'\s*\{\s*"', text)):
        return _plain_notes(text.strip(), name)
    try:
        value = parse_json(text)
    except ValueError as error:
        raise PromptError(f"{name} is not valid JSON: {error}.") from None
    unused: dict[str, None] = {}
    try:
        notes = "\n\n".join(_converted(value, unused))
    except (AttributeError, TypeError):
        notes = ""
    if not notes:
        raise PromptError(f"{name} is not a lorebook or a character card that has text in use.")
    return Notes(notes, f"{name} has {', '.join(unused)}, which are not used." if unused else "")


def _plain_notes(text: str, name: str) -> Notes:
    warning = ""
    if line := _MISTYPED_KEYS_LINE.search(text):
        warning = (
            f"in {name}, {line[0][:60]!r} does not start a note. Begin that line with exactly "
            "`Keys:`, with no indent, bold, italics or heading."
        )
    return Notes(text if KEYS_LINE.match(text) else f"Keys: {ALWAYS}\n{text}", warning)


def _converted(value: Any, unused: dict[str, None]) -> Iterator[str]:
    card = value.get("data") or value  # Cards have had `data` since their second version.
    name = "" if "entries" in card else card.get("name") or ""
    fields = [label + card[key] for key, label in _CARD_FIELDS.items() if card.get(key)]
    if name and fields:
        unused |= dict.fromkeys(key for key in _UNUSED_CARD_FIELDS if card.get(key))
        first_name = [word for word in name.split()[:1] if word.lower() not in ("the", "a", "an")]
        yield _note([name, *first_name, IN_CHAT], "\n".join([f"{name}:", *fields]), name)
    elif fields and "entries" not in card:
        unused["details of a character without a name"] = None
    entries = (card.get("character_book") or card).get("entries") or ()
    for entry in entries.values() if isinstance(entries, Mapping) else entries:
        if entry.get("disable") or entry.get("enabled") is False or not entry.get("content"):
            continue
        given = entry.get("key") or entry.get("keys") or []
        listed = [str(key).strip() for key in ([given] if isinstance(given, str) else given)]
        keys = [key for key in listed if key and not _REGEX_KEY.fullmatch(key)]
        if entry.get("constant"):
            keys = [ALWAYS]
        elif len(keys) < len(listed) or not keys:
            unused["regular expressions as keys" if any(listed) else "entries without keys"] = None
        if entry.get("keysecondary") or entry.get("secondary_keys"):
            unused["secondary keys"] = None
        if keys:
            yield _note(keys, entry["content"], name)


def _note(keys: list[str], text: str, character: str) -> str:
    text = re.sub(r"(?i)\{\{char\}\}|<bot>", lambda _: character or "the character", text)
    text = re.sub(r"(?i)\{\{user\}\}|<user>", "the user", text.replace("\r\n", "\n").strip())
    listed = " ".join(", ".join(dict.fromkeys(keys)).split())
    return f"Keys: {listed}\n" + KEYS_LINE.sub(r" \g<0>", text)


def _embedded_card(png: bytes, name: str) -> bytes:
    """A card's JSON is in base64, in a text chunk. A chunk's length comes before its type."""
    for keyword in (b"ccv3", b"chara"):
        if found := re.search(rb"(?is)tEXt" + keyword + rb"\0", png):
            length = int.from_bytes(png[found.start() - 4 : found.start()])
            try:
                return base64.b64decode(png[found.end() : found.start() + 4 + length])
            except ValueError:
                raise PromptError(f"the character card in {name} is damaged.") from None
    raise PromptError(
        f"{name} is a picture with no character card that can be read. "
        "Export the card again, as PNG or JSON."
    )
