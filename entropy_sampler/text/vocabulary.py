"""What sampling needs to know of a model's vocabulary."""

from collections.abc import Iterable
from typing import Protocol


class Vocabulary(Protocol):
    def __len__(self) -> int: ...

    @property
    def end_tokens(self) -> frozenset[int]: ...

    @property
    def suppressed_tokens(self) -> frozenset[int]: ...

    def piece(self, token: int, *, special: bool = False) -> bytes: ...

    def tokenize(self, text: str) -> list[int]: ...


def text_of(vocab: Vocabulary, tokens: Iterable[int]) -> str:
    """Control tokens add nothing, and part of a character is U+FFFD."""
    return b"".join(map(vocab.piece, tokens)).decode(errors="replace")


def tokenize_continuation(vocab: Vocabulary, text: str) -> list[int]:
    """Tokens for `text` in mid-stream, without the space that SentencePiece puts in front."""
    wanted = text.encode()
    for lead in ("", "\n"):
        tokens = vocab.tokenize(lead + text)
        pieces = [vocab.piece(token) for token in tokens]
        for start in range(min(len(tokens), 3)):
            if b"".join(pieces[start:]) == wanted:
                return tokens[start:]
    return vocab.tokenize(text)
