"""Text measures that need no model. docs/reference.md defines each one."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from functools import cache
from typing import NamedTuple

import regex

from entropy_sampler.text.profile import Profile
from entropy_sampler.text.word_history import LETTER, UNSPACED, plain_words

Words = Sequence[str]

_WORD = regex.compile(rf"[{UNSPACED}]|{LETTER}+(?:'{LETTER}+)*", regex.V1)
_NUMBER = regex.compile(r"(?<![\d.,])\d+(?:[.,]\d+|[ ']\d{3}(?!\d))*")
_POWER = regex.compile(r"(?<=\d)(?=\p{Decomposition_Type=Super})")  # NFKC would make it a digit.
_LOOP_WORDS, _LOOP_TIMES = 4, 3
_NAME = regex.compile(r"(?<=[\p{Ll},] )\p{Lu}[\p{Ll}\p{M}]+")
_BRITISH = (
    ("our", "or"),
    ("(?<=[iy])s(?=e|ing|ation)", "z"),
    ("tre(?=s?$)", "ter"),
    ("ll(?=e[dr]|ing|ous)", "l"),
    ("ence", "ense"),
)


def split_words(text: str) -> list[str]:
    return _WORD.findall(text.replace("\u2019", "'"))


def count_ngrams(texts: Sequence[Words], size: int) -> Counter[tuple[str, ...]]:
    counts: Counter[tuple[str, ...]] = Counter()
    for words in texts:
        counts.update(zip(*(words[start:] for start in range(size)), strict=False))
    return counts


def expected_distinct(counts: Collection[int], draws: int) -> float:
    """The expected number of distinct items in `draws` without replacement (rarefaction)."""
    total = sum(counts)

    def chance_missed(count: int) -> float:
        if total - count < draws:
            return 0.0
        return math.exp(_log_falling(total - count, draws) - _log_falling(total, draws))

    return sum(kinds * (1 - chance_missed(count)) for count, kinds in Counter(counts).items())


def _log_falling(top: int, steps: int) -> float:
    return math.lgamma(top + 1) - math.lgamma(top - steps + 1)


def mean_similarity(texts: Sequence[Words]) -> float | None:
    """The mean over pairs of the cosine between their sets of words. None without a pair."""
    sets = [set(words) for words in texts if words]
    if len(sets) < 2:
        return None
    # The squared norm of the unit vectors' sum includes every pair's cosine, so no pair loop.
    summed: defaultdict[str, float] = defaultdict(float)
    for words in sets:
        for word in words:
            summed[word] += len(words) ** -0.5
    square = math.fsum(value * value for value in summed.values())
    return max(0.0, square - len(sets)) / (len(sets) * (len(sets) - 1))


def has_loop(words: Words, size: int = _LOOP_WORDS) -> bool:
    return max(count_ngrams([words], size).values(), default=0) >= _LOOP_TIMES


def count_listed(text: str, prompt: str, profile: Profile) -> int:
    """Counts the profile's entries in the text, except those that occur in the prompt."""
    words, given = plain_words(text).split(), plain_words(prompt)
    sizes = range(1, profile.max_words + 1)
    grams = (f" {' '.join(words[at : at + n])} " for n in sizes for at in range(len(words) - n + 1))
    return sum(profile.holds(gram) and gram not in given for gram in grams)


class Overlap(NamedTuple):
    """The share of one text's items that also occur in another, averaged over pairs."""

    trigrams: float | None
    openings: float | None
    names: float | None


def overlap(texts: Sequence[str], prompt: str) -> Overlap:
    """An opening is the first three words. A name has a capital in mid-sentence."""
    given = {word.casefold() for word in split_words(prompt)} | {"i"}
    words = [[word.casefold() for word in split_words(text)] for text in texts]
    return Overlap(
        _shared([set(count_ngrams([each], 3)) for each in words]),
        _shared([{tuple(each[:3])} for each in words if each]),
        _shared([{name.casefold() for name in _NAME.findall(text)} - given for text in texts]),
    )


def _shared(sets: Sequence[Collection[Hashable]]) -> float | None:
    holders = Counter(item for each in sets for item in each)
    chances = holders.total() * (len(sets) - 1)
    return sum(count * (count - 1) for count in holders.values()) / chances if chances else None


def count_non_words(words: Words, allowed: Collection[str]) -> int:
    """Capitalised words are not counted, since they may be names."""
    unknown = (w for w in words if w.islower() and w not in allowed and not _is_english(w))
    return sum(not any(map(str.isdigit, word)) for word in unknown)


def reads_as_english(words: Words) -> bool:
    lower = [word for word in words if word.islower()]
    is_latin = sum(map(str.isascii, words)) >= 0.75 * len(words)
    return is_latin and count_non_words(lower, ()) <= 0.25 * len(lower)


def holds_answer(text: str, answers: Sequence[str]) -> bool:
    """As whole words, in any letter case. 12 is not found in 112, 1.12, 12.5 or -12.

    Numbers are compared by value, so 2,5 matches 2.5, and 1 200 matches 1,200.
    """
    folded = _fold(text)
    for answer in answers:
        wanted = regex.escape(_fold(answer))
        before = r"(?<!\d[.,])(?<!(?<!\w)-)" if answer[0].isdigit() else ""
        after = r"(?![.,]\d)" if answer[-1].isdigit() else ""
        if regex.search(rf"(?V1)(?<!{LETTER}){before}{wanted}{after}(?!{LETTER})", folded):
            return True
    return False


def _fold(text: str) -> str:
    text = unicodedata.normalize("NFKC", _POWER.sub("^", text))
    text = _NUMBER.sub(lambda number: _plain_number(number[0]), text.replace("\u2019", "'"))
    return " ".join(text.replace("\u0130", "i").replace("\u0131", "i").casefold().split())


def _plain_number(text: str) -> str:
    """Removes digit grouping. A single point is a decimal point, as is a comma after 0."""
    match = re.fullmatch(r"([1-9]\d{0,2}(?:(\W)\d{3})(?:\2\d{3})*|\d+)(?:[.,](\d+))?", text)
    if re.fullmatch(r"\d+\.\d{3}", text) or not match:
        return text
    whole, decimals = re.sub(r"\D", "", match[1]), (match[3] or "").rstrip("0")
    return f"{whole}.{decimals}" if decimals else whole


def _is_english(word: str) -> bool:
    stem, dictionary = word.partition("'")[0], _dictionary()
    if word in dictionary or stem in dictionary:
        return True
    return any(re.sub(british, american, stem) in dictionary for british, american in _BRITISH)


@cache
def _dictionary() -> frozenset[str]:
    from spellchecker import SpellChecker

    return frozenset(SpellChecker(language="en"))
