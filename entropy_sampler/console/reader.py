"""Reads a chat's messages and commands from a line editor or from a pipe."""

import io
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from entropy_sampler.errors import PromptError
from entropy_sampler.files.paths import config_folder
from entropy_sampler.files.reading import MAX_TEXT_BYTES

if TYPE_CHECKING:
    from prompt_toolkit.history import History

_QUOTES = '"""'


def _is_in_quotes(text: str) -> bool:
    return text.startswith(_QUOTES) and _QUOTES not in text[len(_QUOTES) :]


def _unquoted(text: str) -> str:
    """Strips triple quotes. A quoted entry is always a message, never a command."""
    if not (text.startswith(_QUOTES) and text.rstrip().endswith(_QUOTES)):
        return text.strip()
    return _escape_command(text[len(_QUOTES) :].rstrip().removesuffix(_QUOTES).strip("\n"))


def _escape_command(text: str) -> str:
    return f"/{text}" if text.startswith("/") else text


def piped_messages() -> Iterator[str]:
    if not isinstance(source := getattr(sys.stdin, "buffer", None), io.BufferedReader):
        return
    encoding = json.detect_encoding(source.peek(4))
    # Invalid UTF-8 then fails only the message that contains it.
    lines = io.TextIOWrapper(source, encoding, errors="surrogateescape")
    pending: list[str] = []
    size = 0
    while line := lines.readline(MAX_TEXT_BYTES + 1):
        if (size := size + len(line)) > MAX_TEXT_BYTES:
            raise PromptError(f"a message is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB.")
        line = line.removesuffix("\n")
        if _is_in_quotes(f"{pending[0][:3]}\n{line}" if pending else line):
            pending.append(line)
        elif line.endswith("\\"):
            pending.append(line.removesuffix("\\"))
        else:
            yield _unquoted("\n".join([*pending, line]))
            pending, size = [], 0
    if pending and _is_in_quotes(pending[0]):
        raise PromptError(
            f"the input ended inside {_QUOTES}, so its last {len(pending)} lines were not sent."
        )
    if pending:
        yield _unquoted("\n".join(pending))


def typed_messages(completions: Mapping[str, Iterable[str]]) -> Iterator[str]:
    """Yields entries until Ctrl-D. `completions` has the words that may follow each command."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import NestedCompleter
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    pasted: list[str] = []

    def starts_with_paste(text: str) -> bool:
        """A pasted line that is one of our commands counts as typed."""
        is_command = "\n" not in text.strip() and text.split(" ")[0].strip() in completions
        return bool(pasted) and text.startswith(pasted[0]) and not is_command

    @keys.add("<bracketed-paste>")
    def paste(event: KeyPressEvent) -> None:
        pasted.append(event.data.replace("\r\n", "\n").replace("\r", "\n"))
        event.current_buffer.insert_text(pasted[-1])

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if _is_in_quotes(buffer.text) and not starts_with_paste(buffer.text):
            buffer.insert_text("\n")
        elif [press.key for press in event.previous_key_sequence] == ["\\"]:
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    words = {command: set(following) or None for command, following in completions.items()}
    session: PromptSession[str] = PromptSession(
        "> ",
        multiline=True,
        prompt_continuation=". ",
        key_bindings=keys,
        history=_history(),
        completer=NestedCompleter.from_nested_dict(words),
        complete_while_typing=False,
        reserve_space_for_menu=4,
        output=create_output(always_prefer_tty=True) if sys.stderr.isatty() else None,
    )
    while True:
        try:
            with suppress(KeyboardInterrupt):  # Ctrl-C discards the line, as in a shell.
                pasted.clear()
                text = session.prompt()
                is_pasted = starts_with_paste(text)
                yield _escape_command(text.strip("\n")) if is_pasted else _unquoted(text)
        except EOFError:
            return


def _history() -> "History":
    from prompt_toolkit.history import FileHistory, InMemoryHistory

    path = config_folder() / "chat-history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
        path.open("ab").close()
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)
