"""For the playground: how much of the context a story or chat uses, and where it is truncated."""

from bisect import bisect_left
from dataclasses import replace

from pydantic import Field

from entropy_sampler.errors import PromptError
from entropy_sampler.prompt.inputs import RawPrompt
from entropy_sampler.prompt.truncation import first_turn_to_keep
from entropy_sampler.server.apis.messages import ConversationFields
from entropy_sampler.server.backend import Backend
from entropy_sampler.server.encoding import Json
from entropy_sampler.server.fields import GenerationFields


class StoryUsageFields(GenerationFields):
    notes: str = ""
    text: str = ""


class ChatUsageFields(ConversationFields, GenerationFields):
    first: int = Field(0, ge=0)
    """The index of the oldest message in the previous prompt, not counting the system prompt."""


def story_usage(backend: Backend, fields: StoryUsageFields) -> Json:
    """Measures a story, with its notes as a `prefix` that `n_keep` protects from context shift.

    `kept_text` is what truncation leaves after the prefix, or None if the whole story fits.
    """
    encoder = backend.encoder
    settings = replace(backend.settings_for(fields), token_healing="off", context_shift=True)
    settings = replace(settings, direction="")  # Its turn would be counted as part of the story.
    prefix = f"{notes}\n\n" if (notes := fields.notes.strip()) else ""
    if prefix:
        backend.tokenizer.check_length(prefix)
        settings = replace(settings, n_keep=len(backend.tokenizer.tokenize_raw(prefix)))
        if settings.n_keep > (max_notes := encoder.limit // 2):
            raise PromptError(
                f"the notes come to {settings.n_keep} tokens, and may take half of the context, "
                f"which is {max_notes}. Shorten them, or raise --ctx-size."
            )
    usage = {"prefix": prefix, "n_keep": settings.n_keep, "limit": encoder.limit}
    usage |= {"tokens": 0, "kept_text": None}
    if prefix or fields.text:
        tokens, layout = encoder.encode(RawPrompt([prefix + fields.text]), settings)
        kept = layout.kept_tokens(settings, len(tokens), backend.vocab.adds_bos)
        kept_text = backend.tokenizer.decode(tokens[kept:]) if layout.dropped else None
        usage |= {"tokens": len(tokens), "kept_text": kept_text}
    return usage


def chat_usage(backend: Backend, fields: ChatUsageFields) -> Json:
    """Measures a chat. `first` is the oldest message that can stay and leave room for a reply."""
    encoder, settings = backend.encoder, backend.settings_for(fields)
    prompt = fields.prompt(encoder.chat)
    messages = prompt.messages
    system = messages[:1] if messages[0]["role"] == "system" else []
    history = messages[len(system) :]
    starts = [0, *(index for index, m in enumerate(history) if index and m["role"] == "user")]

    def length_from(turn: int) -> int:
        shortened = replace(prompt, messages=[*system, *history[starts[turn] :]])
        return len(encoder.tokenize(shortened, settings.style))

    turn = first_turn_to_keep(
        length_from,
        bisect_left(starts, fields.first),
        len(starts) - 1,
        limit=encoder.limit,
        max_tokens=settings.max_tokens,
    )
    tokens = min(length_from(turn), encoder.limit)
    return {"first": starts[turn], "tokens": tokens, "limit": encoder.limit}
