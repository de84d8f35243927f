"""Ranks the words and phrases that a model uses far more often than people do."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import regex

from entropy_sampler.config.profiles import KINDS
from entropy_sampler.errors import SettingsError, how_to_install
from entropy_sampler.text.profile import Profile
from entropy_sampler.tuning.texts import split_words

Gram = tuple[str, ...]

_MAX_PHRASE_WORDS = 5
_MIN_PROMPTS = 3
_COMMON_RATE = 4e-4  # More frequent words are function words, such as "the", "had" and "into".
_MIN_RATE = 1e-7
_PHRASE_SHARE = 0.01  # A phrase's rate is estimated as this share of its rarest word's rate.
_CLAUSE_BREAK = regex.compile(r"[\p{Sentence_Terminal};:\n\"\u201c-\u201e\u00ab\u00bb*#()\u2014]")


@dataclass(frozen=True, slots=True)
class Entry:
    kind: Literal["names", "words", "phrases"]
    text: str
    prompts: int
    """The number of prompts that did not contain it, but whose completions did."""
    ratio: float
    """A conservative estimate of how many times more often the model uses it than people do."""


def general_frequencies(language: str) -> Callable[[str], float]:
    try:
        import wordfreq
    except ImportError:
        raise SettingsError(
            f"`profile` needs word frequencies. {how_to_install('profile')}"
        ) from None
    try:
        wordfreq.word_frequency("a", language)
    except (LookupError, ImportError, ValueError):
        raise SettingsError(
            f"there are no word frequencies for the language {language[:20]!r}. "
            "Give a code such as en, de or fr."
        ) from None
    return cache(lambda word: wordfreq.word_frequency(word, language, minimum=_MIN_RATE))


def find_overuse(
    texts: Sequence[tuple[str, str]],
    frequency: Callable[[str], float],
    baseline: Sequence[str],
    min_ratio: float,
) -> list[Entry]:
    """The most over-used first. `texts` holds (prompt, completion) pairs.

    The human rate is the higher of `frequency` and the rate in the `baseline` texts.
    """
    prompts_of: defaultdict[Gram, set[str]] = defaultdict(set)
    in_texts: Counter[Gram] = Counter()  # Repeats within one text count once.
    spellings: defaultdict[str, Counter[str]] = defaultdict(Counter)
    total = 0
    for prompt, text in texts:
        given = {
            w[:5] for w in map(str.casefold, split_words(prompt)) if frequency(w) < _COMMON_RATE
        }
        clauses = list(_clauses(text.rpartition("</think>")[2]))
        total += sum(map(len, clauses))
        for word in (word for clause in clauses for word in clause[1:]):
            spellings[word.casefold()][word] += 1
        for gram in {gram for clause in clauses for gram in _grams(clause)}:
            if not any(word[:5] in given for word in gram):
                prompts_of[gram].add(prompt)
                in_texts[gram] += 1

    def is_candidate(gram: Gram) -> bool:
        """An entry starts and ends with a content word, so that backtracking replaces one."""
        has_digit = any(character.isdigit() for character in "".join(gram))
        has_content_words = max(frequency(gram[0]), frequency(gram[-1])) < _COMMON_RATE
        is_contraction = len(gram) == 1 and "'" in gram[0]
        is_plain = not (has_digit or is_contraction)
        return len(prompts_of[gram]) >= _MIN_PROMPTS and is_plain and has_content_words

    candidates = set(filter(is_candidate, in_texts))
    baseline_rates = _rates_in(baseline, candidates)
    found: dict[Gram, Entry] = {}
    for gram in sorted(candidates, key=lambda gram: (len(gram), gram)):
        general = min(map(frequency, gram)) * (1 if len(gram) == 1 else _PHRASE_SHARE)
        count = in_texts[gram]
        ratio = (count - math.sqrt(count)) / total / max(general, baseline_rates.get(gram, 0))
        if ratio >= min_ratio and not any(part in found for part in _grams(gram)):
            found[gram] = _entry(gram, spellings[gram[0]], len(prompts_of[gram]), ratio)
    return sorted(
        found.values(), key=lambda entry: (-entry.prompts * math.log(entry.ratio), entry.text)
    )


def as_profile(entries: Sequence[Entry]) -> Profile:
    return Profile(**{kind: tuple(e.text for e in entries if e.kind == kind) for kind in KINDS})


def _entry(gram: Gram, spellings: Counter[str], prompts: int, ratio: float) -> Entry:
    if len(gram) > 1:
        return Entry("phrases", " ".join(gram), prompts, ratio)
    usual = max(spellings, key=spellings.__getitem__, default=gram[0])
    return Entry("names" if usual[0].isupper() else "words", usual, prompts, ratio)


def _rates_in(texts: Sequence[str], wanted: set[Gram]) -> dict[Gram, float]:
    counts: Counter[Gram] = Counter()
    total = 0
    for text in texts:
        # Files are often hard-wrapped, so a single line break counts as a space.
        for clause in _clauses(re.sub(r"(?<!\n)\n(?!\n)", " ", text)):
            total += len(clause)
            counts.update(gram for gram in _grams(clause) if gram in wanted)
    return {gram: count / total for gram, count in counts.items()}


def _clauses(text: str) -> Iterator[list[str]]:
    for clause in _CLAUSE_BREAK.split(text):
        yield [word.removesuffix("'s") for word in split_words(clause)]


def _grams(words: Sequence[str]) -> Iterator[Gram]:
    folded = [word.casefold() for word in words]
    for size in range(1, _MAX_PHRASE_WORDS + 1):
        yield from zip(*(folded[start:] for start in range(size)), strict=False)
