"""Loads a model for every front end: the Python API, the commands and the server."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.presets import model_defaults
from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.scheduler import Engine
from entropy_sampler.engine.transcript import Transcript
from entropy_sampler.prompt.encoder import PromptEncoder
from entropy_sampler.prompt.layout import PromptLayout
from entropy_sampler.runtime.engines import open_engine
from entropy_sampler.runtime.models import max_length, open_model
from entropy_sampler.runtime.placement import place_on_gpus
from entropy_sampler.runtime.sizes import Capacity
from entropy_sampler.sampling.futures import future_score
from entropy_sampler.sampling.selector import Selector
from entropy_sampler.terminal import notice

_ONE_REQUEST = Capacity()


class Runtime:
    """An open model, with its prompt encoder and its default settings. Close it when done.

    `configure` applies the user's preset and flags to the settings that the model suggests.
    """

    def __init__(
        self,
        options: LoadOptions,
        capacity: Capacity = _ONE_REQUEST,
        configure: Callable[[Settings], Settings] | None = None,
        chat_template: str | None = None,
    ) -> None:
        # A mistake is reported before the model loads.
        asked = configure(Settings()) if configure else Settings()
        self._capacity = replace(capacity, fork_width=asked.fork_width)
        options = options.updated({"attention": True}) if asked.reads_attention else options
        self.options = place_on_gpus(options, self._capacity)
        self.model = model = open_model(self.options)
        try:
            suggested = model_defaults(model.metadata)
            self.settings = configure(suggested) if configure else suggested
            if configure and options.profile and not self.settings.profile_strength:
                notice("warning: --profile has no effect while profile_strength is 0.")
            limit = max_length(model, self.options)
            self.encoder = PromptEncoder(model, limit, chat_template, self.options)
        except BaseException:
            model.close()
            raise

    def open_engine(self, *, needs_costs: bool = False) -> Engine:
        """Allocates the KV cache, and loads any draft model. It is closed with the runtime."""
        return open_engine(self.model, self.options, self._capacity, needs_costs=needs_costs)

    def check_settings(self, settings: Settings) -> None:
        """Raises for settings that can only be checked with a model, such as a grammar."""
        vocab = self.model.vocab
        future_score(settings, vocab)
        Transcript([], settings, vocab, Selector(settings, vocab).start, PromptLayout())

    def close(self) -> None:
        self.model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()
