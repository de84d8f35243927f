"""The loop guard, which detects a completion that has begun to repeat itself."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, pairwise

import regex

from entropy_sampler.text.vocabulary import Vocabulary, text_of
from entropy_sampler.text.word_history import WordHistory, plain_words
from entropy_sampler.text.words import continues_word

RUN_WORDS = 12
_WORDS_IN_A_CHARACTER = 0.25  # In Thai or Japanese, one name or ending can be 12 characters.
_SEARCHED_CHARACTERS = 32_768
_MAX_WANTED_REPEATS = 16
_STRICT_CHARACTERS = 100
_MAX_FAILURES = 7
_COOLDOWN_TOKENS = 256
_REQUEST_CHARACTERS = 1000
_LINE_BYTES = 80
_VERSE_BYTES = 2000
_LONGEST_VERSE_LINE = 120
_LONGEST_REFRAIN = 400
_QUOTATION = regex.compile(r"(?V1)(?<=[:[\p{Quotation_Mark}--['\u2019]]])[^\n]+")
_ASKS_FOR_REPEATS = re.compile(
    r" (refrains?|chorus\w*|repeat\w*|repetiti\w+|verbatim|word for word|cop(y|ies)|songs?|lyrics"
    r"|villanelle|pantoum|triolet|chant|litany|(\d+|three|four|five|six|seven|eight|nine|ten) times"
    r"|(each|every) (stanza|verse|line|paragraph|section)|same (line|sentence|words)) "
)
_CODE_OR_TABLE = re.compile(r"[{}=<>|\\\t\[\]]|\w[(_]\w|\w\(\)|(\d+\W+){6}|[;:]\n +\S")


@dataclass(eq=False)
class LoopGuard:
    """A run of `RUN_WORDS` words may occur once, and once more for each time the prompt has it.

    Code, tables, a refrain in verse, and what the prompt asks to be repeated may occur far more
    often. With `is_chat`, that includes a passage that the prompt quotes.
    """

    prompt: Sequence[int]
    vocab: Vocabulary
    reasoning_ends: tuple[bytes, ...] = ()
    is_chat: bool = field(default=False, kw_only=True)
    _broken_at: int | None = None
    _failures: int = 0
    _disabled_until: int = 0
    _answer_from: int = 0

    def review(self, history: WordHistory) -> tuple[int | None, bool]:
        """The offset from which the text's end is a repeat, if any, and whether to rewind to it."""
        if len(history) < self._disabled_until:
            return None, False
        is_tag = self.vocab.piece(history.tokens[-1], special=True) in self.reasoning_ends
        if is_tag or history.written.endswith(self.reasoning_ends):
            self._answer_from = len(history.words) - 1  # An answer may repeat its reasoning.
        words, start = history.words, None
        since = max(self._answer_from, len(words) - _SEARCHED_CHARACTERS)
        count = 0.0
        for offset in history.word_starts():
            if words.find(words[offset:], since, len(words) - 1) < 0:
                break
            start = offset
            count += _WORDS_IN_A_CHARACTER if history.is_unspaced(offset) else 1
            if count >= RUN_WORDS:
                return start, self._is_unwanted(history, start, since)
        return start, False

    def record_break(self, history: WordHistory, position: int) -> None:
        """Records that a loop was broken by rewinding to `position`."""
        offset = history.end_of_word_before(position)
        # Rewinding to the same word again means that the last break failed.
        has_failed = self._broken_at is not None and offset <= self._broken_at
        self._failures, self._broken_at = self._failures + 1 if has_failed else 0, offset
        if self._failures == _MAX_FAILURES:  # The masks seem to allow nothing else.
            self._disabled_until = position + _COOLDOWN_TOKENS

    def discouraged(self, history: WordHistory) -> set[int]:
        """For a while after a break, the tokens that followed the last two words earlier on.

        Without this, a model changes one word or adds a comma, and continues its loop.
        """
        words, starts = history.words, list(islice(history.word_starts(), 2))
        if self._broken_at is None or len(starts) < 2 or len(history) < self._disabled_until:
            return set()
        if not 0 <= len(words) - self._broken_at < _STRICT_CHARACTERS:
            return set()
        if history.is_unspaced(starts[0]):  # Two characters are too little to tell a repeat by.
            return set()
        context = re.compile(f"(?=({re.escape(words[starts[-1] :].rstrip())}) .)")
        found = context.finditer(words, max(0, len(words) - _SEARCHED_CHARACTERS))
        tokens = {history.tokens[history.position_of(each.end(1))] for each in found}
        ending = bytes(history.written[-4:])
        return {token for token in tokens if not continues_word(ending, self.vocab.piece(token))}

    def _is_unwanted(self, history: WordHistory, start: int, since: int) -> bool:
        run = history.words[start:]
        earlier = max(1, history.words.count(run, since) - 1)
        first = history.words.find(run, since)
        is_wanted = (
            self._is_asked_for
            or run in self._quoted_words
            or _is_refrain(history, start, since)
            or _CODE_OR_TABLE.search(history.text_around(first, first + len(run), _LINE_BYTES))
            or (self._prompt_text.count("```") + history.written.count(b"```")) % 2
        )
        return earlier > (_MAX_WANTED_REPEATS if is_wanted else self._prompt_words.count(run))

    @cached_property
    def _prompt_text(self) -> str:
        return text_of(self.vocab, self.prompt)

    @cached_property
    def _prompt_words(self) -> str:
        return plain_words(self._prompt_text)

    @cached_property
    def _is_asked_for(self) -> bool:
        return bool(_ASKS_FOR_REPEATS.search(self._prompt_words[-_REQUEST_CHARACTERS:]))

    @cached_property
    def _quoted_words(self) -> str:
        request = self._prompt_text[-_REQUEST_CHARACTERS:] if self.is_chat else ""
        return "|".join(map(plain_words, _QUOTATION.findall(request)))


def _is_refrain(history: WordHistory, start: int, since: int) -> bool:
    """Whether the repeat at `start` is a few lines of verse that come back between new ones.

    This uses only the layout of the lines, so it works in any language.
    """
    words, recent = history.words, history.written[-_VERSE_BYTES:].decode(errors="replace")
    lines = [line.strip() for line in recent.split("\n")]
    is_verse = sum(all(pair) for pair in pairwise(lines)) >= 2
    if not is_verse or sum(len(line) > _LONGEST_VERSE_LINE for line in lines) > len(lines) // 8:
        return False
    if words.find(words[-_LONGEST_REFRAIN:], since, len(words) - 1) >= 0:
        return False
    # A refrain may be sung twice in a row. A third time is a loop.
    previous = words.rfind(words[start:], since, len(words) - 1)
    return not words.endswith(words[previous:], 0, len(words) - (start - previous))
