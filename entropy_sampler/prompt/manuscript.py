"""Gives instructions to a chat model that continues a raw prompt, without putting them in the text.

The manuscript becomes the assistant's own unfinished reply, which keeps its voice. An instruction
about the next passage comes in a user turn just before the manuscript's last sentences.
"""

from collections.abc import Sequence
from dataclasses import replace

import regex

from entropy_sampler.chat.repair import Message
from entropy_sampler.chat.variables import ChatOptions
from entropy_sampler.prompt.inputs import ChatPrompt
from entropy_sampler.text.sentences import BETWEEN_SENTENCES, unclosed_quote

# Asked for less, a model soon ends its reply, or adds a note about the passage.
_REQUEST = "Write a whole chapter of a book, at least 5,000 words long. Write only its text."
_GO_ON = "Go on from exactly there, in the same voice."
_NO_REASONING = ChatOptions({"enable_thinking": False})
_ENDING_CHARACTERS = range(30, 1000)
_FIRST_WORDS = regex.compile(r".{20,40}?\b")
_ROLE_HEADER = regex.compile(r"\s*(?:system|user|assistant|model)?\s*")


def instruction_for(direction: str, suffix: str, rewrite: str = "") -> str:
    """What to tell the model about the next passage. Empty if there is nothing."""
    parts = []
    if rewrite:
        change = f"Change it like this: {direction}" if direction else "Say it in other words."
        parts.append(
            f"This is a draft of the next passage:\n\n{rewrite}\n\nRewrite that passage. {change}"
            "\nWrite only the new passage."
        )
    elif direction:
        parts.append(f"In the next two or three sentences, this must happen: {direction}")
    if suffix.strip() and not rewrite:
        parts.append(
            "Write only the few sentences that are missing before the text goes on like this:\n\n"
            + suffix.strip()
        )
    return "\n\n".join(parts)


def rewrite_endings(rewrite: str) -> tuple[str, ...]:
    """A model runs on after a rewritten passage, into the story or into our instruction."""
    return ("\n\nRewrite that passage",) if "\n" in rewrite.strip() else ("\n\n",)


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def with_reminder(text: str, reminder: str) -> str:
    """For a model that takes no instructions: in brackets, before the last sentences."""
    if not reminder:
        return text
    earlier, ending = _split_ending(text, _ENDING_CHARACTERS)
    return f"{earlier}\n\n[{reminder}]\n\n{ending}".lstrip()


def as_epigraph(suffix: str) -> str:
    """How a model without a chat template is shown the suffix. Telling it in words did worse."""
    return f"“{suffix.strip()}”\n\n" if suffix.strip() else ""


def first_words(suffix: str) -> tuple[str, ...]:
    """The suffix's opening, unless that is so short that the passage may fairly have it too."""
    opening = _FIRST_WORDS.match(suffix.lstrip())
    return (opening[0],) if opening else ()


def as_chat(text: str, instruction: str, reminder: str = "", rewrites: bool = False) -> ChatPrompt:
    """A rewritten passage is a reply of its own, so that the model ends it."""
    lengths = range(_ENDING_CHARACTERS.stop) if rewrites else _ENDING_CHARACTERS
    earlier, ending = _split_ending(text, lengths) if instruction or reminder else ("", text)
    request = _GO_ON if earlier else _REQUEST
    request = instruction if rewrites else f"{request} {instruction}".strip()
    turns = [*([_REQUEST, earlier] if earlier else []), paragraphs(reminder, request), ending]
    roles = ("user", "assistant") * 2
    pairs = zip(roles, filter(None, turns), strict=False)
    return ChatPrompt([{"role": role, "content": turn} for role, turn in pairs], _NO_REASONING)


def with_instruction(prompt: ChatPrompt, instruction: str, reminder: str = "") -> ChatPrompt:
    """Adds it to the last user message, or else to the first message."""
    messages: list[Message] = list(prompt.messages)
    if not ((instruction or reminder) and messages):
        return prompt
    index = max((i for i, each in enumerate(messages) if each.get("role") == "user"), default=0)
    if isinstance(content := messages[index].get("content"), str):
        content = paragraphs(reminder and f"[{reminder}]", content, instruction)
        messages[index] = {**messages[index], "content": content}
    return replace(prompt, messages=messages)


def in_formatted_chat(parts: Sequence[str], style: str, instruction: str) -> str | None:
    """Adds to the first and the last finished turn of a chat that the client has formatted.

    `parts` are text and control tokens by turns. The result is None if they are not a chat.
    """
    texts = range(2, len(parts) - 1, 2)  # Those with a control token on both sides.
    turns = [index for index in texts if not _ROLE_HEADER.fullmatch(parts[index])]
    if not turns:
        return None
    changed = list(parts)
    for index, addition in ((turns[0], style), (turns[-1], instruction)):
        content = changed[index].rstrip()
        if addition:
            changed[index] = f"{content}\n\n{addition}{changed[index][len(content) :]}"
    return "".join(changed)


def _split_ending(text: str, lengths: range) -> tuple[str, str]:
    """Cuts off the last sentence or two, outside any quotation."""
    start = max(0, len(text) - lengths.stop)
    for found in reversed(list(BETWEEN_SENTENCES.finditer(text, start))):
        earlier, ending = text[: found.end()], text[found.end() :]
        if len(ending) in lengths and not unclosed_quote(earlier.rpartition("\n")[2]):
            return earlier.rstrip(), ending
    # There is no sentence break, and the instruction must still be near the end.
    cut = text.find(" ", start) + 1 or start if start else 0
    return text[:cut].rstrip(), text[cut:]
