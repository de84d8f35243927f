"""Where a chat's messages come from: a line editor, or a pipe."""

import io
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from entropy_sampler.errors import PromptError
from entropy_sampler.presets import config_folder
from entropy_sampler.text.files import MAX_TEXT_BYTES

if TYPE_CHECKING:
    from prompt_toolkit.history import History

_FENCE = '"""'


def is_unfinished(text: str) -> bool:
    """A line that ends in a backslash goes on, and so does text in open triple quotes."""
    if text.startswith(_FENCE):
        return _FENCE not in text[len(_FENCE) :]
    return text.endswith("\\")


def finished(text: str) -> str:
    """Without the marks that held it open. A quoted message is never a command."""
    if not (text.startswith(_FENCE) and text.rstrip().endswith(_FENCE)):
        return text.replace("\\\n", "\n").strip()
    inner = text[len(_FENCE) :].rstrip().removesuffix(_FENCE).strip("\n")
    return f"/{inner}" if inner.startswith("/") else inner


def piped_messages() -> Iterator[str]:
    from charset_normalizer.utils import identify_sig_or_bom

    if not isinstance(source := getattr(sys.stdin, "buffer", None), io.BufferedReader):
        return
    marked, _ = identify_sig_or_bom(source.peek(4))
    encoding = marked if marked in ("utf_16", "utf_32") else "utf-8-sig"
    # A byte that is not UTF-8 spoils its own message alone.
    lines = io.TextIOWrapper(source, encoding, errors="surrogateescape")
    held: list[str] = []
    size = 0
    while line := lines.readline(MAX_TEXT_BYTES + 1):
        if (size := size + len(line)) > MAX_TEXT_BYTES:
            raise PromptError(f"a message is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB.")
        held.append(line.removesuffix("\n"))
        opening = _FENCE * (len(held) > 1 and held[0].startswith(_FENCE))
        if not is_unfinished(f"{opening}\n{held[-1]}" if len(held) > 1 else held[0]):
            yield finished("\n".join(held))
            held, size = [], 0
    if held and held[0].startswith(_FENCE):
        raise PromptError(
            f"the input ended inside {_FENCE}, so its last {len(held)} lines were not sent."
        )
    if held:
        yield finished("\n".join(held))


def typed_messages(completions: Mapping[str, Iterable[str]]) -> Iterator[str]:
    """Until Ctrl-D. `completions` has the words that may follow each command."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import NestedCompleter
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.output import create_output

    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        if is_unfinished(event.current_buffer.text):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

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
        output=create_output(always_prefer_tty=True),
    )
    while True:
        try:
            with suppress(KeyboardInterrupt):  # It drops the line, as in a shell.
                yield finished(session.prompt())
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
