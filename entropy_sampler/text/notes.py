"""Splits a writer's notes at their `Keys:` lines, and finds where a text names those keys."""

import unicodedata
from typing import NamedTuple

import regex

ALWAYS = "*"
IN_CHAT = "{{char}}"
"""SillyTavern's name for the character that one chats with. Every chat counts as naming it."""
KEYS_LINE = regex.compile(r"(?im)^keys:(.*)$")
_BETWEEN_KEYS = regex.compile("[,;\uff0c\uff1b\u3001]")
# Letter case stands for the scripts that put spaces between words.
_WORD_CHARACTER = r"[\p{Cased}\d]"


class Note(NamedTuple):
    keys: tuple[str, ...]
    text: str

    def last_mention(self, folded: str) -> int:
        """Where a text from `fold` last has one of the keys as whole words, or -1."""
        return max((_last_mention(key, folded) for key in self.keys if key in folded), default=-1)


def fold(text: str) -> str:
    folded = unicodedata.normalize("NFC", text.casefold())
    return " ".join(folded.replace("\u2019", "'").split())


def parse_notes(notes: str) -> list[Note]:
    """The text before the first `Keys:` line, or after an empty one, has the key `ALWAYS`."""
    parts = ["", *KEYS_LINE.split(notes)]
    return [
        Note(tuple(filter(None, map(fold, _BETWEEN_KEYS.split(keys)))) or (ALWAYS,), body)
        for keys, text in zip(parts[::2], parts[1::2], strict=True)
        if (body := text.strip())
    ]


def _last_mention(key: str, folded: str) -> int:
    before = f"(?<!{_WORD_CHARACTER})" if regex.match(_WORD_CHARACTER, key[0]) else ""
    after = f"(?!{_WORD_CHARACTER})" if regex.match(_WORD_CHARACTER, key[-1]) else ""
    found = regex.search(f"(?r){before}{regex.escape(key)}{after}", folded)
    return found.start() if found else -1
