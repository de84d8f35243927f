"""Errors whose message is meant for the user: it gives the cause and what to do."""

import re
import shlex
import sys


class EntropySamplerError(Exception):
    """The base of this package's errors."""


class SettingsError(EntropySamplerError, ValueError):
    """A setting or preset is unknown, or a value is out of range."""


class PromptError(EntropySamplerError, ValueError):
    """The prompt is empty, too long, unreadable, or refused by the chat template."""


class PromptTooLongError(PromptError):
    def __init__(self, tokens: int | str, limit: int, advice: str = "") -> None:
        super().__init__(tokens, limit, advice)

    def __str__(self) -> str:
        tokens, limit, advice = self.args
        return f"the prompt has {tokens} tokens, but the context holds {limit}. " + (
            advice
            or "Shorten it, raise --ctx-size if the model allows, or truncate it with "
            "--context-shift (context_shift in a request)."
        )


class ModelError(EntropySamplerError):
    """The model cannot be found, fetched, converted or loaded."""


class LibraryError(EntropySamplerError):
    """No usable libllama can be found, fetched or built."""


class StorageError(EntropySamplerError):
    """A file or the cache folder cannot be written, or must not be."""


class GenerationError(EntropySamplerError):
    """Generation failed part-way, or the sampler is closed."""


class ConstraintError(GenerationError):
    """A grammar turned out, part-way, to be too complex to follow."""


class TuningError(EntropySamplerError):
    """A tuning run's folder, cluster or judge cannot be used."""


def how_to_install(extra: str) -> str:
    """The pip command for an extra. It names this Python, since another's pip would not help."""
    from importlib.metadata import requires

    # The packages are named, since the project may have come from a wheel, git or a folder.
    needed = (line.partition(";") for line in requires("entropy-sampler") or ())
    packages = [name.strip() for name, _, marker in needed if re.search(rf"['\"]{extra}\b", marker)]
    return f"Run: {shlex.join([sys.executable, '-m', 'pip', 'install', *packages])}"
