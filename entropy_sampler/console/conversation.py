"""A conversation, and its file."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from entropy_sampler.errors import PromptError, StorageError
from entropy_sampler.storage import check_writable, copy_aside, write_atomically
from entropy_sampler.text.files import MAX_TEXT_BYTES, read_text_file, without_fence
from entropy_sampler.text.json_text import parse_json

FORMAT_VERSION = 1
_FORMAT = "entropy-sampler conversation"

Message = dict[str, str]


@dataclass(slots=True)
class Conversation:
    system: str | None = None
    turns: list[list[Message]] = field(default_factory=list)
    """Each is a message of the user's, and the replies to it."""

    def messages(self, first: int = 0) -> list[Message]:
        opening = [{"role": "system", "content": self.system}] if self.system else []
        return opening + [message for turn in self.turns[first:] for message in turn]

    def save(self, path: Path) -> None:
        _stored_messages(path)
        record = {"format": _FORMAT, "version": FORMAT_VERSION, "messages": self.messages()}
        data = (json.dumps(record, ensure_ascii=False, indent=1) + "\n").encode()
        if len(data) > MAX_TEXT_BYTES:  # It could not be loaded again.
            raise StorageError(f"the conversation is over the limit of {MAX_TEXT_BYTES >> 20} MiB.")
        with write_atomically(path, private=True) as file:
            file.write(data)

    def set_other_aside(self, path: Path) -> Path | None:
        """Copies the file to a new name, if this conversation does not carry it on."""
        stored = _stored_messages(path)
        if stored == self.messages()[: len(stored)]:
            return None
        return copy_aside(path, lambda number: f"{path.stem}.{number}{path.suffix}")


def _stored_messages(path: Path) -> list[Any]:
    """It refuses a file that we did not write."""
    check_writable(path)
    if not (path.exists() and path.stat().st_size):
        return []
    with suppress(PromptError):
        if (record := _read(path)).get("format") == _FORMAT:
            return list(record["messages"])
    raise StorageError(f"{path} is not a file that /save wrote, so it is left as it is.")


def load_conversation(path: Path) -> Conversation:
    """Ours, or any JSON that lists messages as OpenAI's API does."""
    conversation = Conversation()
    for number, entry in enumerate(_read(path)["messages"], 1):
        fields = _lower_keys(entry) if isinstance(entry, dict) else {}
        role, content = str(fields.get("role")).strip().lower(), fields.get("content")
        if not isinstance(content, str) or content.encode(errors="replace").decode() != content:
            raise PromptError(f"{path}, message {number}: its `content` must be text.")
        if role == "system" and number == 1:
            conversation.system = content
        elif role not in ("user", "assistant"):
            raise PromptError(
                f"{path}, message {number}: its `role` must be user or assistant, or in the "
                "first message system."
            )
        elif role == "user" or not conversation.turns:
            conversation.turns.append([{"role": role, "content": content}])
        else:
            conversation.turns[-1].append({"role": role, "content": content})
    return conversation


def _read(path: Path) -> dict[str, Any]:
    text = without_fence(read_text_file(path))
    try:
        value = parse_json(text)
    except ValueError as error:
        raise PromptError(f"{path} is not valid JSON: {error}.") from None
    record = _lower_keys(value) if isinstance(value, dict) else {"messages": value}
    if (version := record.get("version", FORMAT_VERSION)) not in (
        FORMAT_VERSION,
        str(FORMAT_VERSION),
    ):
        raise PromptError(
            f"{path} has format version {version!r:.20}, and this release reads {FORMAT_VERSION}. "
            "Upgrade entropy-sampler."
        )
    if not isinstance(record.get("messages"), list):
        raise PromptError(f"{path} is not a conversation: it has no list of `messages`.")
    return record


def _lower_keys(record: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in record.items()}
