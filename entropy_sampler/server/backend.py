"""What the routes share: the model, its defaults and presets, and the engine's thread."""

import time
from dataclasses import replace
from typing import Any

from entropy_sampler.config.presets import PER_RUN_SETTINGS, named_presets
from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.request import Request, number_choices
from entropy_sampler.engine.scheduler import Engine
from entropy_sampler.errors import PromptTooLongError
from entropy_sampler.prompt.encoder import PromptEncoder
from entropy_sampler.server.advice import Advice
from entropy_sampler.server.errors import ApiError
from entropy_sampler.server.fields import GenerationFields
from entropy_sampler.server.generation import Generation
from entropy_sampler.server.metrics import Metrics
from entropy_sampler.server.options import MAX_CHOICES, MAX_ROLLING_TOKENS, ServerOptions
from entropy_sampler.server.request import CompletionRequest
from entropy_sampler.server.threads import SideThreads
from entropy_sampler.server.worker import Worker

# What a request may still set when it asks for a preset whole.
_PER_REQUEST = (
    *PER_RUN_SETTINGS, "stop", "banned_strings", "logit_bias", "grammar", "json_schema",
    "ignore_eos",
)  # fmt: skip
_SAMPLING = tuple(name for name in vars(Settings()) if name not in _PER_REQUEST)


class Backend:
    def __init__(
        self, engine: Engine, encoder: PromptEncoder, defaults: Settings, options: ServerOptions
    ) -> None:
        model = engine.context.model
        self.engine = engine
        self.encoder = encoder
        self.tokenizer = encoder.tokenizer
        self.vocab = model.vocab
        self.defaults = defaults
        self.options = options
        # Read once, at the start: a request can choose among these, and never names a file.
        self.presets = {name: defaults.updated(values) for name, values in named_presets().items()}
        self.model_name = options.alias or model.path.stem
        # It has llama-server's form, in which a build that does not know its number says 0.
        self.fingerprint = f"b0-{model.library.commit}"
        self.started = int(time.time())
        self.threads = SideThreads(lambda: engine.has_work)
        # Another number of threads can round differently, which --repeatable rules out.
        self.worker = Worker(
            engine,
            options.max_queue,
            lambda: self.threads.has_large_work and not options.repeatable,
        )
        self.metrics = Metrics(engine)
        self._advice = Advice(self.model_name, self.presets)

    def settings_for(self, fields: GenerationFields) -> Settings:
        changes = fields.settings(self.tokenizer.tokenize_raw)
        base = self.presets.get(fields.preset_name, self.defaults)
        # Many clients send a list of their own every time, often an empty one.
        bans = [*base.banned_strings, *(changes["banned_strings"] or ())]
        changes["banned_strings"] = list(dict.fromkeys(bans))
        if self.options.whole_presets or fields.wants_whole_preset:
            return base.updated(_beside_whole_preset(base, changes))
        settings = base.updated(changes)
        self._advice.on_overriding(fields.preset_name, base, settings, _SAMPLING)
        return settings

    def prepare(self, asked: CompletionRequest, client: str) -> Generation:
        """Encodes the prompts, and plans `n` completions for each. Only `client` shares their cache."""
        fields, limit = asked.fields, self.encoder.limit
        max_choices = min(MAX_CHOICES, self.worker.capacity)
        if (choices := len(asked.prompts) * (fields.n or 1)) > max_choices:
            message = (
                f"the request asks for {choices} completions; the limit is {max_choices}. Split it."
            )
            raise ApiError(400, message, param="n")
        warnings, settings = self._advice.on_names(fields), self.settings_for(fields)
        encoded = [self.encoder.encode(prompt, settings) for prompt in asked.prompts]
        is_scored = any(prompt.is_scored for prompt in asked.prompts)
        if is_scored and settings.max_tokens and any(len(each.tokens) == limit for each in encoded):
            # With no entry for the completion, a scorer would drop the prompt's last token instead.
            raise PromptTooLongError(f"{limit} + 1", limit, "Shorten it, or raise --ctx-size.")
        # With a context shift nothing else ends a completion, and others are waiting.
        if settings.context_shift and not 0 <= settings.max_tokens <= max(
            limit, MAX_ROLLING_TOKENS
        ):
            settings = replace(settings, max_tokens=max(limit, MAX_ROLLING_TOKENS))
        shared = Request(
            [],
            settings,
            lists_candidates=asked.lists_candidates or bool(fields.return_steps),
            top_logprobs=asked.top_logprobs,
            scores_from=1 if is_scored else None,
            reuses_prefix=fields.cache_prompt is not False,
            cache_salt=repr((client, fields.cache_salt)),
            expendable=asked.expendable or fields.cache_prompt is False,
            owner=object(),
        )
        requests = number_choices(
            replace(shared, prompt=tokens, layout=layout)
            for tokens, layout in encoded
            for _ in range(fields.n or 1)
        )
        name = str(fields.model) if fields.preset_name in self.presets else self.model_name
        return Generation(self.worker, self.metrics, requests, name, warnings)


def _beside_whole_preset(preset: Settings, changes: dict[str, Any]) -> dict[str, Any]:
    """The changes that leave the preset's way of sampling, and its bans and stops, in force."""
    kept = {name: changes[name] for name in _PER_REQUEST}
    kept["stop"] = list(dict.fromkeys([*preset.stop, *(changes["stop"] or ())]))
    return kept | {"logit_bias": {**(changes["logit_bias"] or {}), **preset.logit_bias}}
