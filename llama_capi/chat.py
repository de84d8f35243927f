"""The chat formats that are built into libllama, such as chatml and llama3."""

import ctypes
from collections.abc import Sequence

from llama_capi.declarations import ChatMessage
from llama_capi.library import Library


def built_in_templates(library: Library) -> list[str]:
    if (read := library.api.llama_chat_builtin_templates) is None:
        return []
    names = (ctypes.c_char_p * read(None, 0))()
    read(names, len(names))
    return [name.decode() for name in names]


def apply_template(
    library: Library, name: str, messages: Sequence[tuple[str, str]], *, opens_reply: bool
) -> str:
    """`messages` pairs each role with its content."""
    if any("\0" in text for message in messages for text in message):
        raise ValueError("a built-in chat template cannot take a NUL character")
    entries = [ChatMessage(role.encode(), content.encode()) for role, content in messages]
    arguments = (name.encode(), (ChatMessage * len(entries))(*entries), len(entries), opens_reply)
    size = library.api.llama_chat_apply_template(*arguments, None, 0)
    if size < 0:
        raise ValueError(f"libllama has no chat template {name!r}")
    text = ctypes.create_string_buffer(size + 1)
    library.api.llama_chat_apply_template(*arguments, text, len(text))
    return text.raw[:size].decode(errors="replace")
