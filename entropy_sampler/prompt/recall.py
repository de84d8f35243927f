"""Finds the passages of an earlier text that bear on the present scene, by the words they share."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import regex

from entropy_sampler.text.sentences import BETWEEN_SENTENCES

_PASSAGE_CHARACTERS = 120
_MAX_PASSAGE_CHARACTERS = 500
_ENDING_CHARACTERS = range(60, 250)
_SCENE_CHARACTERS = 800
_SCENE_WEIGHT = 0.1
# A detail and its occasion are seldom in one sentence, so a word also counts, with these weights,
# for the passages up to that far from it.
_WEIGHT_BY_DISTANCE = {0: 1.0, 2: 1.0, 15: 4.0}
_MAX_SHARE = 0.05  # A word that more of the passages have tells nothing.
_MAX_QUERY_WORDS = 200
_MAX_RESULTS = 500
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
# In scripts without spaces, each pair of neighbouring characters counts as a word.
_WORD = regex.compile(rf"(?V1)(?=({_UNSPACED}{{2}})).|([[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]+)")


def search(earlier: str, scene: str, direction: str) -> list[tuple[int, str]]:
    """Passages with their numbers in the text, best first. They are scored as by BM25."""
    passages = list(_passages(earlier))
    numbers, scores = np.arange(len(passages)), np.zeros(len(passages))
    with closing(sqlite3.connect(":memory:")) as index:
        index.execute("CREATE VIRTUAL TABLE t USING fts5(text, content='', tokenize=porter)")
        rows = ((number, " ".join(_words(text))) for number, text in enumerate(passages))
        index.executemany("INSERT INTO t (rowid, text) VALUES (?, ?)", rows)
        for word, weight in _query(scene, direction).items():
            found = [row for (row,) in index.execute("SELECT rowid FROM t(?)", [f'"{word}"'])]
            if not 0 < len(found) <= max(3, _MAX_SHARE * len(passages)):
                continue
            for distance, factor in _WEIGHT_BY_DISTANCE.items():
                counts = np.searchsorted(found, numbers + distance, "right")
                counts -= np.searchsorted(found, numbers - distance)
                rarity = np.log((len(passages) + 1) / np.count_nonzero(counts))
                scores += weight * factor * rarity * counts / (counts + 1)
    best = np.argsort(-scores, kind="stable")[:_MAX_RESULTS].tolist()
    return [(number, passages[number]) for number in best if scores[number]]


def _query(scene: str, direction: str) -> dict[str, float]:
    """Each word's weight. The direction and the last paragraph's end count most."""
    ending = scene[-_ENDING_CHARACTERS.stop :]
    ending = ending[ending.rfind("\n", 0, -_ENDING_CHARACTERS.start) + 1 :]
    asked = _words(f"{ending} {direction}")[:_MAX_QUERY_WORDS]
    return dict.fromkeys(_words(scene[-_SCENE_CHARACTERS:]), _SCENE_WEIGHT) | dict.fromkeys(
        asked, 1
    )


def _words(text: str) -> list[str]:
    return [pair or word for pair, word in _WORD.findall(text.lower())]


def _passages(text: str) -> Iterator[str]:
    """Runs of whole sentences, unless a sentence is very long."""
    start = 0
    while start < len(text):
        limit = start + _MAX_PASSAGE_CHARACTERS
        found = BETWEEN_SENTENCES.search(text, start + _PASSAGE_CHARACTERS, limit)
        end = found.end() if found else limit
        yield " ".join(text[start:end].split())
        start = end
