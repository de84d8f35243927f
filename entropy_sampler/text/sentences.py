"""Sentence ends and quotations, by Unicode's character properties."""

import regex

from entropy_sampler.text.words import continues_word

# Unicode's rule (UAX #29), and also an ellipsis, Markdown's emphasis, and the space that French
# puts before a closing quotation mark.
SENTENCE_END = (
    r"[\p{Sentence_Break=STerm}\p{Sentence_Break=ATerm}\u2026]"
    r"(?:[[\p{Sentence_Break=Close}*_]--\p{Ps}]|\p{Zs}[\u00bb\u203a](?!\w))*"
)
BETWEEN_SENTENCES = regex.compile(
    rf"(?V1)(?:(?>{SENTENCE_END})(?:\s|(?=\p{{East_Asian_Width=Wide}}))|\n)\s*+"
)
_ENDS_SENTENCE = regex.compile(rf"(?V1){SENTENCE_END}\Z")
# Single quotation marks cannot be told from apostrophes.
_QUOTATION_MARK = regex.compile(r"(?V1)[\p{Quotation_Mark}--['\u2018-\u201b\uff07]]")
# After an opening mark, which only French follows with a space. `'s` and `'ll` continue a word.
_FIRST_LETTER = regex.compile(
    r"(?!['\u2019](?:[sdtm]|ll|re|ve)\b)"
    r"(?:[\u00ab\u2039\u2014]\p{Zs}|[\p{Quotation_Mark}\p{Ps}\p{Sc}*_\u00bf\u00a1])*([\p{L}\p{N}])"
)
_MID_SENTENCE = regex.compile(r" *[\p{Ll}\p{Terminal_Punctuation})\u2014]")
_CLOSING_MARKS = dict(zip("“„«»「『", "”“»«」』", strict=True))


def ends_sentence(text: str) -> bool:
    return bool(_ENDS_SENTENCE.search(text))


def starts_in_sentence(text: str) -> bool:
    """Whether the text begins in the middle of a sentence."""
    return bool(_MID_SENTENCE.match(text))


def unclosed_quote(paragraph: str) -> str:
    """If it has an odd number of quotation marks, the mark that would close the last."""
    marks = _QUOTATION_MARK.findall(paragraph)
    return _CLOSING_MARKS.get(marks[-1], marks[-1]) if len(marks) % 2 else ""


def needs_space_before(text: str) -> bool:
    """Whether it starts with a word, in a script that has spaces between words."""
    word = _FIRST_LETTER.match(text)
    return bool(word and (word[1].isdigit() or continues_word(b"a", word[1].encode())))
