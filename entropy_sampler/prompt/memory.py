"""Chooses what the model is given of a long text: a window, notes, and recalled passages.

What seldom changes goes at the prompt's start, and the rest near its end, so that the next request
finds most of its prompt in the prefix cache. For the same reason the window moves in long steps.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import PromptError
from entropy_sampler.prompt.tokenizer import MAX_CHARACTERS_PER_TOKEN, PromptTokenizer
from entropy_sampler.text.notes import ALWAYS, IN_CHAT, Note, fold, parse_notes
from entropy_sampler.text.sentences import BETWEEN_SENTENCES

# Shares of the context. Recalled passages are prefilled for every request, so they get little.
_RECALL_SHARE = 1 / 14
_KEYED_NOTES_SHARE = 1 / 4
_MIN_WINDOW_SHARE = 1 / 8
_STEP_SHARE = 0.45
_TOKENS_PER_MESSAGE = 8
_SAMPLE_CHARACTERS = 2000
_MAX_KEYS = 10_000
_RECALLED = "These passages are from much earlier. Keep to their facts, and do not repeat them:"


@dataclass(frozen=True, slots=True)
class Memory:
    start: int = 0
    """Where the window starts: at a character of a text, or at a message of a chat."""
    cut: tuple[int, int] | None = None
    """If a chat's last turn is itself too long: a message, and the characters that it loses."""
    dropped: int = 0
    """About how many tokens come before the window."""
    notes: str = ""
    """For the start of the prompt."""
    reminder: str = ""
    """For near its end: the notes that were named lately, and the recalled passages."""
    may_remind: bool = False
    """Whether the next request may have a reminder, so that the layout must have a place for it."""
    notes_left_out: int = 0
    """How many notes were named, and found no room."""


@dataclass(frozen=True, slots=True)
class MemoryBuilder:
    tokenizer: PromptTokenizer
    settings: Settings
    overhead: int
    """The tokens that the prompt has besides the text and the memory."""

    def for_text(self, text: str, *, may_cut: bool) -> Memory:
        return self._build(text, None, may_cut)

    def for_chat(self, contents: Sequence[str], turns: Sequence[int]) -> Memory:
        """`turns` are the indices of the messages at which the window may start."""
        # The padding stands for what a template puts around a message.
        padded = [content + " \n" * _TOKENS_PER_MESSAGE for content in contents]
        offsets = [0, *accumulate(map(len, padded))]
        memory = self._build("".join(padded), {offsets[turn]: turn for turn in [0, *turns]}, True)
        if memory.cut is None:
            return memory
        index = bisect_right(offsets, start := offsets[memory.start] + memory.cut[1]) - 1
        return replace(memory, cut=(index, start - offsets[index]))

    def _build(self, text: str, turns: dict[int, int] | None, may_cut: bool) -> Memory:
        settings, limit = self.settings, self.tokenizer.limit
        always, keyed = _split_notes(settings.notes, is_chat=turns is not None)
        if (always_tokens := self._count("\n\n".join(always))) > limit // 2:
            raise PromptError(
                f"the notes that always apply come to over {limit // 2} tokens, which is half of "
                "the context. Shorten them, give them keys, or raise --ctx-size."
            )
        for_recall = int(limit * _RECALL_SHARE) if settings.recall else 0
        for_reply = limit // 4 if settings.max_tokens < 0 else min(settings.max_tokens, limit // 4)
        room = limit - self.overhead - always_tokens
        spare = max(0, room - for_recall - int(limit * _MIN_WINDOW_SHARE))
        for_reply = min(for_reply, spare)
        for_notes = min(int(limit * _KEYED_NOTES_SHARE), spare - for_reply)
        for_notes = min(for_notes, self._count(_joined(keyed)) + 2 * len(keyed))
        room -= for_notes + for_reply
        step = self._step(text, room - for_recall)
        start = 0
        may_cut &= (settings.recall or settings.context_shift) and settings.n_keep != -1
        if may_cut and spare and self._count(text) > room:
            start = self._window_start(text, room - for_recall, step, turns)

        window = text[start:][-limit * MAX_CHARACTERS_PER_TOKEN :]
        named = _named(keyed, f"{window} {settings.rewrite} {settings.direction}")
        chosen = [named[index] for index in self._fitting([n.text for n in named], for_notes)]
        settled = set(_named(chosen, window[:step]))
        recalled = self._recalled(text[:start], window, for_recall) if start and for_recall else ""
        lately = [note for note in reversed(chosen) if note not in settled]
        sample = text[:_SAMPLE_CHARACTERS]
        turn = max((at for at in turns or () if at <= start), default=0)
        return Memory(
            start=turns[turn] if turns else start,
            cut=(0, start - turn) if turns and start > turn else None,
            dropped=start and max(1, start * self._count(sample) // len(sample)),
            notes="\n\n".join([*always, *(note.text for note in keyed if note in settled)]),
            reminder=f"{_joined(lately)}\n\n{recalled}".strip(),
            may_remind=bool(keyed or (start and for_recall)),
            notes_left_out=len(named) - len(chosen),
        )

    def _step(self, text: str, room: int) -> int:
        """In characters. It must not follow small changes in `room`, or the text's growth."""
        tokens = self.tokenizer.limit * _STEP_SHARE
        while tokens > max(1, 0.6 * room):
            tokens /= 2
        sample = text[:_SAMPLE_CHARACTERS]
        return max(1, int(tokens * len(sample) / max(1, len(self.tokenizer.tokenize(sample)))))

    def _window_start(self, text: str, room: int, step: int, turns: dict[int, int] | None) -> int:
        starts = list(turns or ())
        last_turn_fits = bool(starts) and self._count(text[starts[-1] :]) <= room

        def start_at(steps: int) -> int:
            if starts and (steps * step <= starts[-1] or last_turn_fits):
                return starts[min(bisect_left(starts, steps * step), len(starts) - 1)]
            at, stop = steps * step, min(steps * step + step // 6, len(text) - 1)
            if (paragraph := text.find("\n", at, stop)) >= 0:
                at = paragraph
            found = BETWEEN_SENTENCES.search(text, at, stop)
            return found.end() if found else text.find(" ", at, stop) + 1 or at

        def fits(steps: int) -> bool:
            return self._count(text[start_at(steps) :]) <= room

        return start_at(bisect_left(range((len(text) - 1) // step), True, key=fits))

    def _recalled(self, earlier: str, window: str, room: int) -> str:
        from entropy_sampler.prompt.recall import search

        scene = f"{window.rstrip()} {self.settings.rewrite}"
        found = search(earlier, scene, self.settings.direction)
        text, last, room = "", -2, room - self._count(_RECALLED)
        for number, passage in sorted(found[i] for i in self._fitting([p for _, p in found], room)):
            text += (" " if number == last + 1 else "\n\n") + passage
            last = number
        return text and _RECALLED + text

    def _fitting(self, texts: Sequence[str], room: int) -> list[int]:
        """The indices of the texts that fit, when they are taken in order."""
        kept = []
        for index, text in enumerate(texts):
            if (size := self._count(text) + 1) <= room:
                kept.append(index)
                room -= size
        return kept

    def _count(self, text: str) -> int:
        """Its tokens. A text that cannot fit the context is not read to its end."""
        limit = self.tokenizer.limit
        if len(text) > limit * MAX_CHARACTERS_PER_TOKEN:
            return limit + 1
        return len(self.tokenizer.tokenize(text))


def _split_notes(notes: str, *, is_chat: bool) -> tuple[list[str], list[Note]]:
    """The texts of the notes that always apply, and the other notes."""
    parsed = list(dict.fromkeys(parse_notes(notes)))
    if (count := sum(len(note.keys) for note in parsed)) > _MAX_KEYS:
        raise PromptError(f"the notes have {count:,} keys; the limit is {_MAX_KEYS:,}.")
    met = {ALWAYS, IN_CHAT} if is_chat else {ALWAYS}
    always = [note.text for note in parsed if met.intersection(note.keys)]
    return always, [note for note in parsed if met.isdisjoint(note.keys)]


def _named(notes: Sequence[Note], text: str) -> list[Note]:
    """Those that the text names, the latest first."""
    folded = fold(text) if notes else ""
    mentions = {note: note.last_mention(folded) for note in notes}
    return sorted((n for n in notes if mentions[n] >= 0), key=mentions.__getitem__, reverse=True)


def _joined(notes: Sequence[Note]) -> str:
    return "\n\n".join(note.text for note in notes)
