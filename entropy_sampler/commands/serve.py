"""`entropy-sampler serve`."""

import os
from functools import partial

from entropy_sampler.commands import flags
from entropy_sampler.commands.flags import Given, with_flags
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.presets import build_settings
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import SettingsError
from entropy_sampler.server.options import API_KEY_VARIABLE, ServerOptions


@with_flags("options", LoadOptions)
@with_flags("settings", Settings)
@with_flags("server", ServerOptions)
def serve(
    *,
    chat_template: flags.ChatTemplateFlag = None,
    preset: flags.PresetFlag = None,
    server: Given,
    settings: Given,
    options: Given,
) -> None:
    """Serve OpenAI's and llama.cpp's HTTP APIs.

    The sampling flags set the defaults for requests.

    \b
    entropy-sampler serve --ctx-size 8192
    entropy-sampler serve --host 0.0.0.0 --api-key KEY --preset wave
    """
    listed = os.environ.get(API_KEY_VARIABLE)
    lines = [line.strip("\ufeff \t") for line in (listed or "").splitlines()]
    keys = [] if listed is None else [*filter(None, lines)] or [""]
    chosen = ServerOptions().updated({"api_key": keys, **server})
    if not all(key.strip() for key in chosen.api_key):
        raise SettingsError(f"the API key is empty. Give --api-key or {API_KEY_VARIABLE} a value.")
    load, defaults = LoadOptions().updated(options), partial(build_settings, preset, settings)
    defaults()  # Report a mistake before the model loads.
    template = flags.read_chat_template(chat_template)

    from entropy_sampler.server import run

    run.serve(chosen, load, defaults, template)
