"""The interactive chat: its slash commands, its replies, and truncation of its history."""

import dataclasses
import json
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import takewhile
from pathlib import Path

from entropy_sampler.chat.formatter import with_system_text
from entropy_sampler.config.presets import build_settings, named_presets
from entropy_sampler.config.settings import Settings
from entropy_sampler.console import display
from entropy_sampler.console.conversation import Conversation, Message, load_conversation
from entropy_sampler.console.trace import Trace
from entropy_sampler.errors import (
    EntropySamplerError,
    PromptError,
    PromptTooLongError,
    SettingsError,
)
from entropy_sampler.events import Finished
from entropy_sampler.files.paths import user_path
from entropy_sampler.prompt.inputs import ChatPrompt
from entropy_sampler.prompt.manuscript import instruction_for, with_instruction
from entropy_sampler.prompt.truncation import first_turn_to_keep
from entropy_sampler.sampler import EntropySampler
from entropy_sampler.terminal import counted, notice

# name: (arguments, help). `Chat._do_NAME` implements each.
_COMMANDS = {
    "set": ("[NAME [VALUE]]", "Change a setting, show one, or list those that are changed"),
    "preset": ("[NAME]", "Apply a preset, or list them"),
    "system": ("[TEXT]", 'Set the system prompt, or show it; "" removes it'),
    "retry": ("", "Regenerate the last reply"),
    "undo": ("", "Remove your last message and its reply"),
    "clear": ("", "Start a new conversation, with the same system prompt and settings"),
    "save": ("[FILE]", "Save the conversation; without a name, to the last file"),
    "load": ("FILE", "Continue a saved conversation"),
    "help": ("", "List the commands"),
    "exit": ("", "Quit (also Ctrl-D)"),
}
_KEYS = """\
For several lines: Alt-Enter, a \\ at a line's end, or \"\"\" around them.
Ctrl-C stops a reply. To begin a message with /, type //."""
_MAX_EARLIER_TEXTS = 16
_MAX_EARLIER_TEXT_LENGTH = 16_384
_SETTINGS = {field.name: field for field in dataclasses.fields(Settings)}


class _ExitError(Exception):
    """Ends the chat."""


class Chat:
    """A chat session. An unsaved conversation goes to `autosave_file` when it is closed."""

    def __init__(
        self,
        sampler: EntropySampler,
        system: str | None,
        trace: Trace | None,
        autosave_file: Path | None,
    ) -> None:
        self.has_failed = False
        self._sampler = sampler
        self._trace = trace
        self._conversation = Conversation(system)
        self._first_turn = 0  # The oldest turn that is still in the prompt.
        self._retries = 0  # In the whole session, so that no two retries share a seed.
        self._replaced: list[str] = []  # The replies that retries of this turn have replaced.
        self._file: Path | None = None
        self._saved: list[Message] = []
        self._autosave_file = autosave_file

    @staticmethod
    def completions() -> dict[str, Iterable[str]]:
        following: dict[str, Iterable[str]] = {"set": _SETTINGS, "preset": named_presets()}
        return {f"/{name}": following.get(name, ()) for name in _COMMANDS}

    def run(self, entries: Iterable[str]) -> None:
        """Handles each message or command. One that fails prints its error and changes nothing."""
        try:
            for entry in entries:
                try:
                    self._handle(entry)
                except _ExitError:
                    break
                except BrokenPipeError:
                    raise
                except (EntropySamplerError, OSError) as error:
                    notice(f"error: {error}")
                    self.has_failed = True
        finally:
            self._autosave()

    def _handle(self, entry: str) -> None:
        if "\0" in entry or entry.encode(errors="replace").decode() != entry:
            raise PromptError("that line is not UTF-8 text.")
        if entry.startswith("/") and not entry.startswith("//"):
            name, argument = _split_word(entry[1:])
            name = "exit" if name.lower() == "quit" else name.lower()
            if name not in _COMMANDS:
                raise PromptError(f"there is no command /{name:.40}. /help lists them.")
            command = getattr(self, f"_do_{name}")
            if _COMMANDS[name][0]:
                command(argument)
            elif argument:
                raise PromptError(f"/{name} takes no argument.")
            else:
                command()
        elif entry:
            self._replaced = []
            self._reply(self._conversation.turns, entry.removeprefix("/"))

    def _reply(self, earlier: list[list[Message]], message: str, retry: int = 0) -> None:
        turn = [{"role": "user", "content": message}]
        conversation = Conversation(self._conversation.system, [*earlier, turn])
        prompt = self._truncate(conversation)
        settings, texts, result = self._sampler.settings, [], None
        # With a fixed seed, a retry would generate the same reply.
        seed = (settings.seed + retry) % 2**63 if settings.seed >= 0 else None
        trace = self._trace and dataclasses.replace(self._trace, settings=settings)
        earlier_texts = (*settings.earlier_texts, *self._replaced)[-_MAX_EARLIER_TEXTS:]
        stream = self._sampler.stream(
            prompt,
            candidates=bool(trace),
            seed=seed,
            context_shift=True if settings.notes else None,
            earlier_texts=earlier_texts if self._replaced else None,
        )
        with closing(stream), _catching_interrupts() as interrupted:
            events = takewhile(lambda _: not interrupted.is_set(), stream)
            for event in display.with_text(display.with_prompt_progress(events), trace):
                texts.append(event.text)
                result = event.result if isinstance(event, Finished) else None
            turn.append({"role": "assistant", "content": "".join(texts)})
            if texts or not retry:  # A retry that wrote nothing replaces nothing.
                self._conversation = conversation
        if result is None:
            notice("Stopped. The conversation so far is kept.")
            return
        self._trace = trace and dataclasses.replace(trace, has_legend=False)
        display.report_ending(result)

    def _truncate(self, conversation: Conversation) -> list[Message]:
        """The messages to send, without the oldest turns if there would be no room for a reply."""
        limit, settings = self._sampler.max_length, self._sampler.settings

        def messages(first: int) -> list[Message]:
            # Mistral's templates refuse the empty reply that Ctrl-C can leave.
            return [m | {"content": m["content"] or "..."} for m in conversation.messages(first)]

        def length_from(first: int) -> int:
            instruction = instruction_for(settings.direction, "", settings.rewrite)
            told = with_instruction(ChatPrompt(messages(first)), instruction)
            return len(self._sampler.encode(with_system_text(told.messages, settings.style)))

        if settings.recall or settings.notes:  # Only the prompt layer knows what room those take.
            return messages(0)
        last = len(conversation.turns) - 1
        kept = min(self._first_turn, last)
        first = first_turn_to_keep(
            length_from, kept, last, limit=limit, max_tokens=settings.max_tokens
        )
        if not settings.context_shift and (length := length_from(first)) >= limit:
            raise PromptTooLongError(f"{length} + 1", limit)
        if first > kept:
            notice(
                f"The context is full, so the model no longer sees the oldest {first} of "
                f"{last + 1} turns. /save keeps them all."
            )
        self._first_turn = first
        return messages(first)

    def _do_set(self, argument: str) -> None:
        if "=" in _split_word(argument)[0]:
            argument = argument.replace("=", " ", 1)
        name, value = _split_word(argument)
        name, value = name.lower().lstrip("-").replace("-", "_"), value.removeprefix("= ")
        settings = self._sampler.settings
        if value or (name and name not in _SETTINGS):
            changed = settings.updated({name: _parse_value(name, value)})
            self._apply_settings(changed)
            notice(f"{name} = {_show(getattr(changed, name))}")
        elif name:
            about = _SETTINGS[name].metadata["description"]
            notice(f"{name} = {_show(getattr(settings, name))}\n{about}")
        else:
            self._list_settings()

    def _do_preset(self, name: str) -> None:
        if not name:
            notice(f"Presets: {', '.join(named_presets())}")
            return
        self._apply_settings(build_settings(_unquoted(name), {}, self._sampler.settings))
        self._list_settings()

    def _apply_settings(self, settings: Settings) -> None:
        """Opens an empty stream first, to catch errors that need the model, as in a grammar."""
        self._sampler.stream([0], **vars(settings)).close()
        if self._trace and settings.strategy != self._sampler.settings.strategy:
            self._trace = dataclasses.replace(self._trace, has_legend=True)
        self._sampler.settings = settings

    def _list_settings(self) -> None:
        values, defaults = vars(self._sampler.settings), vars(Settings())
        listed = (name for name in values if name == "alpha" or values[name] != defaults[name])
        notice(", ".join(f"{name} = {_show(values[name])}" for name in listed))

    def _do_system(self, text: str) -> None:
        if text:
            self._conversation.system = None if text in ('""', "''") else text
        notice(f"System prompt: {self._conversation.system or 'none'}")

    def _do_retry(self) -> None:
        *earlier, last = self._conversation.turns or [[]]
        if not last or last[0]["role"] != "user":
            raise PromptError("there is no reply to regenerate.")
        self._retries += 1
        if self._sampler.settings.divergence:
            self._replaced += [reply["content"][:_MAX_EARLIER_TEXT_LENGTH] for reply in last[1:]]
        self._reply(earlier, last[0]["content"], self._retries)

    def _do_undo(self) -> None:
        if not self._conversation.turns:
            raise PromptError("there is nothing to undo.")
        notice(f"Removed: {self._conversation.turns.pop()[0]['content']:.200}")
        self._first_turn, self._replaced = 0, []  # The turns that it pushed out may fit again.

    def _do_clear(self) -> None:
        self._switch_to(Conversation(self._conversation.system), None)
        notice("Cleared.")

    def _switch_to(self, conversation: Conversation, file: Path | None) -> None:
        self._autosave()
        self._conversation, self._saved, self._file = conversation, conversation.messages(), file
        self._first_turn, self._replaced = 0, []

    def _autosave(self) -> None:
        conversation = self._conversation
        if self._autosave_file and conversation.turns and conversation.messages() != self._saved:
            try:
                conversation.save_as_newest(self._autosave_file)
                notice(f"The unsaved conversation is in {self._autosave_file}.")
            except (OSError, EntropySamplerError) as error:
                notice(f"warning: the unsaved conversation could not be kept: {error}")

    def _do_save(self, name: str) -> None:
        if (path := user_path(_unquoted(name)) if name else self._file) is None:
            raise PromptError("/save needs a file name.")
        if copy := self._conversation.save_over(path, self._saved if path == self._file else []):
            notice(f"{path} held another conversation, which is now {copy}.")
        self._file, self._saved = path, self._conversation.messages()
        self._sampler.save_prompt_cache()
        notice(f"Saved to {path}.")

    def _do_load(self, name: str) -> None:
        if not name:
            raise PromptError("/load needs a file name.")
        self._switch_to(load_conversation(path := user_path(_unquoted(name))), path)
        turns = self._conversation.turns
        notice(f"Loaded {counted(len(turns), 'turn')} from {path}.")
        self._do_system("")
        for message in turns[-1] if turns else ():
            notice(f"{message['role']}: {message['content']}")

    def _do_help(self) -> None:
        for name, (arguments, description) in _COMMANDS.items():
            notice(f"{f'/{name} {arguments}':<22}{description}")
        notice(_KEYS)

    def _do_exit(self) -> None:
        raise _ExitError


@contextmanager
def _catching_interrupts() -> Iterator[threading.Event]:
    """Turns Ctrl-C into a flag, since a KeyboardInterrupt in mid-step would lose the KV cache."""
    flag = threading.Event()
    before = signal.signal(signal.SIGINT, lambda *_: flag.set())
    try:
        yield flag
    finally:
        signal.signal(signal.SIGINT, before)


def _split_word(text: str) -> tuple[str, str]:
    word, *rest = text.split(maxsplit=1) or [""]
    return word, "".join(rest)


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def _parse_value(name: str, text: str) -> object:
    """Parses lists, maps and quoted strings as JSON. `Settings` converts any other string."""
    is_text = name in _SETTINGS and _SETTINGS[name].type is str
    if not text.startswith('"' if is_text else ("[", "{", '"')):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise SettingsError(f"the value of {name} is not valid JSON.") from None


def _show(value: object) -> str:
    return f"{json.dumps(value, ensure_ascii=False):.200}"
