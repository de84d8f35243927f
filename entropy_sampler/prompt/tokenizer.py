"""Tokenizes prompts. A control token's name in a user's message stays plain text."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from entropy_sampler.errors import PromptError, PromptTooLongError
from entropy_sampler.prompt.layout import MIN_SHIFT_ROOM
from llama_capi import Vocab

MAX_CHARACTERS_PER_TOKEN = 8  # On average. It is about twice what prose has.

# While a chat template runs, such a name is escaped: it is put in hex between two noncharacters.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_ESCAPED = re.compile(f"{_OPEN}((?:[0-9a-f][0-9a-f])+){_CLOSE}")
# libllama takes these for tokens even without `parse_special`, so as text they are cut in two.
_HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
_LONG_TOKEN_CHARACTERS = 32
_QUICK_CHARACTERS = 65_536
_MIN_SPAN_CHARACTERS = 16_384
_SAMPLES, _SAMPLE_CHARACTERS = 16, 1024

Tokenize = Callable[[str], list[int]]


class PromptTokenizer:
    """`limit` is the most tokens in a request."""

    def __init__(self, vocab: Vocab, limit: int) -> None:
        self.vocab = vocab
        self.limit = limit

    def tokenize(self, text: str, *, parse_special: bool = False) -> list[int]:
        try:
            return self.vocab.tokenize(text, parse_special=parse_special)
        except ValueError as error:
            raise PromptError(f"{error}. Give the prompt as UTF-8.") from error

    def tokenize_raw(self, text: str) -> list[int]:
        """Parses control tokens' names as those tokens."""
        return self.tokenize(text, parse_special=True)

    def tokenize_rendered(self, text: str) -> list[int]:
        """For a chat template's output: as `tokenize_raw`, but what is escaped stays text."""
        if _OPEN not in text:
            return self.tokenize_raw(text)
        tokens: list[int] = []
        for part in self._control_text.split(text):
            if part in self._control_tokens:
                tokens.append(self._control_tokens[part])
            else:
                for piece in self._inside_markers.split(self.unescape(part)):
                    tokens += self.tokenize(piece)
        return tokens

    def tokenize_pieces(self, pieces: Sequence[str | int]) -> list[int]:
        """Raw text mixed with token ids. It gets a BOS only if it starts with text."""
        if all(piece == "" for piece in pieces):
            return []
        self.check_length("".join(piece for piece in pieces if isinstance(piece, str)))
        tokens: list[int] = []
        for piece in pieces:
            tokens += self.tokenize_raw(piece) if isinstance(piece, str) else [piece]
        return self.with_one_bos(tokens) if isinstance(pieces[0], str) else tokens

    def tokenize_long(
        self, text: str, tokenize: Tokenize, may_truncate: bool
    ) -> tuple[list[int], int]:
        """Skips a middle that is sure to be truncated. Also estimates how many tokens that had.

        Tokenizing a whole novel takes seconds, which is longer than the prefill of what fits.
        """
        if not may_truncate:
            self.check_length(_ESCAPED.sub("?", text))
        span = max(_MIN_SPAN_CHARACTERS, self.limit * MAX_CHARACTERS_PER_TOKEN)
        while may_truncate and len(text) > 4 * span:
            # The cut moves in steps, so that a slightly longer prompt still hits the prefix cache.
            tail_from = (len(text) // span - 1) * span
            head, tail = tokenize(text[:span]), tokenize(text[tail_from:])
            if min(len(head), len(tail)) > self.limit + MIN_SHIFT_ROOM:
                starts = range(span, tail_from, (tail_from - span) // _SAMPLES)
                sample = "".join(text[at : at + _SAMPLE_CHARACTERS] for at in starts)
                return head + tail, len(tokenize(sample)) * (tail_from - span) // len(sample)
            span *= 2
        return tokenize(text), 0

    def check_length(self, text: str) -> None:
        """Refuses a text that cannot fit, without the seconds that tokenizing megabytes takes."""
        fewest = 0
        if len(text) > max(self.limit * _LONG_TOKEN_CHARACTERS, 500_000):
            fewest = len(text) // self._longest_token
        if fewest <= self.limit and len(text) > _QUICK_CHARACTERS:  # Control tokens take longest.
            fewest = sum(1 for _ in islice(self._control_text.finditer(text), self.limit + 1))
        if fewest > self.limit:
            raise PromptTooLongError(f"{len(text)} characters, at least {fewest}", self.limit)

    def split_at_control_tokens(self, text: str) -> list[str]:
        """Text and the names of control tokens, by turns. It starts and ends with text."""
        return self._control_text.split(text)

    def with_one_bos(self, tokens: list[int]) -> list[int]:
        bos = self.vocab.bos
        if bos is None or not self.vocab.adds_bos:
            return tokens
        start = next((i for i, token in enumerate(tokens) if token != bos), len(tokens))
        return [bos, *tokens[start:]]

    def decode(self, tokens: Sequence[int]) -> str:
        data = bytearray()  # A join would take 80 bytes a token, and hold the GIL throughout.
        try:
            for token in tokens:
                data += self.vocab.piece(token, special=True)
        except ValueError as error:
            raise PromptError(f"{error}.") from error
        return data.decode(errors="replace")

    def escape(self, value: Any) -> Any:
        """Escapes the names of control tokens in every string of a JSON value."""
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.escape, value))
        if not isinstance(value, str):
            return value
        text = value.replace(_OPEN, _in_hex(_OPEN))
        return self._control_text.sub(lambda match: _in_hex(match[0]), text)

    def unescape(self, text: str) -> str:
        return _ESCAPED.sub(lambda match: bytes.fromhex(match[1]).decode(errors="replace"), text)

    @cached_property
    def _control_tokens(self) -> dict[str, int]:
        named = {text: t for t in self.vocab.control_tokens if (text := self.vocab.text(t))}
        return named | self._markers

    @cached_property
    def _markers(self) -> dict[str, int]:
        found = {text: self.tokenize(text) for text in _HARMONY_MARKERS}
        return {text: tokens[0] for text, tokens in found.items() if len(tokens) == 1}

    @cached_property
    def _inside_markers(self) -> re.Pattern[str]:
        places = (f"(?<=<)(?={re.escape(text[1:])})" for text in self._markers)
        return re.compile("|".join(places) or "(?!)")

    @cached_property
    def _control_text(self) -> re.Pattern[str]:
        longest_first = sorted(self._control_tokens, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @cached_property
    def _longest_token(self) -> int:
        return max(len(self.vocab.piece(t, special=True)) for t in range(len(self.vocab)))


def check_prompt_tokens(tokens: Sequence[int], vocab: Vocab) -> None:
    if not tokens:
        raise PromptError("the prompt is empty. Give some text to continue.")
    try:
        vocab.check_token(min(tokens))
        vocab.check_token(max(tokens))
    except ValueError as error:
        raise PromptError(f"in the prompt, {error}.") from error


def _in_hex(text: str) -> str:
    return f"{_OPEN}{text.encode().hex()}{_CLOSE}"
