"""Runs the selector on rows of our own."""

from entropy_sampler.sampling.noise import Noise
from entropy_sampler.sampling.selector import Selector


class MadeUpVocab:
    """Token n is the byte n."""

    def __init__(self, size, end_tokens=()):
        self._size = size
        self.suppressed_tokens = frozenset()
        self.end_tokens = frozenset(end_tokens)

    def __len__(self):
        return self._size

    def piece(self, token, *, special=False):
        return bytes([token]) if token < 256 else b"?"

    def tokenize(self, text):
        return list(text.encode())


def made_up_selector(settings, size, end_tokens=()):
    return Selector(settings, MadeUpVocab(size, end_tokens))


def offer_of(selector, row, history=(), state=None, draw=0):
    return selector.select(
        selector.prepare(row), history, state or selector.start, Noise(0, 0, draw)
    )


def candidates_of(selector, row, history=(), draw=0):
    return offer_of(selector, row, history, draw=draw).candidates
