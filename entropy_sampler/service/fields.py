"""The request fields that every generating route takes, as different clients spell them."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, create_model

from entropy_sampler.service.errors import ApiError, unsupported
from entropy_sampler.service.options import MAX_CHOICES, MAX_STOP_LENGTH, MAX_STOPS
from entropy_sampler.settings import BAN, Settings

_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
_Stops = Annotated[list[_Stop], Field(max_length=MAX_STOPS)] | _Stop | None
_Bias = StrictBool | float
_MAX_BIASES = 300_000
_RANDOM_SEED = 2**32 - 1  # llama.cpp's other spelling of -1.

TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]


class Body(BaseModel):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)


def _setting_fields() -> dict[str, Any]:
    """Ranges are shown in the schema, and checked where the settings are built."""
    fields = {}
    for field in dataclasses.fields(Settings):
        about, kind = field.metadata, Annotated[field.type, None]
        bounds = {"minimum": about["ge"], "maximum": about["le"]} if "ge" in about else None
        info = Field(None, description=about["description"], json_schema_extra=bounds)
        fields[field.name] = (kind | None, info)
    return fields


if TYPE_CHECKING:
    _SettingFields = Body
else:
    _SettingFields = create_model("SettingFields", __base__=Body, **_setting_fields())


class GenerationFields(_SettingFields):
    model: str | None = Field(None, description="A preset's name; any other gets the defaults.")
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    stream: bool | None = None
    return_steps: bool | None = Field(None, description="Adds each step's candidates.")
    cache_prompt: bool | None = None

    # Settings that clients send in more forms than their declaration allows.
    seed: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    max_new_tokens: int | None = None
    stop: _Stops = None
    stopping_strings: _Stops = None
    logit_bias: (
        Annotated[dict[str, _Bias], Field(max_length=_MAX_BIASES)]
        | Annotated[
            list[tuple[StrictInt | str, _Bias]], Field(max_length=_MAX_BIASES, fail_fast=True)
        ]
        | None
    ) = None

    # Ignoring these would change what the answer means.
    grammar: Any = None
    json_schema: Any = None
    response_format: Any = None

    def refuse_unsupported(self) -> None:
        for name in ("grammar", "json_schema"):
            if getattr(self, name):
                raise unsupported(name, "constrained output is")
        if self.response_format and self.response_format != {"type": "text"}:
            raise unsupported("response_format", "constrained output is")

    def settings(self, tokenize: Callable[[str], list[int]]) -> dict[str, Any]:
        """What this request changes, under the settings' own names."""
        changes = {field.name: getattr(self, field.name) for field in dataclasses.fields(Settings)}
        limits = (self.max_completion_tokens, self.n_predict, self.max_tokens, self.max_new_tokens)
        changes["max_tokens"] = next(
            (_clip(n, -1, 2**31 - 1) for n in limits if n is not None), None
        )
        if self.seed is not None:
            changes["seed"] = -1 if self.seed in (-1, _RANDOM_SEED) else self.seed % 2**63
        stops = [given for given in (self.stop, self.stopping_strings) if given is not None]
        if stops:
            lists = ([given] if isinstance(given, str) else given for given in stops)
            changes["stop"] = list(dict.fromkeys(stop for given in lists for stop in given))
        if self.logit_bias is not None:
            changes["logit_bias"] = self._biases(tokenize)
        return changes

    def _biases(self, tokenize: Callable[[str], list[int]]) -> dict[int, float]:
        """Keys are ids, or text whose tokens all get the bias. `false` bans."""
        given, biases = self.logit_bias or [], {}
        for key, bias in given.items() if isinstance(given, dict) else given:
            if bias is True:
                raise ApiError(400, "a logit bias is a number, or false.", param="logit_bias")
            if isinstance(given, dict) and (digits := str(key).removeprefix("-")).isdecimal():
                key = int(key) if len(digits) < 20 else -1
            for token in tokenize(key) if isinstance(key, str) else [key]:
                biases[token] = BAN if bias is False else bias
        return biases


def _clip(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
