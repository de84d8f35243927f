"""Truncates a prompt that is too long. Its start is kept, and the oldest of the rest is dropped."""

import bisect
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from entropy_sampler.chat.renderer import ChatRenderer
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import PromptError, PromptTooLongError
from entropy_sampler.prompt.breaks import next_break
from entropy_sampler.prompt.inputs import ChatPrompt
from entropy_sampler.prompt.layout import MIN_SHIFT_ROOM, PromptLayout
from entropy_sampler.prompt.tokenizer import PromptTokenizer
from llama_capi import Vocab

_MARKS = ("\ufdd3", "\ufdd4", "\ufdd5")  # Noncharacters, to find messages in a template's text.


def truncate(
    tokens: list[int],
    layout: PromptLayout,
    settings: Settings,
    tokenizer: PromptTokenizer,
    is_scored: bool,
) -> list[int]:
    """The tokens that are kept. Without `context_shift`, a prompt that is too long raises."""
    limit, vocab, length = tokenizer.limit, tokenizer.vocab, len(tokens) + layout.dropped
    if len(tokens) <= limit:
        return tokens
    if is_scored:
        advice = "A prompt that is scored is never cut. Shorten it, or raise --ctx-size."
        raise PromptTooLongError(length, limit, advice)
    if not settings.context_shift:
        raise PromptTooLongError(length, limit)
    keep = layout.kept_tokens(settings, length, vocab.adds_bos)
    if (room := limit - keep) < MIN_SHIFT_ROOM:
        advice = (
            f"It cannot be truncated, because its first {keep} tokens must be kept. "
            "Give a lower --keep (n_keep in a request), or raise --ctx-size."
        )
        raise PromptTooLongError(length, limit, advice)
    # The cut moves in steps, so that a slightly longer prompt still hits the prefix cache.
    step, excess = room // 4, len(tokens) - limit + room // 16
    first = keep + math.ceil(excess / step) * step
    stop = next_break(tokens, range(first, first + room // 6), vocab, layout.turn_break)
    return tokens[:keep] + tokens[stop:]


def end_of_turn(vocab: Vocab) -> bytes:
    """A pattern for any end token. It marks the turns of a chat that the client formatted."""
    pieces = filter(None, (vocab.piece(token, special=True) for token in vocab.end_tokens))
    pattern = b"|".join(map(re.escape, pieces))
    return pattern and b"(?:" + pattern + rb")\s*"


def probe_turns(
    renderer: ChatRenderer, start: ChatPrompt, roles: Sequence[str], style: str
) -> tuple[str, str]:
    """Renders `start` and a marker for each role, and splits the text at the first marker.

    Templates do not say where their turns begin, so that is the only way to see.
    """
    marked = [{"role": role, "content": mark} for role, mark in zip(roles, _MARKS, strict=False)]
    probe = renderer.render([*start.messages, *marked], start.options, style).text
    header, _, rest = probe.partition(_MARKS[0])
    return header, rest


def find_turns(
    renderer: ChatRenderer, prompt: ChatPrompt, style: str, rendered: str
) -> tuple[str, bytes]:
    """The text before the first turn's content, and a pattern for the break between two turns."""
    system = replace(prompt, messages=prompt.system_messages)
    try:
        header, rest = probe_turns(renderer, system, ("user", "assistant", "user"), style)
    except PromptError:
        return "", b""
    opening = os.path.commonprefix([header, rendered])  # noqa: RUF071 - these are not paths
    between = rest.partition(_MARKS[1])[2].partition(_MARKS[2])[0].rstrip(" ")
    # The part of a turn's header that is not in the opening must stay with the turn.
    missing = header[len(opening) :].rstrip(" ")
    before = re.escape(between.removesuffix(missing).encode())
    ahead = re.escape(missing.encode()) if between.endswith(missing) else b""
    return opening, before and before + b"(?=" + ahead + b")"


def first_turn_to_keep(
    length_from: Callable[[int], int], first: int, last: int, *, limit: int, max_tokens: int
) -> int:
    """The oldest turn to keep, from `first` to `last`, so that a chat and its reply fit.

    `length_from(turn)` is the prompt's length from that turn on.
    """

    def length(turn: int) -> float:
        try:
            return length_from(turn)
        except PromptTooLongError:
            return math.inf

    first, reply = min(first, last), min(max_tokens if max_tokens >= 0 else limit, limit // 4)
    if length(first) <= limit - reply:
        return first
    # Any cut means prefilling the rest again, so cut deeply and seldom.
    return bisect.bisect_left(range(last), True, first, key=lambda turn: length(turn) <= limit // 2)
