"""Normalises text, so that spellings which look the same to a reader compare equal."""

import unicodedata
from functools import lru_cache

_PLAIN_FORMS = {
    **dict.fromkeys("\u2018\u2019\u201a\u201b\u02bc\u2032\u00b4", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u201f\u2033", '"'),
    **dict.fromkeys("\u2010\u2011", "-"),
    **dict.fromkeys("\u00ad\u200b\u2060\ufeff", ""),  # Zero-width.
}
_TURKISH_CASE = str.maketrans("I\u0130", "\u0131i")  # There, I has no dot in lower case either.


@lru_cache(maxsize=8192)
def exact_form(character: str) -> str:
    """Without letter case, and with accents apart from their letters."""
    return unicodedata.normalize("NFD", character.casefold())


@lru_cache(maxsize=8192)
def plain_form(character: str) -> str:
    """`exact_form`, also without typography: curly quotes, ligatures, widths, kinds of space."""
    if character in _PLAIN_FORMS:
        return _PLAIN_FORMS[character]
    return "".join(map(exact_form, unicodedata.normalize("NFKD", character)))


@lru_cache(maxsize=8192)
def forms_of_character(character: str) -> tuple[str, ...]:
    forms = (plain_form(character), exact_form(character), character.translate(_TURKISH_CASE))
    return tuple(dict.fromkeys(forms if ord(character) in _TURKISH_CASE else forms[:2]))


def forms_of_phrase(phrase: str) -> set[str]:
    if phrase.isascii():
        return {phrase.lower(), phrase.translate(_TURKISH_CASE).lower()}
    composed = unicodedata.normalize("NFC", phrase)
    spellings = {phrase, composed, composed.translate(_TURKISH_CASE)}
    # A ban on a lone curly quote or no-break space must not ban the plain form too.
    has_words = len(phrase) > 1 and any(map(str.isalpha, phrase))
    return {"".join(map(plain_form if has_words else exact_form, each)) for each in spellings}


def is_attached(letter: str) -> bool:
    """Whether it is only part of a character: an accent, or the rest of a Korean syllable."""
    return unicodedata.category(letter)[0] == "M" or "\u1160" <= letter <= "\u11ff"
