"""The Python API."""

import operator
import os
import threading
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, Self

from entropy_sampler.engine.cursor import needs_snapshots
from entropy_sampler.engine.job import Job
from entropy_sampler.engine.prompt_cache import PromptCache, check_is_ours
from entropy_sampler.engine.request import Request
from entropy_sampler.errors import GenerationError, PromptError, SettingsError, StorageError
from entropy_sampler.events import Event, Finished
from entropy_sampler.machine import user_path
from entropy_sampler.options import LoadOptions
from entropy_sampler.presets import build_settings, model_defaults
from entropy_sampler.startup.assembly import open_engine, warn_of_idle_veto
from entropy_sampler.startup.loading import open_model, uses_gpu
from entropy_sampler.terminal import notice
from entropy_sampler.text.prompts import PromptEncoder
from llama_capi import StateError

Prompt = str | Sequence[Mapping[str, str]] | Sequence[int]


class EntropySampler:
    """A loaded model that writes with look-ahead.

    `model` is a GGUF file, a folder of safetensors, `owner/repo` or `owner/repo:QUANT`; what is
    missing is fetched. So is `scout_model`, a small model that measures H in its place.
    `chat_template` is Jinja source. `preset` and any setting, such as `top_k=12`, become this
    sampler's defaults. The loading options, such as `n_ctx`, `threads` and `n_gpu_layers`, are
    keywords too. Calls from several threads take turns.

    With `prompt_cache=True`, what a prompt shares with the last text is not read again. With a
    path, the last prompt's state is also kept in that file, for the next sampler.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        lib: str | os.PathLike[str] | None = None,
        scout_model: str | os.PathLike[str] | None = None,
        chat_template: str | None = None,
        preset: str | os.PathLike[str] | None = None,
        prompt_cache: bool | str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        loading = {name: settings.pop(name) for name in vars(LoadOptions()) if name in settings}
        build_settings(preset, settings)  # A mistake is reported before the model loads.
        cache_file = None
        if prompt_cache and prompt_cache is not True:
            check_is_ours(
                cache_file := user_path(_as_text("prompt_cache", prompt_cache)).absolute()
            )
        named = {"model": model, "lib": lib, "scout_model": scout_model}
        paths = {name: _as_text(name, path) for name, path in named.items() if path is not None}
        options = LoadOptions().updated(loading | paths)
        self._lock = threading.RLock()
        self._abandoned: deque[Job] = deque()
        self._last_prompt: list[int] = []
        self._cache: PromptCache | None = None
        self._model = open_model(options)
        try:
            suggested = model_defaults(self._model.metadata)
            self.settings = build_settings(preset, settings, suggested)
            # Two at once, so that one unfinished stream does not hold up the next call.
            self._engine = open_engine(
                self._model,
                options,
                fork_width=self.settings.fork_width,
                parallel=2,
                # The last prompt, its text, and for a recurrent model its stem.
                cached_prefixes=2 + needs_snapshots(self._model) if prompt_cache else 0,
            )
            warn_of_idle_veto(self.settings, options)
            self.max_length = self._engine.limits.max_length
            """The most tokens that a prompt and its text may have together."""
            self._encoder = PromptEncoder(self._model, self.max_length, chat_template)
            if cache_file:
                on_gpu = uses_gpu(self._model, options)
                self._cache = PromptCache(cache_file, self._engine, on_gpu=on_gpu)
                self._cache.load()
        except BaseException:
            self._model.close()
            raise

    def generate(self, prompt: Prompt, max_new_tokens: int | None = None, **options: Any) -> str:
        """The whole text. It takes the arguments of `stream`."""
        options["candidates"] = False
        with closing(self.stream(prompt, max_new_tokens, **options)) as events:
            return "".join(event.text for event in events)

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = None,
        *,
        system: str | None = None,
        raw: bool = False,
        candidates: bool = True,
        preset: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> Generator[Event, None, None]:
        """Events as the text is written, ending with `Finished`. Close it to cancel.

        A string goes through the chat template, unless `raw` is set or the model has none.
        `prompt` may also be a list of messages, or of token ids. Without `candidates`, steps list
        none, which is a little faster. Bad input raises here and not on the first event.
        """
        if max_new_tokens is not None:
            if settings.get("max_tokens") is not None:
                raise SettingsError("max_new_tokens and max_tokens are one setting. Give one.")
            settings["max_tokens"] = max_new_tokens
        chosen = build_settings(preset, settings, self.settings)
        inbox: deque[Event | GenerationError] = deque()
        with self._lock:
            self._check_open()
            request = Request(
                self._encode(prompt, system, raw), chosen, lists_candidates=candidates
            )
            return self._drain(self._engine.prepare(request, inbox.append), inbox)

    def encode(self, prompt: Prompt, *, system: str | None = None, raw: bool = False) -> list[int]:
        """The tokens that `stream` would read for this prompt."""
        with self._lock:
            self._check_open()
            return self._encode(prompt, system, raw)

    def save_prompt_cache(self) -> None:
        """Writes the `prompt_cache` file now, as `close` does. A failure is only a warning."""
        with self._lock:
            try:
                if self._cache is not None and not self._model.closed:
                    self._cache.save(self._last_prompt)
            except (OSError, StorageError, StateError) as error:
                notice(f"warning: the prompt cache was not saved: {error}")

    def close(self) -> None:
        """Frees the model. Unfinished streams raise `GenerationError`."""
        with self._lock, self._model:
            try:
                self.save_prompt_cache()
            finally:
                self._engine.fail_all(GenerationError("the sampler was closed."))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._model.closed:
            raise GenerationError("the sampler is closed. Make a new one.")

    def _encode(self, prompt: Any, system: str | None, raw: bool) -> list[int]:
        if isinstance(prompt, str):
            is_chat = system is not None or self._encoder.template_source is not None
            if is_chat and not raw:
                prompt = [{"role": "user", "content": prompt}]
        elif isinstance(prompt, bytes | Mapping) or not hasattr(prompt, "__len__"):
            raise PromptError("a prompt is a string, a list of messages, or a list of token ids.")

        if len(prompt) and all(isinstance(item, Mapping) for item in prompt):
            if raw:
                raise PromptError("messages need the chat template. Drop `raw`, or give a string.")
            opening = [] if system is None else [{"role": "system", "content": system}]
            return self._encoder.encode_chat([*opening, *prompt])
        if system is not None:
            raise PromptError("a raw prompt has no place for a system prompt. Drop one of them.")
        if isinstance(prompt, str):
            return self._encoder.encode_raw(prompt)
        try:
            return [operator.index(token) for token in prompt]
        except TypeError:
            raise PromptError("a prompt that is a list holds messages, or token ids.") from None

    def _drain(
        self, job: Job, inbox: deque[Event | GenerationError]
    ) -> Generator[Event, None, None]:
        try:
            with self._lock:
                self._check_open()
                self._engine.submit(job)
                self._last_prompt = job.request.prompt
            while True:
                while not inbox:
                    self._step()
                event = inbox.popleft()
                if isinstance(event, GenerationError):
                    raise event
                yield event
                if isinstance(event, Finished):
                    return
        finally:
            # The garbage collector may close a stream in the middle of a step.
            self._abandoned.append(job)

    def _step(self) -> None:
        with self._lock:
            while self._abandoned:
                self._engine.cancel(self._abandoned.popleft())
            self._engine.step()


def _as_text(name: str, path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise SettingsError(f"{name} must be a name or a path, not {type(path).__name__}.")
    return os.fsdecode(path)
