"""The state that all routes share, and the step from a parsed request to engine jobs."""

import hashlib
import time
from dataclasses import replace
from typing import Any

from entropy_sampler.config.method import BUILT_IN_SCORES
from entropy_sampler.config.presets import PER_RUN_SETTINGS, named_presets
from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.request import Request, number_choices
from entropy_sampler.engine.scheduler import Engine
from entropy_sampler.errors import PromptTooLongError
from entropy_sampler.prompt.encoder import PromptEncoder
from entropy_sampler.runtime.models import model_name
from entropy_sampler.server.errors import ApiError
from entropy_sampler.server.fields import GenerationFields
from entropy_sampler.server.generation import Generation
from entropy_sampler.server.metrics import Metrics
from entropy_sampler.server.options import MAX_CHOICES, MAX_CONTEXT_SHIFT_TOKENS, ServerOptions
from entropy_sampler.server.request import CompletionRequest
from entropy_sampler.server.request_warnings import RequestWarnings
from entropy_sampler.server.threads import RequestThreads
from entropy_sampler.server.worker import Worker

# The settings that a request can still change under `:whole` or --whole-presets.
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
        # Loaded once, so that a request can never make the server open a file.
        self.presets = {name: defaults.updated(values) for name, values in named_presets().items()}
        # Ollama names a file by its hash, with no suffix.
        self.model_name = options.alias or (
            model.path.stem if model.path.suffix else model_name(model)
        )
        # llama-server's format, bBUILD-COMMIT, where 0 is an unknown build number.
        self.fingerprint = f"b0-{model.library.commit}"
        self.started = int(time.time())
        self.threads = RequestThreads(lambda: engine.has_work)
        # The thread count affects floating-point rounding, so --repeatable keeps it fixed.
        self.worker = Worker(
            engine,
            options.max_queue,
            lambda: self.threads.has_large_work and not options.repeatable,
        )
        self.metrics = Metrics(engine)
        self._warnings = RequestWarnings(self.model_name, self.presets)

    def settings_for(self, fields: GenerationFields) -> Settings:
        changes = fields.settings(self.tokenizer.tokenize_raw)
        base = self.presets.get(fields.preset_name, self.defaults)
        # Any other name would be imported.
        if changes["future_score"] not in (None, "", *BUILT_IN_SCORES, base.future_score):
            message = (
                "a request's future_score is certainty or entropy. Give a function to `serve`."
            )
            raise ApiError(400, message, param="future_score")
        # Bans add to the preset's, because many clients always send a list, often an empty one.
        bans = [*base.banned_strings, *(changes["banned_strings"] or ())]
        changes["banned_strings"] = list(dict.fromkeys(bans))
        if self.options.whole_presets or fields.wants_whole_preset:
            return base.updated(_allowed_with_whole_preset(base, changes))
        settings = base.updated(changes)
        self._warnings.check_overrides(fields.preset_name, base, settings, _SAMPLING)
        return settings

    def prepare(self, parsed: CompletionRequest, client: str) -> Generation:
        """Encodes the prompts and makes `n` jobs for each. The prefix cache is per `client`."""
        fields, limit = parsed.fields, self.encoder.limit
        max_choices = min(MAX_CHOICES, self.worker.capacity)
        if (choices := len(parsed.prompts) * (fields.n or 1)) > max_choices:
            message = f"the request asks for {choices} completions; the limit is {max_choices}."
            raise ApiError(400, f"{message} Split it.", param="n")
        warnings, settings = self._warnings.check_names(fields), self.settings_for(fields)
        if skipped := ", ".join(dict.fromkeys(parsed.skipped_tools))[:200]:
            warnings.append(f"this server runs no tools, so the model was not told of: {skipped}.")
        encoded = [self.encoder.encode(prompt, settings) for prompt in parsed.prompts]
        is_scored = any(prompt.is_scored for prompt in parsed.prompts)
        if is_scored and settings.max_tokens and any(len(each.tokens) == limit for each in encoded):
            # Evaluation harnesses drop the last logprob as generated, so there must be room for it.
            raise PromptTooLongError(f"{limit} + 1", limit, "Shorten it, or raise --ctx-size.")
        # With context shift, a completion could otherwise hold its slot for ever.
        max_tokens = max(limit, MAX_CONTEXT_SHIFT_TOKENS)
        if settings.context_shift and not 0 <= settings.max_tokens <= max_tokens:
            settings = replace(settings, max_tokens=max_tokens)
        shared = Request(
            [],
            settings,
            lists_candidates=parsed.lists_candidates or bool(fields.return_steps),
            top_logprobs=parsed.top_logprobs,
            scores_from=1 if is_scored else None,
            reuses_prefix=fields.cache_prompt is not False,
            cache_salt=hashlib.sha256(ascii((client, fields.cache_salt)).encode()).hexdigest(),
            expendable=parsed.expendable or fields.cache_prompt is False,
            owner=object(),
        )
        requests = number_choices(
            replace(shared, prompt=tokens, layout=layout)
            for tokens, layout in encoded
            for _ in range(fields.n or 1)
        )
        name = str(fields.model) if fields.preset_name in self.presets else self.model_name
        return Generation(self.worker, self.metrics, requests, name, warnings)


def _allowed_with_whole_preset(preset: Settings, changes: dict[str, Any]) -> dict[str, Any]:
    """Drops the changes to sampling settings, and keeps the preset's stops and logit biases."""
    kept = {name: changes[name] for name in _PER_REQUEST}
    kept["stop"] = list(dict.fromkeys([*preset.stop, *(changes["stop"] or ())]))
    return kept | {"logit_bias": {**(changes["logit_bias"] or {}), **preset.logit_bias}}
