"""Turns a prompt into the tokens that the engine starts from, in one pass."""

from dataclasses import replace

from entropy_sampler.chat.renderer import ChatRenderer, check_messages
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import PromptError
from entropy_sampler.prompt import manuscript, truncation
from entropy_sampler.prompt.builder import SUFFIX_CHARACTERS, EncodedPrompt, PromptBuilder
from entropy_sampler.prompt.healing import Scope, heal
from entropy_sampler.prompt.inputs import ChatPrompt, Prompt, RawPrompt
from entropy_sampler.prompt.layout import PromptLayout
from entropy_sampler.prompt.memory import Memory, MemoryBuilder
from entropy_sampler.prompt.tokenizer import (
    MAX_CHARACTERS_PER_TOKEN,
    PromptTokenizer,
    check_prompt_tokens,
)
from entropy_sampler.text.sentences import needs_space_before, starts_in_sentence, unclosed_quote
from llama_capi import Model

_NEGATIVE_CONTEXT_TOKENS = 128
_TWO_SENTENCES = "This is the first one. This is the second one, which is longer."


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
        self._builder = PromptBuilder(self.tokenizer, self.chat)

    def encode(self, prompt: Prompt, settings: Settings) -> EncodedPrompt:
        """Adds the memory, lays the prompt out, heals its end, adds the negative, and truncates."""
        suffix = prompt.suffix[:SUFFIX_CHARACTERS]
        self.tokenizer.tokenize(suffix)  # Raises for invalid Unicode.
        is_in_quote = bool(unclosed_quote(prompt.suffix.partition("\n")[0]))
        shown = suffix[: self.limit // 4]  # A character may take a token.
        instruction = manuscript.instruction_for(settings.direction, shown, settings.rewrite)
        rewrites = bool(settings.rewrite) and self._builder.can_rewrite(prompt)
        if rewrites and isinstance(prompt, RawPrompt):
            prompt = replace(prompt, suffix="")  # The model sees the passage, and not a gap.
        prompt, memory = self._apply_memory(prompt, settings, instruction)
        tokens, layout = self._builder.lay_out(prompt, settings, instruction, memory or Memory())
        if memory:
            layout = replace(
                layout,
                dropped=layout.dropped + memory.dropped,
                window_start=memory.start,
                notes_left_out=memory.notes_left_out,
            )
        check_prompt_tokens(tokens, self.tokenizer.vocab)

        layout = replace(layout, is_before_word=needs_space_before(suffix), is_in_quote=is_in_quote)
        if not layout.is_infill:
            scope = _healing_scope(prompt, settings, layout, self.tokenizer.vocab.piece(tokens[-1]))
            tokens, healing = heal(tokens, self.tokenizer.vocab, scope)
            # A whole sentence that is rewritten is ended by the model.
            suffix = "" if rewrites and not starts_in_sentence(suffix) else suffix
            layout = replace(layout, suffix=suffix, healing=healing)
            if not rewrites and _uses_negative(settings, layout, instruction):
                negative = self._negative(prompt, settings, tokens, layout, scope)
                layout = replace(layout, negative=negative)
        if layout.has_added_text and not settings.has_grammar:
            endings = manuscript.rewrite_endings(settings.rewrite) if settings.rewrite else ()
            layout = replace(layout, banned_strings=manuscript.first_words(suffix), endings=endings)

        kept = truncation.truncate(tokens, layout, settings, self.tokenizer, prompt.is_scored)
        dropped = layout.dropped + len(tokens) - len(kept)
        return EncodedPrompt(kept, replace(layout, dropped=dropped))

    def tokenize(self, prompt: Prompt, style: str = "") -> list[int]:
        """The whole prompt, neither healed nor truncated."""
        if isinstance(prompt, ChatPrompt):
            return self._builder.tokenize_chat(prompt, Settings(style=style), may_truncate=False)[0]
        return self._builder.tokenize_raw(prompt, may_truncate=False)[0]

    def from_text(self, text: str, *, raw: bool) -> Prompt:
        """Wraps `text` as a user message, unless `raw` is set or there is no chat template."""
        if raw or self.chat.source is None:
            return RawPrompt([text])
        return ChatPrompt([{"role": "user", "content": text}])

    def _apply_memory(
        self, prompt: Prompt, settings: Settings, instruction: str
    ) -> tuple[Prompt, Memory | None]:
        """The prompt from the window's start on, and what is to be added to it."""
        if not (settings.notes or settings.recall):
            return prompt, None
        tokenizer = self.tokenizer
        overhead = len(tokenizer.tokenize(manuscript.paragraphs(settings.style, instruction)))
        if isinstance(prompt, ChatPrompt):
            check_messages(prompt.messages)
            system = prompt.system_messages
            history = list(prompt.messages[len(system) :])
            empty = replace(prompt, messages=[*system, {"role": "user", "content": "..."}])
            builder = MemoryBuilder(tokenizer, settings, overhead + len(self.tokenize(empty)))
            turns = [index for index, each in enumerate(history) if each["role"] == "user"]
            memory = builder.for_chat([each["content"] for each in history], turns)
            if memory.cut:
                index, lost = memory.cut
                history[index] = {**history[index], "content": history[index]["content"][lost:]}
            return replace(prompt, messages=[*system, *history[memory.start :]]), memory
        if (text := self._builder.text_of(prompt)) is None:
            return prompt, None
        if self.chat.source:
            overhead += len(self.tokenize(manuscript.as_chat(_TWO_SENTENCES, "."), "."))
        if self._builder.uses_fim(prompt):
            overhead += len(tokenizer.tokenize(prompt.suffix[: self.limit]))
        kept = tokenizer.tokenize(text[: max(0, settings.n_keep) * MAX_CHARACTERS_PER_TOKEN])
        kept = kept[: max(0, settings.n_keep)]
        builder = MemoryBuilder(tokenizer, settings, overhead + len(kept))
        # A client that formats its chat knows where its turns are, and we do not.
        memory = builder.for_text(text, may_cut=not self._builder.in_formatted_chat(text, "", ""))
        opening = text[: min(memory.start, len(tokenizer.decode(kept)))].rstrip()
        text = manuscript.paragraphs(opening, text[memory.start :])
        return replace(prompt, pieces=[text]), memory

    def _negative(
        self,
        prompt: Prompt,
        settings: Settings,
        tokens: list[int],
        layout: PromptLayout,
        scope: Scope,
    ) -> tuple[int, ...]:
        """The negative prompt, followed by the end of the real one without its instructions."""
        tokenizer, share = self.tokenizer, self.limit // 8 + 1
        scope = scope if layout.healing.text else "off"
        if isinstance(prompt, RawPrompt) and layout.has_instructions:
            text = self._builder.text_of(prompt) or ""
            if layout.header:
                prompt = manuscript.as_chat(text, "")
            else:  # The client formatted this chat, and `tokens` have what we added to it.
                text = text[-_NEGATIVE_CONTEXT_TOKENS * MAX_CHARACTERS_PER_TOKEN :]
                tokens = heal(tokenizer.tokenize_raw(text), tokenizer.vocab, scope)[0]
        if isinstance(prompt, ChatPrompt):
            last = [m for m in prompt.messages if m["role"] not in ("system", "assistant")][-1:]
            last += [m for m in prompt.messages[-1:] if m["role"] == "assistant"]
            size = min(_NEGATIVE_CONTEXT_TOKENS * 4, share)  # In characters.
            turn = [{**m, "content": m["content"][-size:]} for m in last]
            system = {"role": "system", "content": settings.negative_prompt}
            text = self.chat.render([system, *turn], replace(prompt.options, tools=None)).text
            negative = heal(tokenizer.tokenize_rendered(text), tokenizer.vocab, scope)[0]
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


def _uses_negative(settings: Settings, layout: PromptLayout, instruction: str) -> bool:
    """A manuscript sets its own voice, but a contrast still strengthens an instruction."""
    is_chat = layout.is_chat or (layout.has_instructions and not layout.header)
    is_directed = layout.has_instructions and bool(instruction)
    return settings.has_negative and (settings.contrast_manuscript or is_chat or is_directed)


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
