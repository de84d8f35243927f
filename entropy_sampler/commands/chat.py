"""`entropy-sampler chat`."""

import signal
import sys

import typer

from entropy_sampler.commands import flags
from entropy_sampler.commands.flags import Given, with_flags
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.settings import Settings
from entropy_sampler.files.paths import config_folder
from entropy_sampler.terminal import notice


@with_flags("options", LoadOptions)
@with_flags("settings", Settings)
def chat(
    *,
    system: flags.SystemFlag = None,
    chat_template: flags.ChatTemplateFlag = None,
    preset: flags.PresetFlag = None,
    prompt_cache: flags.PromptCacheFlag = None,
    trace: flags.TraceFlag = False,
    trace_steps: flags.TraceStepsFlag = False,
    settings: Given,
    options: Given,
) -> None:
    """Chat with a model. Type /help for the chat commands.

    \b
    entropy-sampler chat --system "You are a ship's cook." --trace
    printf 'Name a ship.\\n/set alpha 0.5\\n/retry\\n' | entropy-sampler chat
    """
    template = flags.read_chat_template(chat_template)

    from entropy_sampler.console import reader
    from entropy_sampler.console.chat import Chat
    from entropy_sampler.console.trace import Trace
    from entropy_sampler.sampler import EntropySampler

    with EntropySampler(
        chat_template=template,
        preset=preset,
        prompt_cache=prompt_cache or True,
        **options,
        **settings,
    ) as sampler:
        # Fail before the user types if the template is missing or rejects the system prompt.
        sampler.encode([{"role": "user", "content": "Hello."}], system=system)
        tracing = Trace(sampler.settings, trace_steps) if trace or trace_steps else None
        if is_interactive := sys.stdin is not None and sys.stdin.isatty():
            notice("Type a message. /help lists the commands, and Ctrl-D exits.")
            for name in {"SIGHUP", "SIGTERM"} & signal.Signals.__members__.keys():
                # Exit by an exception, so that the chat is saved if the terminal closes.
                signal.signal(signal.Signals[name], lambda number, _: sys.exit(128 + number))
            session = Chat(sampler, system, tracing, config_folder() / "unsaved-chat.json")
            session.run(reader.typed_messages(Chat.completions()))
        else:
            session = Chat(sampler, system, tracing, None)
            session.run(reader.piped_messages())
    if session.has_failed and not is_interactive:
        raise typer.Exit(1)
