"""The Python API."""

import operator
import os
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self

from entropy_sampler.config.method import DEFAULT_ALPHA, UnsetAlpha
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.presets import build_settings
from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.job import Job
from entropy_sampler.engine.plan import plan
from entropy_sampler.engine.request import Request, number_choices
from entropy_sampler.errors import GenerationError, PromptError, SettingsError, StorageError
from entropy_sampler.events import Event, Finished, Result, Token
from entropy_sampler.files.lorebooks import read_notes
from entropy_sampler.files.paths import user_path
from entropy_sampler.prompt.inputs import ChatPrompt, RawPrompt
from entropy_sampler.runtime.loader import Runtime
from entropy_sampler.runtime.prompt_cache import PromptCache, check_cache_path
from entropy_sampler.runtime.sizes import Capacity
from entropy_sampler.sampling.futures import ScoreFunction
from entropy_sampler.terminal import notice
from llama_capi import StateError

Prompt = str | Sequence[Mapping[str, str]] | Sequence[int]
_PARALLEL = 2  # So that one unfinished stream does not hold up the next call.
_CACHED_PREFIXES = 3  # A prompt, its completion, and a recurrent model's state before the end.
_Inbox = deque[tuple[int, Event | GenerationError]]


class EntropySampler:
    """A loaded model that generates text with look-ahead.

    `model` is a GGUF file, a folder of safetensors, `owner/repo` or `owner/repo:QUANT`. It is
    downloaded if necessary. `chat_template` is Jinja source, or a name such as `chatml`. `preset`
    and any setting, such as `top_k=12`, become this sampler's defaults. The loading options, such
    as `n_ctx`, `threads` and `draft_model`, are keywords too. Calls from several threads take
    turns.

    With `prompt_cache=True`, a prefix that a prompt shares with the last request is not prefilled
    again. With a path, the last prompt's KV state is also saved there, for the next sampler.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        lib: str | os.PathLike[str] | None = None,
        chat_template: str | None = None,
        preset: str | os.PathLike[str] | None = None,
        prompt_cache: bool | str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        loading = {name: settings.pop(name) for name in vars(LoadOptions()) if name in settings}
        if adapters := loading.get("lora"):
            listed = adapters if isinstance(adapters, list | tuple) else [adapters]
            loading["lora"] = [_as_text("lora", path) for path in listed]
        paths = {"model": model, "lib": lib}
        paths |= {name: loading.get(name) for name in ("profile", "draft_model")}
        loading |= {name: _as_text(name, path) for name, path in paths.items() if path is not None}
        if not isinstance(chat_template, str | None):
            raise SettingsError("chat_template is Jinja source or a name. Give a file's text.")
        cache_file = None
        if prompt_cache and prompt_cache is not True:
            check_cache_path(cache_file := user_path(_as_text("prompt_cache", prompt_cache)))
        self._lock = threading.RLock()
        self._abandoned: deque[Job] = deque()
        self._last_prompt: list[int] = []
        self._warn_once = cache(notice)
        self._cache: PromptCache | None = None
        _read_notes(settings)
        self._runtime = runtime = Runtime(
            LoadOptions().updated(loading),
            Capacity(_PARALLEL, _CACHED_PREFIXES if prompt_cache else 0),
            partial(build_settings, preset, settings),
            chat_template,
        )
        self.settings = runtime.settings
        self.max_length = runtime.encoder.limit
        """The most tokens that a prompt and its completion may have together."""
        try:
            needs_costs = self.settings.forks and not self.settings.fork_width
            self._engine = runtime.open_engine(needs_costs=needs_costs)
            if cache_file:
                self._cache = PromptCache(cache_file, self._engine, runtime.options)
                self._cache.load()
        except BaseException:
            runtime.close()
            raise

    def generate(self, prompt: Prompt, max_new_tokens: int | None = None, **options: Any) -> str:
        """Returns the whole completion. The arguments are those of `stream`."""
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
        suffix: str | None = None,
        future_score: ScoreFunction | str | None = None,
        candidates: bool = True,
        preset: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> Generator[Event, None, None]:
        """Yields events as text is generated, ending with `Finished`. Close it to cancel.

        A string goes through the chat template, unless `raw` is set or the model has none.
        `prompt` may also be a list of messages, or of token ids. Without `candidates`, steps list
        none, which is a little faster. Bad input raises here and not on the first event.

        `suffix` is the text after the completion, and makes a string raw unless there is a
        `system`. `future_score` replaces the future entropy: it maps the logits after a candidate
        to a number from 0 to 1.
        """
        chosen = self._settings_for(max_new_tokens, preset, settings, future_score)
        inbox: _Inbox = deque()
        with self._lock:
            self._check_open()
            parsed = self._parse_prompt(prompt, system, raw, suffix)
            tokens, layout = self._runtime.encoder.encode(parsed, chosen)
            request = Request(
                tokens,
                chosen,
                lists_candidates=candidates,
                layout=layout,
                future_score=None if isinstance(future_score, str) else future_score,
            )
            job = self._engine.prepare(request, lambda event: inbox.append((0, event)))
        return self._events_of(job, inbox)

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int | None = None,
        *,
        system: str | None = None,
        raw: bool | Iterable[bool] = False,
        suffix: str | None = None,
        future_score: ScoreFunction | str | None = None,
        parallel: int = 8,
        preset: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> Generator[tuple[int, Result], None, None]:
        """Completes each prompt, and yields its index and result as each one finishes.

        Up to `parallel` requests share each batch. `raw` is for all prompts, or has one value for
        each. A prompt that is given twice gets two different completions. Every prompt is checked
        here, before generation starts. The other arguments are those of `stream`.
        """
        if isinstance(prompts, str | bytes | Mapping):
            raise PromptError("generate_many takes a list of prompts. For one, use generate.")
        if not isinstance(parallel, int) or parallel < 1:
            raise SettingsError(f"parallel must be a whole number from 1, not {parallel!r}.")
        chosen = self._settings_for(max_new_tokens, preset, settings, future_score)
        prompts = list(prompts)
        raws = list(raw) if isinstance(raw, Iterable) else [raw] * len(prompts)
        if len(raws) != len(prompts):
            raise PromptError(f"raw has {len(raws)} values for {len(prompts)} prompts.")
        shared = Request(
            [],
            chosen,
            lists_candidates=False,
            future_score=None if isinstance(future_score, str) else future_score,
            parallel=parallel,
        )
        requests: list[Request] = []
        with self._lock:
            self._check_open()
            self._runtime.check_settings(chosen)
            for number, (prompt, is_raw) in enumerate(zip(prompts, raws, strict=True), 1):
                try:
                    parsed = self._parse_prompt(prompt, system, is_raw, suffix)
                    tokens, layout = self._runtime.encoder.encode(parsed, chosen)
                    requests.append(replace(shared, prompt=tokens, layout=layout))
                    plan(requests[-1], self._engine.capabilities)
                except PromptError as error:
                    raise PromptError(f"prompt {number} of {len(prompts)}: {error}") from error
        return self._results_of(number_choices(requests), parallel)

    def encode(self, prompt: Prompt, *, system: str | None = None, raw: bool = False) -> list[int]:
        """The prompt's tokens, before any truncation or token healing."""
        with self._lock:
            self._check_open()
            return self._runtime.encoder.tokenize(self._parse_prompt(prompt, system, raw))

    def save_prompt_cache(self) -> None:
        """Writes the `prompt_cache` file now, as `close` does. A failure is only a warning."""
        with self._lock:
            try:
                if self._cache is not None and not self._runtime.model.closed:
                    self._cache.save(self._last_prompt)
            except (OSError, StorageError, StateError) as error:
                notice(f"warning: the prompt cache was not saved: {error}")

    def close(self) -> None:
        """Frees the model. Unfinished streams raise `GenerationError`."""
        with self._lock, self._runtime:
            try:
                self.save_prompt_cache()
            finally:
                self._engine.fail_all(GenerationError("the sampler was closed."))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._runtime.model.closed:
            raise GenerationError("the sampler is closed. Make a new one.")

    def _settings_for(
        self,
        max_new_tokens: int | None,
        preset: str | os.PathLike[str] | None,
        changes: dict[str, Any],
        future_score: object,
    ) -> Settings:
        if isinstance(future_score, str):
            changes["future_score"] = future_score
        elif future_score is not None and not callable(future_score):
            raise SettingsError("future_score must be a function of a row of logits.")
        if max_new_tokens is not None:
            if changes.get("max_tokens") is not None:
                raise SettingsError("max_new_tokens and max_tokens are one setting. Give one.")
            changes["max_tokens"] = max_new_tokens
        _read_notes(changes)
        settings = build_settings(preset, changes, self.settings)
        if callable(future_score) and isinstance(settings.alpha, UnsetAlpha):  # Even if greedy.
            return replace(settings, alpha=DEFAULT_ALPHA)
        return settings

    def _parse_prompt(
        self, prompt: Any, system: str | None, raw: bool, suffix: str | None = None
    ) -> ChatPrompt | RawPrompt:
        if not isinstance(suffix, str | None):
            raise PromptError(f"a suffix is a string, not {type(suffix).__name__}.")
        if isinstance(prompt, str):
            is_chat = system is not None or (self._runtime.encoder.chat.source and not suffix)
            prompt = [{"role": "user", "content": prompt}] if is_chat and not raw else prompt
        elif isinstance(prompt, bytes | Mapping) or not hasattr(prompt, "__len__"):
            raise PromptError("a prompt is a string, a list of messages, or a list of token ids.")
        if len(prompt) and all(isinstance(item, Mapping) for item in prompt):
            if raw:
                raise PromptError("messages need the chat template. Drop `raw`, or give a string.")
            opening = [] if system is None else [{"role": "system", "content": system}]
            return ChatPrompt([*opening, *prompt], suffix=suffix or "")
        if system is not None:
            raise PromptError("a raw prompt has no place for a system prompt. Drop one of them.")
        try:
            pieces = [prompt] if isinstance(prompt, str) else [*map(operator.index, prompt)]
        except TypeError:
            raise PromptError("a prompt that is a list holds messages, or token ids.") from None
        return RawPrompt(pieces, suffix or "")

    def _events_of(self, job: Job, inbox: _Inbox) -> Generator[Event, None, None]:
        # A context shift destroys the prompt's KV state, so save that at the first token.
        must_save = job.request.settings.context_shift
        with closing(self._run(iter([job]), 1, inbox, 1)) as events:
            for _, event in events:
                if must_save and isinstance(event, Token):
                    must_save = False
                    self.save_prompt_cache()
                yield event

    def _results_of(
        self, requests: list[Request], parallel: int
    ) -> Generator[tuple[int, Result], None, None]:
        inbox: _Inbox = deque()

        def listen(index: int, event: Event | GenerationError) -> None:
            inbox.append((index, event))

        jobs = (self._engine.prepare(r, partial(listen, i)) for i, r in enumerate(requests))
        with closing(self._run(jobs, len(requests), inbox, parallel)) as events:
            for index, event in events:
                if isinstance(event, Finished):
                    yield index, event.result

    def _run(
        self, jobs: Iterator[Job], count: int, inbox: _Inbox, parallel: int
    ) -> Generator[tuple[int, Event], None, None]:
        """Keeps `parallel` of `count` jobs in the engine, and yields what they put in `inbox`."""
        running: dict[int, Job] = {}
        waiting = deque(range(count))
        try:
            while running or waiting:
                while waiting and len(running) < parallel:
                    with self._lock:
                        self._check_open()
                        running[waiting.popleft()] = job = self._engine.submit(next(jobs))
                        self._last_prompt = job.request.prompt
                        for warning in job.plan.warnings:
                            self._warn_once(f"warning: {warning}")
                while not inbox:
                    self._step()
                index, event = inbox.popleft()
                if isinstance(event, GenerationError):
                    raise event
                if isinstance(event, Finished):
                    del running[index]
                yield index, event
        finally:
            # The garbage collector may close a stream in the middle of a step.
            self._abandoned.extend(running.values())

    def _step(self) -> None:
        with self._lock:
            while self._abandoned:
                self._engine.cancel(self._abandoned.popleft())
            self._engine.step()


def _read_notes(settings: dict[str, Any]) -> None:
    if isinstance(notes := settings.get("notes"), os.PathLike):
        settings["notes"] = read_notes(user_path(notes))


def _as_text(name: str, path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise SettingsError(f"{name} must be a name or a path, not {type(path).__name__}.")
    return os.fsdecode(path)
