"""Warnings about valid requests that are probably mistakes. Each is logged once."""

import difflib
import logging
import re
from collections.abc import Collection

from entropy_sampler.config.settings import Settings
from entropy_sampler.server.fields import WHOLE, GenerationFields

_logger = logging.getLogger(__name__)

_MAX_MESSAGES = 256
_MAX_NAME_LENGTH = 40
_MIN_SIMILARITY = 0.78
# These resemble our fields but are not typos: clients such as SillyTavern send them to any server.
_OTHER_SERVERS_FIELDS = re.compile(
    r"top_a|min_tokens|num_predict|num_keep|max_tokens_second|temperature_last|ignore_eos_token"
    r"|sampler_\w+|dynatemp_\w{3,4}|\w*repetition_penalty\w*|(top_)?logprobs|n_probs"
)
_SYNONYMS = {
    **dict.fromkeys(["banned_words", "banned_phrases"], "banned_strings"),
    **dict.fromkeys(["stop_sequence", "stop_sequences", "stop_strings"], "stop"),
    "temp": "temperature",
    "preset": "model",
}


class RequestWarnings:
    def __init__(self, model_name: str, presets: Collection[str]) -> None:
        self._model_name = model_name
        self._presets = presets
        self._logged: set[str] = set()

    def check_names(self, fields: GenerationFields) -> list[str]:
        """Logs and returns the warnings about a misspelt preset or field."""
        model, warnings = fields.preset_name, []
        is_unknown = model != self._model_name and model not in self._presets
        if is_unknown and (meant := _closest_match(model, self._presets)):
            message = f"there is no preset {model!r}, so a request got the server's defaults."
            warnings.append(f"{message} Did you mean {meant}?")
        for name in fields.unknown_names:
            if _OTHER_SERVERS_FIELDS.fullmatch(name[:_MAX_NAME_LENGTH]):
                continue
            if meant := _SYNONYMS.get(name) or _closest_match(name, type(fields).model_fields):
                warnings.append(f"ignored the field {name!r}. Did you mean {meant}?")
        for warning in warnings:
            self._log_once(warning, warning)
        return warnings

    def check_overrides(
        self, name: str, base: Settings, used: Settings, sampling: Collection[str]
    ) -> None:
        """Warns if a request changes any of the `sampling` settings of the preset `name`."""
        fix = f"To prevent that, ask for the model {name}{WHOLE}, or serve with --whole-presets."
        changed = [each for each in sampling if getattr(base, each) != getattr(used, each)]
        if changed and name in self._presets:
            message = f"a request's own {', '.join(changed)} won over the preset {name}."
            self._log_once(name, f"{message} {fix}")

    def _log_once(self, key: str, message: str) -> None:
        if key not in self._logged and len(self._logged) < _MAX_MESSAGES:
            self._logged.add(key)
            _logger.warning("warning: %s", message)


def _closest_match(name: str, names: Collection[str]) -> str | None:
    if len(name) > _MAX_NAME_LENGTH:
        return None
    by_lower_case = {each.lower(): each for each in names}
    # One swap of two letters in a name of four scores only 0.75.
    close = difflib.get_close_matches(
        name.lower(), by_lower_case, 1, 0.75 if len(name) < 5 else _MIN_SIMILARITY
    )
    return by_lower_case[close[0]] if close else None
