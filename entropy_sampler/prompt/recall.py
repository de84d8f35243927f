"""Finds the passages of an earlier text that bear on the present scene, by the words they share."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import regex
from numpy.typing import NDArray

from entropy_sampler.text.notes import fold
from entropy_sampler.text.sentences import BETWEEN_SENTENCES

_PASSAGE_CHARACTERS = 50
_MAX_PASSAGE_CHARACTERS = 500
_ENDING_CHARACTERS = range(60, 250)
_SCENE_CHARACTERS = 800
_SCENE_WEIGHT = 0.1
# A detail and its occasion are seldom in one sentence, so a word also counts for the passages near
# it. These are distances in characters, for a few sentences, a page and a scene, and their weights.
_WEIGHT_BY_DISTANCE = {300: 0.5, 1500: 0.5, 6000: 0.7}
_MAX_SHARE = 0.1  # A word that more of the passages have tells nothing.
# A passage with rare words is likelier to state a fact than one that only carries the talk on.
_RARE_COUNT = 3
_RARE_WEIGHT = 1.5
_MAX_QUERY_WORDS = 200
_MAX_RESULTS = 500
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
# In scripts without spaces, each pair of neighbouring characters counts as a word.
_WORD = regex.compile(rf"(?V1)(?=({_UNSPACED}{{2}})).|([[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]+)")


def search(earlier: str, scene: str, direction: str) -> list[tuple[int, str]]:
    """Passages with their numbers in the text, those that tell most for their length first."""
    passages = list(_passages(earlier))
    words = [_words(passage) for passage in passages]
    lengths = np.array([len(passage) + 1 for passage in passages])
    centres, scores = np.cumsum(lengths) - lengths / 2, np.zeros(len(passages))
    with closing(sqlite3.connect(":memory:")) as index:
        index.execute("CREATE VIRTUAL TABLE t USING fts5(text, content='', tokenize=porter)")
        rows = enumerate(map(" ".join, words))
        index.executemany("INSERT INTO t (rowid, text) VALUES (?, ?)", rows)
        for word, weight in _query(scene, direction).items():
            found = [row for (row,) in index.execute("SELECT rowid FROM t(?)", [f'"{word}"'])]
            if 0 < len(found) <= max(3, _MAX_SHARE * len(passages)):
                scores += weight * _word_scores(centres, centres[found])
    if not scores.any():
        return []
    counts = Counter(word for each in words for word in each)
    rare = [sum(counts[word] <= _RARE_COUNT for word in each) for each in words]
    scores += _RARE_WEIGHT * np.log1p(rare) - np.log(np.maximum(lengths, _PASSAGE_CHARACTERS))
    best = np.argsort(-scores, kind="stable")[:_MAX_RESULTS].tolist()
    return [(number, passages[number]) for number in best]


def _word_scores(centres: NDArray[np.float64], found: NDArray[np.float64]) -> NDArray[np.float64]:
    """One word's BM25 score at each of the `centres`, where an occurrence fades with distance."""
    scores, following = np.zeros(len(centres)), np.searchsorted(found, centres)
    for distance, weight in _WEIGHT_BY_DISTANCE.items():
        # The sum of exp(-|centre - occurrence| / distance), from running sums on either side.
        before = np.logaddexp.accumulate(np.append(-np.inf, found / distance))
        after = np.logaddexp.accumulate(np.append(-found / distance, -np.inf)[::-1])[::-1]
        at = centres / distance
        counts = np.exp(before[following] - at) + np.exp(after[following] + at)
        saturated = counts / (counts + 1)
        scores -= weight * saturated * np.log(saturated.mean())
    return scores


def _query(scene: str, direction: str) -> dict[str, float]:
    """Each word's weight. The direction and the last paragraph's end count most."""
    ending = scene[-_ENDING_CHARACTERS.stop :]
    ending = ending[ending.rfind("\n", 0, -_ENDING_CHARACTERS.start) + 1 :]
    asked = _words(f"{ending} {direction}")[:_MAX_QUERY_WORDS]
    return dict.fromkeys(_words(scene[-_SCENE_CHARACTERS:]), _SCENE_WEIGHT) | dict.fromkeys(
        asked, 1
    )


def _words(text: str) -> list[str]:
    return [pair or word for pair, word in _WORD.findall(fold(text))]


def _passages(text: str) -> Iterator[str]:
    """Runs of whole sentences, unless a sentence is very long."""
    start = 0
    while start < len(text):
        limit = start + _MAX_PASSAGE_CHARACTERS
        found = BETWEEN_SENTENCES.search(text, start + _PASSAGE_CHARACTERS, limit)
        end = found.end() if found else limit
        yield " ".join(text[start:end].split())
        start = end
