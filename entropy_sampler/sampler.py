"""The Python API."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self

from entropy_sampler.engine.cursor import needs_snapshots
from entropy_sampler.engine.job import Job
from entropy_sampler.engine.prompt_cache import PromptCache, check_is_ours
from entropy_sampler.engine.request import Request, check_settings, number_choices
from entropy_sampler.errors import GenerationError, PromptError, SettingsError, StorageError
from entropy_sampler.events import Event, Finished, Result, Token
from entropy_sampler.machine import user_path
from entropy_sampler.options import LoadOptions
from entropy_sampler.presets import build_settings, model_defaults
from entropy_sampler.provision.identity import adaptation_fingerprint
from entropy_sampler.sampling.rows import Row
from entropy_sampler.settings import DEFAULT_ALPHA, Settings, UnsetAlpha
from entropy_sampler.startup.assembly import open_engine, warn_of_idle_settings
from entropy_sampler.startup.fitting import fit_to_gpus
from entropy_sampler.startup.loading import open_model, uses_gpu
from entropy_sampler.startup.sizes import Load
from entropy_sampler.terminal import notice
from entropy_sampler.text.fitting import Fitted, PromptFitter
from entropy_sampler.text.prompts import PromptEncoder, sort_prompt
from llama_capi import StateError

Prompt = str | Sequence[Mapping[str, str]] | Sequence[int]
_PARALLEL = 2  # So that one unfinished stream does not hold up the next call.
_Inbox = deque[tuple[int, Event | GenerationError]]


class EntropySampler:
    """A loaded model that writes with look-ahead.

    `model` is a GGUF file, a folder of safetensors, `owner/repo` or `owner/repo:QUANT`; what is
    missing is fetched. So is `scout_model`, a small model that measures H in its place.
    `chat_template` is Jinja source, or a name such as `chatml`. `preset` and any setting, such
    as `top_k=12`, become this sampler's defaults. The loading options, such as `n_ctx`, `threads`
    and `draft_model`, are keywords too. Calls from several threads take turns.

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
        asked = build_settings(preset, settings)  # A mistake is reported before the model loads.
        loading |= {"attention": True} if asked.reads_attention else {}
        if adapters := loading.get("lora"):
            listed = adapters if isinstance(adapters, list | tuple) else [adapters]
            loading["lora"] = [_as_text("lora", path) for path in listed]
        cache_file = None
        if prompt_cache and prompt_cache is not True:
            check_is_ours(
                cache_file := user_path(_as_text("prompt_cache", prompt_cache)).absolute()
            )
        named = {"model": model, "lib": lib, "scout_model": scout_model}
        named |= {name: loading.get(name) for name in ("profile", "draft_model")}
        paths = {name: _as_text(name, path) for name, path in named.items() if path is not None}
        options = LoadOptions().updated(loading | paths)
        options = fit_to_gpus(options, Load(_PARALLEL, 3 * bool(prompt_cache), asked.fork_width))
        self._lock = threading.RLock()
        self._abandoned: deque[Job] = deque()
        self._last_prompt: list[int] = []
        self._warn_once = cache(notice)
        self._cache: PromptCache | None = None
        self._model = open_model(options)
        try:
            suggested = model_defaults(self._model.metadata)
            self.settings = build_settings(preset, settings, suggested)
            self._engine = open_engine(
                self._model,
                options,
                fork_width=self.settings.fork_width,
                parallel=_PARALLEL,
                # The last prompt, its text, and for a recurrent model its stem.
                cached_prefixes=2 + needs_snapshots(self._model) if prompt_cache else 0,
                needs_costs=self.settings.forks and not self.settings.fork_width,
            )
            warn_of_idle_settings(self.settings, options)
            self.max_length = self._engine.limits.max_length
            """The most tokens that a prompt and its text may have together."""
            self._encoder = PromptEncoder(self._model, self.max_length, chat_template, options)
            if cache_file:
                on_gpu = uses_gpu(self._model, options)
                self._cache = PromptCache(
                    cache_file,
                    self._engine,
                    on_gpu=on_gpu,
                    adaptation=adaptation_fingerprint(options),
                )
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
        suffix: str | None = None,
        future_score: Callable[[Row], float] | None = None,
        candidates: bool = True,
        preset: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> Generator[Event, None, None]:
        """Events as the text is written, ending with `Finished`. Close it to cancel.

        A string goes through the chat template, unless `raw` is set or the model has none.
        `prompt` may also be a list of messages, or of token ids. Without `candidates`, steps list
        none, which is a little faster. Bad input raises here and not on the first event.

        `suffix` is what follows the text to write, and makes a string raw unless there is a
        `system`. `future_score` takes the place of H: it maps the logits after a candidate to a
        number from 0 to 1.
        """
        chosen = self._settings_for(max_new_tokens, preset, settings, future_score)
        inbox: _Inbox = deque()
        with self._lock:
            self._check_open()
            tokens, framing = self._fit(prompt, chosen, system, raw, suffix)
            request = Request(
                tokens,
                chosen,
                lists_candidates=candidates,
                framing=framing,
                future_score=future_score,
            )
            job = self._engine.prepare(request, lambda event: inbox.append((0, event)))
        return self._events_of(job, inbox)

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int | None = None,
        *,
        system: str | None = None,
        raw: bool | Sequence[bool] = False,
        suffix: str | None = None,
        future_score: Callable[[Row], float] | None = None,
        parallel: int = 8,
        preset: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> Generator[tuple[int, Result], None, None]:
        """Writes a text for each prompt, and yields its index and result as each one finishes.

        Up to `parallel` texts share each decode. `raw` is for all prompts, or has one value for
        each. A prompt that is given twice gets two different texts. Every prompt is checked
        here, before any text is written. The other arguments are those of `stream`.
        """
        if isinstance(prompts, str | bytes | Mapping):
            raise PromptError("generate_many takes a list of prompts. For one, use generate.")
        if not isinstance(parallel, int) or parallel < 1:
            raise SettingsError(f"parallel must be a whole number from 1, not {parallel!r}.")
        chosen = self._settings_for(max_new_tokens, preset, settings, future_score)
        prompts = list(prompts)
        raws = list(raw) if isinstance(raw, Sequence) else [raw] * len(prompts)
        if len(raws) != len(prompts):
            raise PromptError(f"raw has {len(raws)} values for {len(prompts)} prompts.")
        shared = Request(
            [], chosen, lists_candidates=False, future_score=future_score, parallel=parallel
        )
        requests: list[Request] = []
        with self._lock:
            self._check_open()
            check_settings(chosen, self._model.vocab)
            for number, (prompt, is_raw) in enumerate(zip(prompts, raws, strict=True), 1):
                try:
                    tokens, framing = self._fit(prompt, chosen, system, is_raw, suffix)
                except PromptError as error:
                    raise PromptError(f"prompt {number} of {len(prompts)}: {error}") from error
                requests.append(replace(shared, prompt=tokens, framing=framing))
        return self._results_of(number_choices(requests), parallel)

    def encode(self, prompt: Prompt, *, system: str | None = None, raw: bool = False) -> list[int]:
        """The prompt's tokens, before any cut or healing."""
        with self._lock:
            self._check_open()
            messages, pieces = sort_prompt(prompt, self._encoder, system, raw)
            if messages:
                return self._encoder.encode_chat(messages)
            return self._encoder.encode_pieces(pieces) if pieces else []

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

    def _settings_for(
        self,
        max_new_tokens: int | None,
        preset: str | os.PathLike[str] | None,
        changes: dict[str, Any],
        future_score: object,
    ) -> Settings:
        if future_score is not None and not callable(future_score):
            raise SettingsError("future_score must be a function of a row of logits.")
        if max_new_tokens is not None:
            if changes.get("max_tokens") is not None:
                raise SettingsError("max_new_tokens and max_tokens are one setting. Give one.")
            changes["max_tokens"] = max_new_tokens
        settings = build_settings(preset, changes, self.settings)
        if future_score and isinstance(settings.alpha, UnsetAlpha):  # It asks for look-ahead.
            return replace(settings, alpha=DEFAULT_ALPHA)
        return settings

    def _fit(
        self, prompt: Prompt, settings: Settings, system: str | None, raw: bool, suffix: str | None
    ) -> Fitted:
        if not isinstance(suffix, str | None):
            raise PromptError(f"a suffix is a string, not {type(suffix).__name__}.")
        raw = raw or (bool(suffix) and isinstance(prompt, str) and system is None)
        messages, pieces = sort_prompt(prompt, self._encoder, system, raw)
        fitter = PromptFitter(self._encoder, settings, suffix or "")
        if messages:
            return fitter.chat(messages)
        return fitter.raw(pieces)

    def _events_of(self, job: Job, inbox: _Inbox) -> Generator[Event, None, None]:
        # Once the window has moved, the prompt's state is no longer there to save.
        is_to_save = job.request.settings.context_shift
        with closing(self._run(iter([job]), 1, inbox, 1)) as events:
            for _, event in events:
                if is_to_save and isinstance(event, Token):
                    is_to_save = False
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
        going: dict[int, Job] = {}
        waiting = deque(range(count))
        try:
            while going or waiting:
                while waiting and len(going) < parallel:
                    with self._lock:
                        self._check_open()
                        going[waiting.popleft()] = job = self._engine.submit(next(jobs))
                        self._last_prompt = job.request.prompt
                        for warning in job.output.warnings:
                            self._warn_once(f"warning: {warning}")
                while not inbox:
                    self._step()
                index, event = inbox.popleft()
                if isinstance(event, GenerationError):
                    raise event
                if isinstance(event, Finished):
                    del going[index]
                yield index, event
        finally:
            # The garbage collector may close a stream in the middle of a step.
            self._abandoned.extend(going.values())

    def _step(self) -> None:
        with self._lock:
            while self._abandoned:
                self._engine.cancel(self._abandoned.popleft())
            self._engine.step()


def _as_text(name: str, path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise SettingsError(f"{name} must be a name or a path, not {type(path).__name__}.")
    return os.fsdecode(path)
