"""Token healing: the end of a prompt is removed, and the model generates it again.

A tokenizer splits the end of a text differently once more text follows. For example, a blank line
may be one token at the end, and two before a word.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from entropy_sampler.text.vocabulary import Vocabulary, text_of, tokenize_continuation

Scope = Literal["off", "space", "whitespace", "any"]
_MAX_TOKENS = 16
_CONTINUATIONS = ("A", " a")


@dataclass(frozen=True, slots=True)
class Healing:
    text: bytes = b""
    """What was removed from the prompt. The generated tokens must start with it."""
    partial_tokens: frozenset[tuple[int, int]] = frozenset()
    """The tokens that may supply only a part of `text`, as (bytes still to come, token).

    Only the tokenizer's own splits are allowed, since the model was trained on no others.
    """


def heal(tokens: list[int], vocab: Vocabulary, scope: Scope) -> tuple[list[int], Healing]:
    """Removes the end of the prompt that `scope` covers.

    `space` is one last space, and `whitespace` is all trailing whitespace. `any` is that
    whitespace, or else the last token.
    """
    if scope == "off" or len(tokens) < 2 or not (last := _text(vocab, tokens[-1])):
        return tokens, Healing()
    if scope == "space" or not last[-1].isspace():
        if last.endswith(" "):
            return tokens[:-1] + tokenize_continuation(vocab, last[:-1]), Healing(b" ")
        return (tokens[:-1], Healing(last.encode())) if scope == "any" else (tokens, Healing())
    start = len(tokens) - 1
    while start > max(1, len(tokens) - _MAX_TOKENS) and _text(vocab, tokens[start]).isspace():
        if not _text(vocab, tokens[start - 1])[-1:].isspace():
            break
        start -= 1
    text = text_of(vocab, tokens[start:])
    before = _text(vocab, tokens[start - 1])
    partial = _partial_tokens(vocab, tokens[start:], text, "")
    for after in _CONTINUATIONS:
        partial |= _partial_tokens(vocab, vocab.tokenize(before + text + after), text, after)
    return tokens[:start], Healing(text.encode(), frozenset(partial))


def _partial_tokens(
    vocab: Vocabulary, tokens: list[int], text: str, after: str
) -> set[tuple[int, int]]:
    """Of tokens that end in `text + after`, those that lie in `text` and do not finish it."""
    found, left = set(), -len(after)
    for token in reversed(tokens):
        is_partial, left = left > 0, left + len(vocab.piece(token))
        if is_partial and left <= len(text.encode()):
            found.add((left, token))
    return found


def _text(vocab: Vocabulary, token: int) -> str:
    """Empty for a control token, and for part of a character."""
    with suppress(UnicodeDecodeError):
        return vocab.piece(token).decode()
    return ""
