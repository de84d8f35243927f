"""Fits a prompt to the engine: it cuts one that is too long, heals its end, and adds a suffix."""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from entropy_sampler.errors import PromptError, PromptTooLongError
from entropy_sampler.settings import Settings
from entropy_sampler.text.breaks import next_break
from entropy_sampler.text.chats import ChatOptions, with_system_text
from entropy_sampler.text.framing import LEAST_ROOM, Framing
from entropy_sampler.text.healing import Healing, heal
from entropy_sampler.text.mending import Message
from entropy_sampler.text.prompt_files import Prompt
from entropy_sampler.text.prompts import (
    USUAL_CHAT,
    PromptEncoder,
    check_messages,
    check_prompt_tokens,
)
from entropy_sampler.text.replies import Reply
from entropy_sampler.text.sentences import needs_space_before

_LEAST_SPAN_CHARACTERS = 16_384
_CHARACTERS_PER_TOKEN = 8  # About twice what prose has.
_SAMPLES, _SAMPLE_CHARACTERS = 16, 1024
_JOINED_CHARACTERS = 512
_NEGATIVE_CONTEXT_TOKENS = 128
_MARKS = ("\ufdd3", "\ufdd4", "\ufdd5")  # Noncharacters, to find messages in a template's text.


class Fitted(NamedTuple):
    tokens: list[int]
    framing: Framing


class PromptFitter:
    """A prompt that `is_scored` is left as it was sent. `suffix` follows the text to write."""

    def __init__(
        self, encoder: PromptEncoder, settings: Settings, suffix: str = "", is_scored: bool = False
    ) -> None:
        self._encoder = encoder
        self._vocab = encoder.vocab
        self._settings = settings
        self._suffix = suffix
        self._is_scored = is_scored
        self._may_cut = settings.context_shift and not is_scored
        encoder.tokenize(suffix[:_JOINED_CHARACTERS], parse_special=False)  # It must be Unicode.
        end_of_turn = b"|".join(
            re.escape(piece)
            for token in (self._vocab.end_tokens if self._may_cut else ())
            if (piece := self._vocab.piece(token, special=True))
        )
        self._framing = Framing(
            turn_break=end_of_turn and b"(?:" + end_of_turn + rb")\s*",
            suffix=suffix[:_JOINED_CHARACTERS],
            is_before_word=needs_space_before(suffix[:_JOINED_CHARACTERS]),
        )

    def raw(self, pieces: Sequence[str | int]) -> Fitted:
        """Text, token ids or both, to be continued as they are."""
        if self._suffix and len(pieces) == 1 and isinstance(pieces[0], str):
            return self.infill(pieces[0])
        return self._continued(pieces)

    def chat(self, messages: Sequence[Message], chat: ChatOptions = USUAL_CHAT) -> Fitted:
        encoder = self._encoder
        if self._settings.style:
            check_messages(messages)
            messages = with_system_text(messages, self._settings.style)
        rendered, reply = encoder.render_chat(messages, chat)
        negative = self._negative_chat(messages, chat)
        reply = self._under_grammar(reply)
        framing = replace(self._framing, is_chat=True, negative=negative, reply=reply)
        if not self._may_cut:
            return self._fit(encoder.encode_rendered(rendered), framing)
        tokens, unread = self._tokenize_ends(rendered, encoder.tokenize_rendered)
        tokens = encoder.with_one_bos(tokens)
        opening, turn_break = self._chat_layout(messages, rendered, chat)
        opening_tokens = encoder.with_one_bos(encoder.tokenize_rendered(opening))
        pairs = enumerate(zip(opening_tokens, tokens, strict=False))
        shared = next((at for at, (one, other) in pairs if one != other), len(opening_tokens))
        turn_break = turn_break or self._framing.turn_break
        framing = replace(framing, opening=shared, turn_break=turn_break, dropped=unread)
        return self._fit(tokens, framing)

    def listed(self, prompt: Prompt) -> Fitted:
        """A prompt from a file."""
        if prompt.raw or self._encoder.template_source is None:
            return self.raw([prompt.text])
        return self.chat([{"role": "user", "content": prompt.text}])

    def infill(self, prefix: str, files: Sequence[tuple[str, str]] = ()) -> Fitted:
        """The text between `prefix` and the suffix. `files` has other texts, each with a name."""
        fim, quarter = self._vocab.fim_tokens, self._encoder.limit // 4
        if fim is None or self._is_scored:
            return self._continued(["".join(f"{text}\n\n" for _, text in files) + prefix])
        if self._settings.has_negative:
            raise PromptError(
                "this model fills a gap by its own tokens, which leave no place for a negative "
                "prompt. Drop that, or the suffix."
            )
        opening = [*self._file_tokens(files, quarter), fim.prefix]
        opening = self._encoder.with_one_bos(opening)
        after = self._plain(self._suffix[: quarter * _CHARACTERS_PER_TOKEN])[:quarter]
        if not self._may_cut:
            self._encoder.refuse_hopeless(prefix)
        before, unread = self._tokenize_ends(prefix, self._plain)
        tokens = [*opening, *before, fim.suffix, *after, fim.middle]
        framing = replace(self._framing, suffix="", turn_break=b"")
        return self._cut(tokens, replace(framing, opening=len(opening), dropped=unread))

    def _continued(self, pieces: Sequence[str | int]) -> Fitted:
        encoder = self._encoder
        if not (self._may_cut and len(pieces) == 1 and isinstance(pieces[0], str) and pieces[0]):
            tokens = encoder.encode_pieces(pieces)
            return self._fit(tokens, self._framing, ends_in_text=isinstance(pieces[-1], str))
        tokens, unread = self._tokenize_ends(pieces[0], encoder.tokenize_raw)
        return self._fit(encoder.with_one_bos(tokens), replace(self._framing, dropped=unread))

    def _fit(self, tokens: list[int], framing: Framing, *, ends_in_text: bool = True) -> Fitted:
        check_prompt_tokens(tokens, self._vocab)
        tokens, healing = self._heal(tokens, framing, ends_in_text)
        if healing.text and framing.negative:
            negative, _ = self._heal(list(framing.negative), framing, ends_in_text)
            framing = replace(framing, negative=tuple(negative))
        if self._settings.has_negative and not framing.negative:
            opening = self._plain(f"{self._settings.negative_prompt}\n\n")
            ending = tokens[-min(_NEGATIVE_CONTEXT_TOKENS, self._encoder.limit // 8 + 1) :]
            ending = [token for token in ending if token != self._vocab.bos]
            framing = replace(framing, negative=self._checked_negative(opening + ending))
        return self._cut(tokens, replace(framing, healing=healing))

    def _under_grammar(self, reply: Reply) -> Reply:
        """A grammar starts at the first token if it is meant for the reasoning too."""
        settings, tags = self._settings, reply.reasoning
        if not (settings.grammar or settings.json_schema or reply.must_call):
            return reply
        if tags and settings.plain_reasoning and tags.closing not in settings.grammar:
            return reply
        has_header = tags and tags.answer_header and reply.starts_in == "start"
        return replace(reply, starts_in="header" if has_header else "answer", is_constrained=True)

    def _negative_chat(self, messages: Sequence[Message], chat: ChatOptions) -> tuple[int, ...]:
        """The ends of the last turn's messages, under the negative prompt as the system prompt."""
        if not self._settings.has_negative:
            return ()
        last = messages[-2 if messages[-1]["role"] == "assistant" else -1 :]
        most = min(_NEGATIVE_CONTEXT_TOKENS * 4, self._encoder.limit // 8 + 1)
        turn = [{**m, "content": m["content"][-most:]} for m in last if m["role"] != "system"]
        system = {"role": "system", "content": self._settings.negative_prompt}
        rendered = self._encoder.render_chat([system, *turn], replace(chat, tools=None)).text
        return self._checked_negative(self._encoder.tokenize_rendered(rendered))

    def _checked_negative(self, tokens: list[int]) -> tuple[int, ...]:
        if len(tokens) > (most := self._encoder.limit // 2):
            raise PromptError(
                f"the negative prompt comes to {len(tokens)} tokens, and may take half of the "
                f"context, which is {most}. Shorten it, or raise --ctx-size."
            )
        return tuple(self._encoder.with_one_bos(tokens))

    def _heal(
        self, tokens: list[int], framing: Framing, ends_in_text: bool
    ) -> tuple[list[int], Healing]:
        settings, mode = self._settings, self._settings.token_healing
        # Whoever sends or favours token ids has chosen them, and gets healing only on request.
        has_chosen = not ends_in_text or max(settings.logit_bias.values(), default=0) > 0
        is_wanted = mode == "any" or (mode == "space" and not has_chosen)
        if not is_wanted or self._is_scored or settings.max_tokens == 0:
            return tokens, Healing()
        if mode == "any" and not (settings.grammar or settings.json_schema):
            return heal(tokens, self._vocab, "any")
        # The line break that ends a template's header is where the model was trained to start.
        ends_in_header = framing.is_chat and not framing.reply.has_begun
        kept, healing = heal(tokens, self._vocab, "space" if ends_in_header else "whitespace")
        needed = {*tokens[len(kept) :], *(token for _, token in healing.partial_tokens)}
        # A bias against line breaks is meant for the text, and would bar the prompt's own.
        return (
            heal(tokens, self._vocab, "space")
            if needed & settings.logit_bias.keys()
            else (kept, healing)
        )

    def _cut(self, tokens: list[int], framing: Framing) -> Fitted:
        limit = self._encoder.limit
        if len(tokens) <= limit:
            return Fitted(tokens, framing)
        length = len(tokens) + framing.dropped
        if self._is_scored:
            cure = "A prompt that is scored is never cut. Shorten it, or raise --ctx-size."
            raise PromptTooLongError(length, limit, cure)
        if not self._may_cut:
            raise PromptTooLongError(length, limit)
        keep = framing.kept(self._settings, length, self._vocab)
        if (room := limit - keep) < LEAST_ROOM:
            cure = (
                f"It cannot be cut, because its first {keep} tokens have to stay. "
                "Give a lower --keep (n_keep in a request), or raise --ctx-size."
            )
            raise PromptTooLongError(length, limit, cure)
        # The cut moves in steps, so that a prompt which has grown a little still finds its cache.
        step, excess = room // 4, len(tokens) - limit + room // 16
        first = keep + math.ceil(excess / step) * step
        stop = next_break(tokens, range(first, first + room // 6), self._vocab, framing.turn_break)
        dropped = framing.dropped + stop - keep
        return Fitted(tokens[:keep] + tokens[stop:], replace(framing, dropped=dropped))

    def _tokenize_ends(
        self, text: str, tokenize: Callable[[str], list[int]]
    ) -> tuple[list[int], int]:
        """The tokens of a text, less a middle that is sure to be cut, and about how many that has.

        Tokenizing a whole novel takes seconds, which is longer than reading the part that fits.
        """
        limit = self._encoder.limit
        span = max(_LEAST_SPAN_CHARACTERS, limit * _CHARACTERS_PER_TOKEN)
        while len(text) > 4 * span:
            tail_from = (len(text) // span - 1) * span  # It moves in steps too.
            head, tail = tokenize(text[:span]), tokenize(text[tail_from:])
            if min(len(head), len(tail)) > limit + LEAST_ROOM:
                starts = range(span, tail_from, (tail_from - span) // _SAMPLES)
                sample = "".join(text[at : at + _SAMPLE_CHARACTERS] for at in starts)
                return head + tail, len(tokenize(sample)) * (tail_from - span) // len(sample)
            span *= 2
        return tokenize(text), 0

    def _chat_layout(
        self, messages: Sequence[Message], rendered: str, chat: ChatOptions
    ) -> tuple[str, bytes]:
        """The text before the first turn's own words, and the pattern of a break between turns.

        Templates do not say where their turns begin, so a short marked chat is rendered to see.
        """
        count = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
        roles = ("user", "assistant", "user")
        marked = [{"role": r, "content": mark} for r, mark in zip(roles, _MARKS, strict=True)]
        try:
            probe = self._encoder.render_chat([*messages[:count], *marked], chat).text
        except PromptError:
            return "", b""
        header = probe.partition(_MARKS[0])[0]
        opening = os.path.commonprefix([header, rendered])  # noqa: RUF071 - these are not paths
        between = probe.partition(_MARKS[1])[2].partition(_MARKS[2])[0].rstrip(" ")
        # What the opening lacks of a turn's header has to stay with the turn.
        lacking = header[len(opening) :].rstrip(" ")
        before = re.escape(between.removesuffix(lacking).encode())
        ahead = re.escape(lacking.encode()) if between.endswith(lacking) else b""
        return opening[: self._encoder.limit * 32], before and before + b"(?=" + ahead + b")"

    def _file_tokens(self, files: Sequence[tuple[str, str]], most: int) -> list[int]:
        """The last `most` tokens of the other texts, laid out as code models were trained."""
        fim = self._vocab.fim_tokens
        assert fim is not None

        def heading(name: str) -> list[int]:
            if fim.file_separator is None:
                return self._plain("\n\n")
            return [fim.file_separator, *self._plain(f"{name[-256:]}\n")]

        tokens = heading("current") if files else []
        for name, text in reversed(files):
            if len(tokens) >= most:
                break
            tokens[:0] = heading(name) + self._plain(text[-most * _CHARACTERS_PER_TOKEN :])
        if tokens and fim.repository is not None:
            tokens[:0] = [fim.repository, *self._plain("project\n")]
        return tokens[max(0, len(tokens) - most) :]

    def _plain(self, text: str) -> list[int]:
        return self._encoder.tokenize(text, parse_special=False)
