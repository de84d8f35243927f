"""What the routes share: the model, the defaults, and the texts in progress."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

from entropy_sampler.engine.request import Request, number_choices
from entropy_sampler.engine.scheduler import Engine
from entropy_sampler.presets import OF_A_RUN, named_presets
from entropy_sampler.service.advice import Advice
from entropy_sampler.service.errors import ApiError
from entropy_sampler.service.fields import GenerationFields
from entropy_sampler.service.generation import Generation
from entropy_sampler.service.metrics import Metrics
from entropy_sampler.service.options import MAX_CHOICES, MAX_ROLLING_TOKENS
from entropy_sampler.service.threads import SideThreads
from entropy_sampler.service.worker import Worker
from entropy_sampler.settings import Settings
from entropy_sampler.text.fitting import Fitted
from entropy_sampler.text.prompts import PromptEncoder

_OF_A_REQUEST = (
    *OF_A_RUN,
    "stop",
    "banned_strings",
    "logit_bias",
    "grammar",
    "json_schema",
    "ignore_eos",
)
_SAMPLING = tuple(name for name in vars(Settings()) if name not in _OF_A_REQUEST)


class Backend:
    def __init__(
        self,
        engine: Engine,
        encoder: PromptEncoder,
        defaults: Settings,
        max_queue: int,
        alias: str | None = None,
        *,
        whole_presets: bool = False,
        is_repeatable: bool = False,
    ) -> None:
        self.engine = engine
        self.encoder = encoder
        self.defaults = defaults
        # Read once, at the start: a request can choose among these, and never names a file.
        self.presets = {name: defaults.updated(values) for name, values in named_presets().items()}
        self.vocab = engine.context.model.vocab
        self.model_name = alias or engine.context.model.path.stem
        # It has llama-server's form, in which a build that does not know its number says 0.
        self.fingerprint = f"b0-{engine.context.model.library.commit}"
        self.started = int(time.time())
        self.threads = SideThreads(lambda: engine.has_work)
        # The number of threads can move the rounding.
        self.worker = Worker(engine, lambda: self.threads.has_large_work and not is_repeatable)
        self.metrics = Metrics(engine)
        self.unfinished = 0
        self._whole_presets = whole_presets
        self._advice = Advice(self.model_name, self.presets)
        self._capacity = engine.limits.parallel + max_queue

    def check_room(self, texts: int = 1) -> None:
        if self.unfinished + texts > self._capacity:
            raise ApiError(
                429,
                f"the queue is full ({self.unfinished} of {self._capacity} texts). Try again.",
                headers={"Retry-After": "5"},
            )

    def check_choices(self, fields: GenerationFields, prompts: int) -> None:
        limit = min(MAX_CHOICES, self._capacity)
        if (choices := prompts * (fields.n or 1)) > limit:
            message = f"the request asks for {choices} texts; the limit is {limit}. Split it."
            raise ApiError(400, message, param="n")

    def settings_for(self, fields: GenerationFields) -> Settings:
        changes = fields.settings(partial(self.encoder.tokenize, parse_special=True))
        base = self.presets.get(fields.preset_name, self.defaults)
        self._advice.on_names(fields)
        # Many clients send a list of their own every time, often an empty one.
        bans = [*base.banned_strings, *(changes["banned_strings"] or ())]
        changes["banned_strings"] = list(dict.fromkeys(bans))
        if self._whole_presets or fields.wants_whole_preset:
            return base.updated(_beside_whole_preset(base, changes))
        settings = base.updated(changes)
        self._advice.on_overriding(fields.preset_name, base, settings, _SAMPLING)
        return settings

    def prepare(
        self, fields: GenerationFields, settings: Settings, prompts: list[Fitted], **options: Any
    ) -> Generation:
        """`n` texts for each prompt. `options` are those of the engine's `Request`."""
        self.check_choices(fields, len(prompts))
        preset = fields.model if fields.preset_name in self.presets else None
        if settings.context_shift:  # The context no longer ends a text, and others are waiting.
            most = max(self.engine.limits.max_length, MAX_ROLLING_TOKENS)
            if not 0 <= settings.max_tokens <= most:
                settings = replace(settings, max_tokens=most)
        options.setdefault("lists_candidates", bool(fields.return_steps))
        options["owner"] = object()
        if fields.cache_prompt is False:
            options |= {"reuses_prefix": False, "expendable": True}
        requests = number_choices(
            Request(tokens, settings, framing=framing, cache_salt=fields.salt, **options)
            for tokens, framing in prompts
            for _ in range(fields.n or 1)
        )
        return Generation(self, requests, preset or self.model_name)


def _beside_whole_preset(preset: Settings, changes: dict[str, Any]) -> dict[str, Any]:
    """The changes that leave the preset's way of sampling, and its bans and stops, in force."""
    kept = {name: changes[name] for name in _OF_A_REQUEST}
    kept["stop"] = list(dict.fromkeys([*preset.stop, *(changes["stop"] or ())]))
    return kept | {"logit_bias": {**(changes["logit_bias"] or {}), **preset.logit_bias}}
