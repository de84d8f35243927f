"""Text to tokens, and tokens to bytes."""

import ctypes
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from llama_capi.declarations import (
    ATTR_CONTROL,
    ATTR_LSTRIP,
    ATTR_UNKNOWN,
    ATTR_USER_DEFINED,
    NO_TOKEN,
    VOCAB_BPE,
)
from llama_capi.handle import Handle
from llama_capi.library import Library

_MAX_TEXT_BYTES = 1 << 30
_MAX_RUN = 4096
_PART_CHARACTERS = 8192
_COPIED_TOKENS = 65_536
_SCANNED_CHARACTERS = 65_536
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{_MAX_RUN},}}|(?<!\s)\s{{{_MAX_RUN},}}")


@dataclass(frozen=True, slots=True)
class FimTokens:
    """The tokens that lay out a fill-in-the-middle prompt."""

    prefix: int
    suffix: int
    middle: int
    repository: int | None
    file_separator: int | None


class Vocab:
    """A model's vocabulary. It is usable for as long as the model is open."""

    def __init__(self, model: Handle, library: Library) -> None:
        self._model = model
        self._api = library.api
        self._pieces: dict[tuple[int, bool], bytes] = {}
        pointer = self._pointer
        self._size: int = self._api.llama_vocab_n_tokens(pointer)
        self.bos = _optional(self._api.llama_vocab_bos(pointer))
        self.eos = _optional(self._api.llama_vocab_eos(pointer))
        self.adds_bos: bool = self._api.llama_vocab_get_add_bos(pointer) and self.bos is not None

    def __len__(self) -> int:
        return self._size

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The end-of-generation (EOG) tokens."""
        pointer, is_end = self._pointer, self._api.llama_vocab_is_eog
        return frozenset(token for token in range(self._size) if is_end(pointer, token))

    @cached_property
    def control_tokens(self) -> frozenset[int]:
        """The tokens that `tokenize` gives only with `parse_special`."""
        pointer, attributes = self._pointer, self._api.llama_vocab_get_attr
        mask = ATTR_CONTROL | ATTR_UNKNOWN
        return frozenset(t for t in range(self._size) if attributes(pointer, t) & mask)

    @cached_property
    def suppressed_tokens(self) -> frozenset[int]:
        """The tokens that the GGUF says never to generate. Empty on older builds."""
        if (read := self._api.llama_vocab_get_suppress_tokens) is None:
            return frozenset()
        count = ctypes.c_int32()
        tokens = read(self._pointer, count)
        return frozenset(t for t in tokens[: count.value] if 0 <= t < self._size)

    @cached_property
    def fim_tokens(self) -> FimTokens | None:
        """None for a model that has no tokens for filling in the middle."""
        prefix, suffix, middle, repository, separator = (
            _optional(getattr(self._api, f"llama_vocab_fim_{name}")(self._pointer))
            for name in ("pre", "suf", "mid", "rep", "sep")
        )
        if prefix is None or suffix is None or middle is None:
            return None
        return FimTokens(prefix, suffix, middle, repository, separator)

    def tokens_starting_with(self, start: bytes) -> list[int]:
        """The tokens whose bytes begin with `start`."""
        return [token for token, piece in enumerate(self._all_pieces) if piece.startswith(start)]

    def entries(self) -> list[bytes]:
        """Every token's raw GGUF text. Much faster than `piece`, for comparing vocabularies."""
        pointer, read = self._pointer, self._api.llama_vocab_get_text
        return [read(pointer, token) for token in range(self._size)]

    def tokenize(self, text: str, *, parse_special: bool = False) -> list[int]:
        """The tokens of `text` alone, with no BOS or EOS added."""
        is_bpe = self._api.llama_vocab_type(self._pointer) == VOCAB_BPE
        parts = _split_long_runs(text) if is_bpe else [text]
        tokens: list[int] = []
        for part in parts:
            for piece in self._split_before_special_tokens(part, parse_special):
                for chunk in self._tokenize(piece, parse_special):
                    tokens += chunk
        return tokens

    def piece(self, token: int, *, special: bool = False) -> bytes:
        """A token's bytes. Control tokens have none unless `special` is set."""
        self._model.pointer  # noqa: B018 - a cached piece must not hide use after close
        if (token, special) not in self._pieces:
            self.check_token(token)
            read = self._api.llama_token_to_piece
            size = -read(self._pointer, token, None, 0, 0, special)
            buffer = ctypes.create_string_buffer(size)
            read(self._pointer, token, buffer, size, 0, special)
            self._pieces[token, special] = buffer.raw
        return self._pieces[token, special]

    def text(self, token: int) -> str:
        """A token for display: control tokens by name, and U+FFFD for a partial character."""
        return self.piece(token, special=True).decode(errors="replace")

    def check_token(self, token: int) -> None:
        if not 0 <= token < self._size:
            raise ValueError(f"token id {token} is outside the vocabulary (0 to {self._size - 1})")

    @cached_property
    def _all_pieces(self) -> list[bytes]:
        return [self.piece(token) for token in range(self._size)]

    @property
    def _pointer(self) -> int:
        return int(self._api.llama_model_get_vocab(self._model.pointer))

    def _split_before_special_tokens(self, text: str, parse_special: bool) -> Iterator[str]:
        """Splits long text at special tokens, since libllama is quadratic in their number."""
        start = 0
        for place in range(_PART_CHARACTERS, len(text), _PART_CHARACTERS):
            pattern = self._special_patterns[parse_special]
            if found := pattern.search(text, place, place + _PART_CHARACTERS):
                yield text[start : found.start()]
                start = found.start()
        yield text[start:]

    @cached_property
    def _special_patterns(self) -> dict[bool, re.Pattern[str]]:
        """Keyed by `parse_special`. Never matches inside whitespace that a token could strip."""
        pointer, attributes = self._pointer, self._api.llama_vocab_get_attr
        kinds = [attributes(pointer, token) for token in range(self._size)]

        def pattern(mask: int) -> re.Pattern[str]:
            texts = {self.text(t): kind for t, kind in enumerate(kinds) if kind & mask}
            alternatives = (
                (r"(?<!\s)" if kind & ATTR_LSTRIP or text[0].isspace() else "") + re.escape(text)
                for text, kind in texts.items()
                if text
            )
            return re.compile("|".join(alternatives) or "(?!)")

        return {
            False: pattern(ATTR_USER_DEFINED),
            True: pattern(ATTR_USER_DEFINED | ATTR_CONTROL | ATTR_UNKNOWN),
        }

    def _tokenize(self, text: str, parse_special: bool) -> Iterator[list[int]]:
        """Yields the tokens in slices, since copying millions at once would hold the GIL."""
        try:
            data = text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the text is not valid Unicode: it holds the lone surrogate "
                f"U+{ord(text[error.start]):04X}"
            ) from None
        if len(data) > _MAX_TEXT_BYTES:
            raise ValueError(f"cannot tokenize {len(data)} bytes; the limit is {_MAX_TEXT_BYTES}")
        capacity = len(data) + 1
        while True:
            tokens = (ctypes.c_int32 * capacity)()
            count = self._api.llama_tokenize(
                self._pointer, data, len(data), tokens, capacity, False, parse_special
            )
            if count >= 0:
                for start in range(0, count, _COPIED_TOKENS):
                    yield tokens[start : min(count, start + _COPIED_TOKENS)]
                return
            capacity = -count


def _split_long_runs(text: str) -> Iterator[str]:
    """Cuts runs of thousands of spaces or non-spaces.

    Several of libllama's BPE pre-tokenizers use std::regex, which recurses once per character
    of a match and overflows the stack.
    """
    start = 0
    for run in _long_runs(text):
        for cut in range(run.start() + _MAX_RUN, run.end(), _MAX_RUN):
            # Control tokens open with a bracket, and must stay whole.
            bracket = max(text.rfind(opener, cut - 64, cut) for opener in "<[")
            end = bracket if bracket >= 0 else cut
            yield text[start:end]
            start = end
    yield text[start:]


def _long_runs(text: str) -> Iterator[re.Match[str]]:
    """Scans in chunks, since one search through megabytes would hold the GIL."""
    for start in range(0, len(text), _SCANNED_CHARACTERS):
        for found in _LONG_RUN.finditer(text, start, start + _SCANNED_CHARACTERS + _MAX_RUN - 1):
            yield _LONG_RUN.match(text, found.start()) or found  # The run may outlast the chunk.


def _optional(token: int) -> int | None:
    return None if token == NO_TOKEN else token
