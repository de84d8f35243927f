"""Turns a prompt into the tokens that the engine starts from, in one pass."""

from dataclasses import replace
from typing import NamedTuple

from entropy_sampler.chat.renderer import ChatRenderer
from entropy_sampler.chat.replies import Reply
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import PromptError
from entropy_sampler.prompt import manuscript, truncation
from entropy_sampler.prompt.healing import Healing, Scope, heal
from entropy_sampler.prompt.infill import tokenize_infill
from entropy_sampler.prompt.inputs import ChatPrompt, Prompt, RawPrompt
from entropy_sampler.prompt.layout import PromptLayout
from entropy_sampler.prompt.tokenizer import PromptTokenizer, check_prompt_tokens
from entropy_sampler.text.sentences import needs_space_before
from llama_capi import Model

_SUFFIX_CHARACTERS = 512
_NEGATIVE_CONTEXT_TOKENS = 128
_MIN_PASSAGE_TOKENS = 128  # A chat model often takes a manuscript for a reply that is finished.
_MARK = "\ufdd3"


class EncodedPrompt(NamedTuple):
    tokens: list[int]
    layout: PromptLayout


class PromptEncoder:
    """`limit` is the most tokens in a request.

    `chat_template` replaces the model's own: Jinja source, or the name of one of libllama's.
    """

    def __init__(
        self,
        model: Model,
        limit: int,
        chat_template: str | None = None,
        options: LoadOptions | None = None,
    ) -> None:
        self.limit = limit
        self.tokenizer = PromptTokenizer(model.vocab, limit)
        self.chat = ChatRenderer(model, chat_template, options, self.tokenizer.escape)

    def encode(self, prompt: Prompt, settings: Settings) -> EncodedPrompt:
        """Renders a chat, tokenizes, heals the end, adds the negative prompt, and truncates."""
        may_truncate = settings.context_shift and not prompt.is_scored
        suffix = prompt.suffix[:_SUFFIX_CHARACTERS]
        self.tokenizer.tokenize(suffix)  # Raises for invalid Unicode.
        instruction = manuscript.instruction_for(settings.direction, suffix)
        has_negative = settings.has_negative
        if isinstance(prompt, ChatPrompt):
            told = manuscript.with_instruction(prompt, instruction)
            tokens, layout = self._tokenize_chat(told, settings, may_truncate)
        elif not (text := self._instructable_text(prompt) if settings.style or instruction else ""):
            tokens, layout = self._tokenize_raw(prompt, may_truncate)
            has_negative &= settings.contrast_manuscript
        elif self.chat.source is None:
            tokens, layout = self._tokenize_after_epigraph(text, suffix, settings, may_truncate)
            has_negative &= settings.contrast_manuscript
        elif formatted := self._in_formatted_chat(text, settings.style, instruction):
            tokens, layout = self._tokenize_raw(RawPrompt([formatted]), may_truncate)
            layout = replace(layout, has_instructions=True)
        else:
            tokens, layout = self._tokenize_manuscript(text, instruction, settings, may_truncate)
            layout = replace(layout, min_tokens=0 if suffix else _MIN_PASSAGE_TOKENS)
            # The negative prompt lacks the instruction, so the contrast strengthens that too.
            has_negative &= settings.contrast_manuscript or bool(instruction)
            prompt = manuscript.as_chat(text, "", suffix)
        check_prompt_tokens(tokens, self.tokenizer.vocab)

        layout = replace(layout, is_before_word=needs_space_before(suffix))
        if not layout.is_infill:
            scope = _healing_scope(prompt, settings, layout, self.tokenizer.vocab.piece(tokens[-1]))
            tokens, healing = heal(tokens, self.tokenizer.vocab, scope)
            negative = (
                self._negative(prompt, settings, tokens, healing, scope) if has_negative else ()
            )
            layout = replace(layout, suffix=suffix, healing=healing, negative=negative)
        if (
            layout.is_chat or layout.has_instructions or layout.header
        ) and not settings.has_grammar:
            layout = replace(layout, banned_strings=manuscript.first_words(suffix))

        kept = truncation.truncate(tokens, layout, settings, self.tokenizer, prompt.is_scored)
        dropped = layout.dropped + len(tokens) - len(kept)
        return EncodedPrompt(kept, replace(layout, dropped=dropped))

    def tokenize(self, prompt: Prompt, style: str = "") -> list[int]:
        """The whole prompt, neither healed nor truncated."""
        if isinstance(prompt, ChatPrompt):
            return self._tokenize_chat(prompt, Settings(style=style), may_truncate=False)[0]
        return self._tokenize_raw(prompt, may_truncate=False)[0]

    def from_text(self, text: str, *, raw: bool) -> Prompt:
        """Wraps `text` as a user message, unless `raw` is set or there is no chat template."""
        if raw or self.chat.source is None:
            return RawPrompt([text])
        return ChatPrompt([{"role": "user", "content": text}])

    def _tokenize_chat(
        self, prompt: ChatPrompt, settings: Settings, may_truncate: bool
    ) -> EncodedPrompt:
        tokenizer = self.tokenizer
        text, reply = self.chat.render(prompt.messages, prompt.options, settings.style)
        tokens, skipped = tokenizer.tokenize_long(text, tokenizer.tokenize_rendered, may_truncate)
        tokens = tokenizer.with_one_bos(tokens)
        layout = PromptLayout(is_chat=True, reply=_under_grammar(reply, settings), dropped=skipped)
        if may_truncate:
            opening, turn_break = truncation.find_turns(self.chat, prompt, settings.style, text)
            shared = self._shared_tokens(opening, tokens)
            turn_break = turn_break or truncation.end_of_turn(tokenizer.vocab)
            layout = replace(layout, opening=shared, turn_break=turn_break)
        return EncodedPrompt(tokens, layout)

    def _instructable_text(self, prompt: RawPrompt) -> str:
        """The prompt's text, or nothing if it has to stay as it is or has a layout of its own."""
        if prompt.is_scored or self._uses_fim(prompt) or len(prompt.pieces) != 1:
            return ""
        return _after_files(prompt, text) if isinstance(text := prompt.pieces[0], str) else ""

    def _uses_fim(self, prompt: RawPrompt) -> bool:
        is_gap = bool(prompt.suffix) or prompt.files is not None
        return is_gap and self.tokenizer.vocab.fim_tokens is not None and not prompt.is_scored

    def _in_formatted_chat(self, text: str, style: str, instruction: str) -> str | None:
        parts = self.tokenizer.split_at_control_tokens(text)
        return manuscript.in_formatted_chat(parts, style, instruction)

    def _tokenize_manuscript(
        self, text: str, instruction: str, settings: Settings, may_truncate: bool
    ) -> EncodedPrompt:
        """The completion is that of a raw prompt: it has no reasoning, and no turns to cut at."""
        tokenizer, chat = self.tokenizer, manuscript.as_chat(text, instruction)
        rendered = self.chat.render(chat.messages, chat.options, settings.style).text
        tokens, skipped = tokenizer.tokenize_long(
            rendered, tokenizer.tokenize_rendered, may_truncate
        )
        tokens = tokenizer.with_one_bos(tokens)
        marked = [chat.messages[0], {"role": "assistant", "content": _MARK}]
        probe = self.chat.render(marked, chat.options, settings.style).text
        header = self._shared_tokens(probe.partition(_MARK)[0], tokens)
        layout = PromptLayout(opening=header, header=header, dropped=skipped, has_instructions=True)
        return EncodedPrompt(tokens, layout)

    def _tokenize_after_epigraph(
        self, text: str, suffix: str, settings: Settings, may_truncate: bool
    ) -> EncodedPrompt:
        """A base model takes no instructions, but it can be shown the suffix."""
        tokens, layout = self._tokenize_raw(RawPrompt([text]), may_truncate)
        room = self.limit // 8
        if not may_truncate or settings.n_keep == -1:  # Most of what is left is for the completion.
            room = min(room, (self.limit - len(tokens)) // 4)
        shown = self.tokenizer.tokenize(manuscript.as_epigraph(suffix))
        while len(shown) > room and suffix:
            suffix = suffix[: len(suffix) // 2]
            shown = self.tokenizer.tokenize(manuscript.as_epigraph(suffix))
        if not shown:
            return EncodedPrompt(tokens, layout)
        bos = self.tokenizer.with_one_bos([])
        header = len(bos) + len(shown)
        layout = replace(layout, opening=header, header=header)
        return EncodedPrompt([*bos, *shown, *tokens[len(bos) :]], layout)

    def _shared_tokens(self, opening: str, tokens: list[int]) -> int:
        """How many of `tokens` are those of `opening`, the start of their rendered text."""
        tokenizer = self.tokenizer
        start = tokenizer.with_one_bos(tokenizer.tokenize_rendered(opening[: self.limit * 32]))
        pairs = enumerate(zip(start, tokens, strict=False))
        return next((at for at, (one, other) in pairs if one != other), len(start))

    def _tokenize_raw(self, prompt: RawPrompt, may_truncate: bool) -> EncodedPrompt:
        tokenizer, pieces = self.tokenizer, prompt.pieces
        turn_break = truncation.end_of_turn(tokenizer.vocab) if may_truncate else b""
        layout = PromptLayout(turn_break=turn_break)
        if len(pieces) != 1 or not isinstance(text := pieces[0], str):
            return EncodedPrompt(tokenizer.tokenize_pieces(pieces), layout)
        if self._uses_fim(prompt):
            return EncodedPrompt(*tokenize_infill(tokenizer, text, prompt, may_truncate))
        if not (text := _after_files(prompt, text)):
            raise PromptError("the prompt is empty. Give some text to continue.")
        tokens, skipped = tokenizer.tokenize_long(text, tokenizer.tokenize_raw, may_truncate)
        return EncodedPrompt(tokenizer.with_one_bos(tokens), replace(layout, dropped=skipped))

    def _negative(
        self, prompt: Prompt, settings: Settings, tokens: list[int], healing: Healing, scope: Scope
    ) -> tuple[int, ...]:
        """The negative prompt, followed by the end of the real one."""
        tokenizer, share = self.tokenizer, self.limit // 8 + 1
        if isinstance(prompt, ChatPrompt):
            last = prompt.messages[-2 if prompt.messages[-1]["role"] == "assistant" else -1 :]
            size = min(_NEGATIVE_CONTEXT_TOKENS * 4, share)  # In characters.
            turn = [{**m, "content": m["content"][-size:]} for m in last if m["role"] != "system"]
            system = {"role": "system", "content": settings.negative_prompt}
            text = self.chat.render([system, *turn], replace(prompt.options, tools=None)).text
            negative = tokenizer.tokenize_rendered(text)
            negative = heal(negative, tokenizer.vocab, scope)[0] if healing.text else negative
        else:
            ending = tokens[-min(_NEGATIVE_CONTEXT_TOKENS, share) :]
            negative = tokenizer.tokenize(f"{settings.negative_prompt}\n\n")
            negative += [token for token in ending if token != tokenizer.vocab.bos]
        if len(negative) > self.limit // 2:
            raise PromptError(
                f"the negative prompt comes to {len(negative)} tokens, and may take half of the "
                f"context, which is {self.limit // 2}. Shorten it, or raise --ctx-size."
            )
        return tuple(tokenizer.with_one_bos(negative))


def _after_files(prompt: RawPrompt, text: str) -> str:
    return "".join(f"{other}\n\n" for _, other in prompt.files or ()) + text


def _healing_scope(prompt: Prompt, settings: Settings, layout: PromptLayout, last: bytes) -> Scope:
    mode = settings.token_healing
    if mode == "off" or prompt.is_scored or settings.max_tokens == 0:
        return "off"
    # A full stop and a paragraph break are often one token, so a manuscript that ends in the full
    # stop alone would tell the model that the paragraph goes on.
    ends_in_mark = layout.header and not last.decode(errors="ignore")[-1:].isalnum()
    if (mode == "any" or ends_in_mark) and not settings.has_grammar:
        return "any"
    # Token ids from the caller are left as they are. A token with a positive bias, such as `Yes`
    # after `Answer: `, would be masked by healing, since it does not start with the space.
    ends_in_id = isinstance(prompt, RawPrompt) and not isinstance(prompt.pieces[-1], str)
    has_boosted_token = max(settings.logit_bias.values(), default=0) > 0 and last.endswith(b" ")
    if mode == "space" and (ends_in_id or has_boosted_token):
        return "off"
    # The line break that ends a template's header is where the model was trained to start.
    return "space" if layout.is_chat and not layout.reply.has_begun else "whitespace"


def _under_grammar(reply: Reply, settings: Settings) -> Reply:
    """Applies the grammar from the first token, if it covers the reasoning too."""
    tags = reply.reasoning
    if not (settings.has_grammar or reply.must_call):
        return reply
    if tags and settings.plain_reasoning and tags.closing not in settings.grammar:
        return reply
    has_header = tags and tags.answer_header and reply.starts_in == "start"
    return replace(reply, starts_in="header" if has_header else "answer", is_constrained=True)
