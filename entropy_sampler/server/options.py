"""The server's own options and limits."""

from dataclasses import dataclass
from pathlib import Path

from entropy_sampler.config.declared import Declared, declare
from entropy_sampler.files.paths import data_folder, user_path

API_KEY_VARIABLE = "ENTROPY_SAMPLER_API_KEY"

MAX_BODY_BYTES = 8 * 1024 * 1024
MAX_JSON_DEPTH = 200  # The parser's own limit.
MAX_JSON_ITEMS = 400_000
"""Strings, arrays and objects. Numbers cost far less, and the body's size bounds them."""
MAX_CHOICES = 128
MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_TOOL_NAME_LENGTH = 128
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_LOGPROBS = 20
MAX_N_PROBS = 100
MAX_CONTEXT_SHIFT_TOKENS = 32_768
MAX_INFILL_FILES = 1024
MAX_BIASED_CHARACTERS = 100_000
MAX_BREAKERS = 256
MAX_BUFFERED_ENTRIES = 1_000_000
"""The candidates and logprobs that one request may keep in memory."""
CACHED_PREFIXES = 32


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Declared):
    host: str = declare("127.0.0.1", "The address to listen on. Default: loopback only.")
    port: int = declare(8080, "The port. 0 picks a free one.", ge=0, le=65535)
    parallel: int = declare(
        8,
        "Completions generated at once. The rest are queued.",
        ge=1,
        le=64,
        flags=("--parallel", "-np"),
    )
    max_queue: int = declare(
        256, "Completions that may be queued. More get a 429.", ge=0, le=100_000
    )
    repeatable: bool = declare(
        False, "Make a seed always give the same text, by turning off batching and prompt caching."
    )
    prompt_cache: str | None = declare(
        None, "A folder in which to keep cached prompts across a restart. They are not encrypted."
    )
    prompt_cache_size: int = declare(
        4096, "The most that --prompt-cache may hold, in MiB.", ge=1, le=1 << 24
    )
    alias: str | None = declare(
        None, "The model's name in responses. Default: its file name.", flags=("--alias", "-a")
    )
    whole_presets: bool = declare(
        False, "Ignore requests' sampling fields, for clients that always send all of them."
    )
    slots: bool = declare(True, "Serve /slots, which tells how busy the server is.")
    ui: bool = declare(True, "Serve the playground.")
    stories: str | None = declare(
        None, "The folder of the playground's stories. Default: one in your user data folder."
    )
    api_key: tuple[str, ...] = declare(
        (),
        "An API key to accept. Only clients with the same key share cached prompts. "
        f"Default: each line of ${API_KEY_VARIABLE}, else none.",
    )
    cors_origin: tuple[str, ...] = declare(
        (), "A web page's origin that may call the server; null is a local file, * is any."
    )
    allow_host: tuple[str, ...] = declare(
        (), "A host name by which clients reach the server; * is any."
    )

    @property
    def stories_folder(self) -> Path:
        return user_path(self.stories) if self.stories else data_folder() / "stories"
