"""Tells the playground which part of a story or a chat the model will read."""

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


class StoryFields(GenerationFields):
    notes: str = ""
    text: str = ""


class TurnFields(ConversationFields, GenerationFields):
    first: int = Field(0, ge=0)
    """The oldest message that was in the last prompt. The system prompt is not counted."""


def story_window(backend: Backend, fields: StoryFields) -> Json:
    """`opening` goes before the text, and `n_keep` keeps it. `seen` is the end of a cut text."""
    encoder = backend.encoder
    settings = replace(backend.settings_for(fields), token_healing="off", context_shift=True)
    opening = f"{notes}\n\n" if (notes := fields.notes.strip()) else ""
    if opening:
        backend.tokenizer.check_length(opening)
        settings = replace(settings, n_keep=len(backend.tokenizer.tokenize_raw(opening)))
        if settings.n_keep > (most := encoder.limit // 2):
            raise PromptError(
                f"the notes come to {settings.n_keep} tokens, and may take half of the context, "
                f"which is {most}. Shorten them, or raise --ctx-size."
            )
    window = {"opening": opening, "n_keep": settings.n_keep, "tokens": 0, "seen": None}
    if opening or fields.text:
        tokens, layout = encoder.encode(RawPrompt([opening + fields.text]), settings)
        kept = layout.kept_tokens(settings, len(tokens), backend.vocab.adds_bos)
        seen = backend.tokenizer.decode(tokens[kept:]) if layout.dropped else None
        window |= {"tokens": len(tokens), "seen": seen}
    return window


def chat_window(backend: Backend, fields: TurnFields) -> Json:
    """`first` is the oldest message that leaves room for a reply, by the terminal chat's rule."""
    encoder, settings = backend.encoder, backend.settings_for(fields)
    prompt = fields.prompt(encoder.chat)
    messages = prompt.messages
    system = messages[: messages[0]["role"] == "system"]
    said = messages[len(system) :]
    starts = [0, *(index for index, m in enumerate(said) if index and m["role"] == "user")]

    def length_from(turn: int) -> int:
        shortened = replace(prompt, messages=[*system, *said[starts[turn] :]])
        return len(encoder.tokenize(shortened, settings.style))

    turn = first_turn_to_keep(
        length_from,
        bisect_left(starts, fields.first),
        len(starts) - 1,
        limit=encoder.limit,
        max_tokens=settings.max_tokens,
    )
    return {"first": starts[turn], "tokens": min(length_from(turn), encoder.limit)}
