"""Chooses a prompt's layout, puts the instructions and the memory in it, and tokenizes it."""

from dataclasses import replace
from typing import NamedTuple

from entropy_sampler.chat.renderer import ChatRenderer
from entropy_sampler.chat.replies import Reply
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import PromptError
from entropy_sampler.prompt import manuscript, truncation
from entropy_sampler.prompt.infill import tokenize_infill
from entropy_sampler.prompt.inputs import ChatPrompt, Prompt, RawPrompt
from entropy_sampler.prompt.layout import PromptLayout
from entropy_sampler.prompt.memory import Memory
from entropy_sampler.prompt.tokenizer import PromptTokenizer

SUFFIX_CHARACTERS = 512
_MIN_PASSAGE_TOKENS = 128  # A chat model often takes a manuscript for a reply that is finished.


class EncodedPrompt(NamedTuple):
    tokens: list[int]
    layout: PromptLayout


class PromptBuilder:
    def __init__(self, tokenizer: PromptTokenizer, chat: ChatRenderer) -> None:
        self.tokenizer = tokenizer
        self.chat = chat
        self.limit = tokenizer.limit

    def lay_out(
        self, prompt: Prompt, settings: Settings, instruction: str, memory: Memory
    ) -> EncodedPrompt:
        may_truncate = settings.context_shift and not prompt.is_scored
        system = manuscript.paragraphs(memory.notes, settings.style)
        if isinstance(prompt, ChatPrompt):
            told = manuscript.with_instruction(prompt, instruction, memory.reminder)
            return self.tokenize_chat(told, replace(settings, style=system), may_truncate)
        if (text := self.text_of(prompt)) is None or not (text or memory.notes or settings.rewrite):
            return self.tokenize_raw(prompt, may_truncate)
        if self.uses_fim(prompt):
            text = manuscript.with_reminder(text, memory.reminder)
            prefix = f"{memory.notes}\n\n{text}" if memory.notes else text
            return self.tokenize_raw(replace(prompt, pieces=[prefix]), may_truncate)
        is_instructed = bool(settings.style or instruction or memory.may_remind)
        if not (is_instructed or memory.notes):
            return self.tokenize_raw(prompt, may_truncate)
        text = _after_files(prompt, text)
        ending = manuscript.paragraphs(memory.reminder, instruction)
        if self.chat.source and (formatted := self.in_formatted_chat(text, system, ending)):
            tokens, layout = self.tokenize_raw(RawPrompt([formatted]), may_truncate)
            return EncodedPrompt(tokens, replace(layout, has_instructions=True))
        if self.chat.source and is_instructed:
            chat = manuscript.as_chat(text, instruction, memory.reminder, bool(settings.rewrite))
            tokens, layout = self._tokenize_manuscript(chat, system, may_truncate)
            is_open_ended = not (prompt.suffix or settings.rewrite or settings.has_grammar)
            least = _MIN_PASSAGE_TOKENS if is_open_ended else 0
            return EncodedPrompt(tokens, replace(layout, min_tokens=least))
        epigraph = settings.rewrite or prompt.suffix[:SUFFIX_CHARACTERS]
        text = manuscript.with_reminder(text, memory.reminder)
        return self._tokenize_after_header(text, memory.notes, epigraph, settings, may_truncate)

    def tokenize_chat(
        self, prompt: ChatPrompt, settings: Settings, may_truncate: bool
    ) -> EncodedPrompt:
        text, reply = self.chat.render(prompt.messages, prompt.options, settings.style)
        tokens, skipped = self._tokenize_rendered(text, may_truncate)
        layout = PromptLayout(is_chat=True, reply=_under_grammar(reply, settings), dropped=skipped)
        if may_truncate:
            opening, turn_break = truncation.find_turns(self.chat, prompt, settings.style, text)
            shared = self._shared_tokens(opening, tokens)
            turn_break = turn_break or truncation.end_of_turn(self.tokenizer.vocab)
            layout = replace(layout, opening=shared, turn_break=turn_break)
        return EncodedPrompt(tokens, layout)

    def text_of(self, prompt: RawPrompt) -> str | None:
        """The prompt's text, or None if it has to stay as it is."""
        text = prompt.pieces[0] if len(prompt.pieces) == 1 and not prompt.is_scored else None
        return text if isinstance(text, str) else None

    def uses_fim(self, prompt: RawPrompt) -> bool:
        is_gap = bool(prompt.suffix) or prompt.files is not None
        return is_gap and self.tokenizer.vocab.fim_tokens is not None and not prompt.is_scored

    def can_rewrite(self, prompt: Prompt) -> bool:
        """Whether the model can be told to rewrite a passage after this prompt."""
        if isinstance(prompt, ChatPrompt):
            return True
        is_infill = self.uses_fim(replace(prompt, suffix=""))
        return bool(self.chat.source) and self.text_of(prompt) is not None and not is_infill

    def in_formatted_chat(self, text: str, style: str, instruction: str) -> str | None:
        parts = self.tokenizer.split_at_control_tokens(text)
        return manuscript.in_formatted_chat(parts, style, instruction)

    def _tokenize_manuscript(
        self, chat: ChatPrompt, system: str, may_truncate: bool
    ) -> EncodedPrompt:
        """The completion is that of a raw prompt: it has no reasoning, and no turns to cut at."""
        rendered = self.chat.render(chat.messages, chat.options, system).text
        tokens, skipped = self._tokenize_rendered(rendered, may_truncate)
        # The later turns stay, since some templates put the system prompt in the last.
        roles = ["assistant", *(message["role"] for message in chat.messages[2:])]
        request = replace(chat, messages=chat.messages[:1])
        opening, _ = truncation.probe_turns(self.chat, request, roles, system)
        header = self._shared_tokens(opening, tokens)
        layout = PromptLayout(opening=header, header=header, dropped=skipped, has_instructions=True)
        return EncodedPrompt(tokens, layout)

    def _tokenize_after_header(
        self, text: str, notes: str, suffix: str, settings: Settings, may_truncate: bool
    ) -> EncodedPrompt:
        """A base model takes no instructions, but it can be shown notes and the suffix."""
        bos = self.tokenizer.with_one_bos([])
        tokens, layout = EncodedPrompt(bos, PromptLayout())
        if text:
            tokens, layout = self.tokenize_raw(RawPrompt([text]), may_truncate)
        room = self.limit // 8
        if not may_truncate or settings.n_keep == -1:  # Most of what is left is for the completion.
            room = min(room, (self.limit - len(tokens)) // 4)
        shown = self.tokenizer.tokenize(manuscript.as_epigraph(suffix))
        while len(shown) > room and suffix:
            suffix = suffix[: len(suffix) // 2]
            shown = self.tokenizer.tokenize(manuscript.as_epigraph(suffix))
        if not (shown := self.tokenizer.tokenize(notes and f"{notes}\n\n") + shown):
            return EncodedPrompt(tokens, layout)
        header = len(bos) + len(shown)
        layout = replace(layout, opening=header, header=header)
        return EncodedPrompt([*bos, *shown, *tokens[len(bos) :]], layout)

    def _tokenize_rendered(self, text: str, may_truncate: bool) -> tuple[list[int], int]:
        tokenizer = self.tokenizer
        tokens, skipped = tokenizer.tokenize_long(text, tokenizer.tokenize_rendered, may_truncate)
        return tokenizer.with_one_bos(tokens), skipped

    def _shared_tokens(self, opening: str, tokens: list[int]) -> int:
        """How many of `tokens` are those of `opening`, the start of their rendered text."""
        tokenizer = self.tokenizer
        start = tokenizer.with_one_bos(tokenizer.tokenize_rendered(opening[: self.limit * 32]))
        pairs = enumerate(zip(start, tokens, strict=False))
        return next((at for at, (one, other) in pairs if one != other), len(start))

    def tokenize_raw(self, prompt: RawPrompt, may_truncate: bool) -> EncodedPrompt:
        tokenizer, pieces = self.tokenizer, prompt.pieces
        turn_break = truncation.end_of_turn(tokenizer.vocab) if may_truncate else b""
        layout = PromptLayout(turn_break=turn_break)
        if len(pieces) != 1 or not isinstance(text := pieces[0], str):
            return EncodedPrompt(tokenizer.tokenize_pieces(pieces), layout)
        if self.uses_fim(prompt):
            return EncodedPrompt(*tokenize_infill(tokenizer, text, prompt, may_truncate))
        if not (text := _after_files(prompt, text)):
            raise PromptError("the prompt is empty. Give some text to continue.")
        tokens, skipped = tokenizer.tokenize_long(text, tokenizer.tokenize_raw, may_truncate)
        return EncodedPrompt(tokenizer.with_one_bos(tokens), replace(layout, dropped=skipped))


def _after_files(prompt: RawPrompt, text: str) -> str:
    return "".join(f"{other}\n\n" for _, other in prompt.files or ()) + text


def _under_grammar(reply: Reply, settings: Settings) -> Reply:
    """Applies the grammar from the first token, if it covers the reasoning too."""
    tags = reply.reasoning
    if not (settings.has_grammar or reply.must_call):
        return reply
    if tags and settings.plain_reasoning and tags.closing not in settings.grammar:
        return reply
    has_header = tags and tags.answer_header and reply.starts_in == "start"
    return replace(reply, starts_in="header" if has_header else "answer", is_constrained=True)
