"""Logs, once each, the things in requests that are served but were probably not meant."""

import difflib
import logging
import re
from collections.abc import Collection

from entropy_sampler.config.settings import Settings
from entropy_sampler.server.fields import WHOLE, GenerationFields

_logger = logging.getLogger(__name__)

_MAX_MESSAGES = 256
_LONGEST_NAME = 40
_NEAR = 0.78
# Other servers' fields, which SillyTavern and its like send to all, and which resemble ours.
_FOREIGN = re.compile(
    r"top_a|min_tokens|num_predict|num_keep|max_tokens_second|temperature_last|ignore_eos_token"
    r"|sampler_\w+|dynatemp_\w{3,4}|\w*repetition_penalty\w*|(top_)?logprobs|n_probs"
)
_SYNONYMS = {
    **dict.fromkeys(["banned_words", "banned_phrases"], "banned_strings"),
    **dict.fromkeys(["stop_sequence", "stop_sequences", "stop_strings"], "stop"),
    "temp": "temperature",
    "preset": "model",
}


class Advice:
    def __init__(self, model_name: str, presets: Collection[str]) -> None:
        self._model_name = model_name
        self._presets = presets
        self._given: set[str] = set()

    def on_names(self, fields: GenerationFields) -> list[str]:
        """The warnings about a misspelt model or field. They go in the response too."""
        model, warnings = fields.preset_name, []
        is_unknown = model != self._model_name and model not in self._presets
        if is_unknown and (meant := _nearest(model, self._presets)):
            message = f"there is no preset {model!r}, so a request got the server's defaults."
            warnings.append(f"{message} Did you mean {meant}?")
        for name in fields.unknown_names:
            if _FOREIGN.fullmatch(name[:_LONGEST_NAME]):
                continue
            if meant := _SYNONYMS.get(name) or _nearest(name, type(fields).model_fields):
                warnings.append(f"ignored the field {name!r}. Did you mean {meant}?")
        for warning in warnings:
            self._log_once(warning, warning)
        return warnings

    def on_overriding(
        self, name: str, base: Settings, used: Settings, sampling: Collection[str]
    ) -> None:
        """`base` is what `name` stands for; `sampling` names what a whole preset would keep."""
        cure = f"To prevent that, ask for the model {name}{WHOLE}, or serve with --whole-presets."
        changed = [each for each in sampling if getattr(base, each) != getattr(used, each)]
        if changed and name in self._presets:
            message = f"a request's own {', '.join(changed)} won over the preset {name}."
            self._log_once(name, f"{message} {cure}")

    def _log_once(self, key: str, message: str) -> None:
        if key not in self._given and len(self._given) < _MAX_MESSAGES:
            self._given.add(key)
            _logger.warning("warning: %s", message)


def _nearest(name: str, names: Collection[str]) -> str | None:
    if len(name) > _LONGEST_NAME:
        return None
    by_lower_case = {each.lower(): each for each in names}
    # One swap of two letters in a name of four scores only 0.75.
    close = difflib.get_close_matches(
        name.lower(), by_lower_case, 1, 0.75 if len(name) < 5 else _NEAR
    )
    return by_lower_case[close[0]] if close else None
