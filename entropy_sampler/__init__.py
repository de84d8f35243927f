"""The future-entropy sampler: it chooses a token by what could follow it."""

from typing import TYPE_CHECKING, Any

from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import (
    EntropySamplerError,
    GenerationError,
    LibraryError,
    ModelError,
    PromptError,
    SettingsError,
    StorageError,
)
from entropy_sampler.events import (
    Attention,
    Candidate,
    Event,
    Finished,
    PromptProgress,
    Result,
    Stats,
    Step,
    Token,
)

if TYPE_CHECKING:
    from entropy_sampler.sampler import EntropySampler

__all__ = [
    "Attention",
    "Candidate",
    "EntropySampler",
    "EntropySamplerError",
    "Event",
    "Finished",
    "GenerationError",
    "LibraryError",
    "ModelError",
    "PromptError",
    "PromptProgress",
    "Result",
    "Settings",
    "SettingsError",
    "Stats",
    "Step",
    "StorageError",
    "Token",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # The engine brings NumPy, which `--help` should not wait for.
        if name == "EntropySampler":
            from entropy_sampler.sampler import EntropySampler

            return EntropySampler
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
