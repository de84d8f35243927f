"""Tells whether a token continues the word before it."""

import unicodedata
from functools import lru_cache

# In these scripts a run of letters is a whole clause, not a word.
_UNSPACED_SCRIPTS = (
    "BALINESE", "BOPOMOFO", "CJK", "HALFWIDTH KATAKANA", "HIRAGANA", "IDEOGRAPHIC", "JAVANESE",
    "KATAKANA", "KHMER", "LAO", "MYANMAR", "NEW TAI", "TAI ", "THAI", "TIBETAN", "VARIATION", "YI ",
)  # fmt: skip


def continues_word(text: bytes, piece: bytes) -> bool:
    """Whether `text` ends in a letter and `piece` starts with one.

    Either side may hold only part of that letter's UTF-8.
    """
    tail = text[-4:]
    if not tail or not piece:
        return False
    joined = tail + piece[:4]
    return _is_letter_at(joined, len(tail) - 1) and _is_letter_at(joined, len(tail))


def splits_text(text: bytes, piece: bytes) -> bool:
    """Whether putting something between the two would cut a word or a character."""
    return continues_word(text, piece) or (piece != b"" and piece[0] & 0xC0 == 0x80)


def _is_letter_at(data: bytes, index: int) -> bool:
    while index > 0 and data[index] & 0xC0 == 0x80:
        index -= 1
    lead = data[index]
    size = 1 if lead < 0xC0 else 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    return _is_letter(data[index : index + size], size)


@lru_cache(maxsize=4096)
def _is_letter(start: bytes, size: int) -> bool:
    # An unfinished character is judged by one from the middle of its block.
    for filler in (b"\xa0", b"\x95"):
        try:
            character = start.ljust(size, filler).decode()
        except UnicodeDecodeError:
            continue
        is_letter = unicodedata.category(character)[0] in "LM"
        return is_letter and not unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS)
    return False
