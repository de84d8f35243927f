"""A chat's history, and the JSON file that /save and /load use."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from entropy_sampler.errors import PromptError, StorageError
from entropy_sampler.files.json_text import parse_json
from entropy_sampler.files.reading import MAX_TEXT_BYTES, read_text_file, without_fence
from entropy_sampler.files.writing import back_up, check_writable, free_name, write_atomically

FORMAT_VERSION = 1
_FORMAT = "entropy-sampler conversation"

Message = dict[str, str]


@dataclass(slots=True)
class Conversation:
    system: str | None = None
    turns: list[list[Message]] = field(default_factory=list)
    """Each turn is a user message followed by the replies to it."""

    def messages(self, first: int = 0) -> list[Message]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return system + [message for turn in self.turns[first:] for message in turn]

    def save(self, path: Path) -> None:
        _stored_messages(path)  # Refuses to overwrite any other kind of file.
        record = {"format": _FORMAT, "version": FORMAT_VERSION, "messages": self.messages()}
        data = (json.dumps(record, ensure_ascii=False, indent=1) + "\n").encode()
        if len(data) > MAX_TEXT_BYTES:  # It could not be loaded again.
            raise StorageError(f"the conversation is over the limit of {MAX_TEXT_BYTES >> 20} MiB.")
        with write_atomically(path, private=True) as file:
            file.write(data)

    def save_over(self, path: Path, replaceable: list[Message]) -> Path | None:
        """Saves, first backing up any other conversation in the file. Returns the backup's path.

        There is no backup if the file holds `replaceable`, or an earlier part of this conversation.
        """
        stored, copy = _stored_messages(path), None
        try:
            if stored not in (self.messages()[: len(stored)], replaceable):
                copy = back_up(path, partial(_numbered, path))
            self.save(path)
        except (OSError, StorageError) as error:
            if copy:
                copy.unlink()
            cause = f"{error.strerror}." if isinstance(error, OSError) else error
            raise StorageError(f"cannot save to {path}: {cause}") from error
        return copy

    def save_as_newest(self, path: Path) -> None:
        """Saves, first renaming an existing file to NAME.1.json or the next free number."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if path.exists():
                path.rename(free_name(path, partial(_numbered, path)))
            self.save(path)


def _numbered(path: Path, number: int) -> str:
    return f"{path.stem}.{number}{path.suffix}"


def _stored_messages(path: Path) -> list[Any]:
    """The messages in a file that is about to be overwritten. Raises if /save did not write it."""
    check_writable(path)
    if not (path.exists() and path.stat().st_size):
        return []
    with suppress(PromptError):
        if (record := _read(path)).get("format") == _FORMAT:
            return list(record["messages"])
    raise StorageError(f"{path} is not a file that /save wrote, so it is left as it is.")


def load_conversation(path: Path) -> Conversation:
    """Loads a file from /save, or any JSON list of messages in OpenAI's format."""
    conversation = Conversation()
    for number, entry in enumerate(_read(path)["messages"], 1):
        fields = _lower_keys(entry) if isinstance(entry, dict) else {}
        message = _message(fields, f"{path}, message {number}")
        if message["role"] == "system" and not conversation.turns:
            parts = filter(None, [conversation.system, message["content"]])
            conversation.system = "\n\n".join(parts)
        elif message["role"] == "user" or not conversation.turns:
            conversation.turns.append([message])
        else:
            conversation.turns[-1].append(message)
    return conversation


def _message(fields: dict[str, Any], where: str) -> Message:
    role, content = str(fields.get("role")).strip().lower(), fields.get("content")
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "".join(map(str, texts)) if all(isinstance(t, str) for t in texts) else None
    if not isinstance(content, str) or content.encode(errors="replace").decode() != content:
        raise PromptError(f"{where}: its `content` must be text.")
    if role not in ("user", "assistant", "system", "developer"):
        raise PromptError(f"{where}: its `role` must be user, assistant, system or developer.")
    message = {"role": "system" if role == "developer" else role, "content": content}
    name = fields.get("name")
    return message | {"name": name} if isinstance(name, str) and name.isprintable() else message


def _read(path: Path) -> dict[str, Any]:
    text = without_fence(read_text_file(path))
    try:
        value = parse_json(text)
    except ValueError as error:
        raise PromptError(f"{path} is not valid JSON: {error}.") from None
    record = _lower_keys(value) if isinstance(value, dict) else {"messages": value}
    version = record.get("version", FORMAT_VERSION)
    if version not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise PromptError(
            f"{path} has format version {version!r:.20}, and this release reads {FORMAT_VERSION}. "
            "Upgrade entropy-sampler."
        )
    if not isinstance(record.get("messages"), list):
        raise PromptError(f"{path} is not a conversation: it has no list of `messages`.")
    return record


def _lower_keys(record: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in record.items()}
