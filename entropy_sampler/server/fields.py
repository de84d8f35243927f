"""The request fields that all generation APIs share, with the aliases that clients use."""

import dataclasses
import re
from collections.abc import Callable, Iterable
from itertools import accumulate, filterfalse, islice
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_origin

import pydantic_core
from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    StrictBool,
    StrictInt,
    create_model,
    field_validator,
    model_validator,
)

from entropy_sampler.config.declared import INT32_MAX
from entropy_sampler.config.foreign_presets import kobold_order
from entropy_sampler.config.settings import BAN, KEEP_OPENING, Settings
from entropy_sampler.config.stages import stage_named
from entropy_sampler.files.phrase_lists import PhraseList, parse_phrase_list, split_token_ids
from entropy_sampler.server.bodies import Body
from entropy_sampler.server.constraints import ConstraintFields, reject_unsupported_constraints
from entropy_sampler.server.errors import ApiError
from entropy_sampler.server.options import (
    MAX_BIASED_CHARACTERS,
    MAX_BREAKERS,
    MAX_CHOICES,
    MAX_STOP_LENGTH,
    MAX_STOPS,
)

WHOLE = ":whole"
"""A suffix for `model` that makes the server ignore the request's sampling fields."""

_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[_Stop], Field(max_length=MAX_STOPS)] | _Stop | None
_Strings = Annotated[list[str], Field(fail_fast=True)]
_Bias = StrictBool | float
_MAX_BIASES = 300_000
_MAX_UNKNOWN_NAMES = 100
_MAX_BAN_TEXT_LENGTH = 262_144
_RANDOM_SEED = 2**32 - 1  # llama.cpp's other spelling of -1.
_ALIASES = {
    "repetition_penalty": "repeat_penalty",
    "rep_pen": "repeat_penalty",
    "repetition_penalty_range": "rep_pen_range",
    "typical": "typical_p",
    "tfs": "tfs_z",
    "mirostat_mode": "mirostat",
}
_OFF_IF_EMPTY = {*ConstraintFields.model_fields, "sampler_order", "bad_words"}

TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]


def _setting_fields() -> dict[str, Any]:
    """An optional field for each setting. Ranges only go in the schema: `Settings` checks them."""
    fields = {}
    for field in dataclasses.fields(Settings):
        about, is_list = field.metadata, get_origin(field.type) is tuple
        kind: Any = _Strings if is_list else field.type
        bounds = {"minimum": about["ge"], "maximum": about["le"]} if "ge" in about else None
        info = Field(None, description=about["description"], json_schema_extra=bounds)
        fields[field.name] = (kind | None, info)
    return fields


if TYPE_CHECKING:
    _SettingFields = Body
else:
    _SettingFields = create_model("SettingFields", __base__=Body, **_setting_fields())


class GenerationFields(ConstraintFields, _SettingFields):
    model: str | None = Field(
        None,
        description="A preset's name. Any other name selects the server's defaults. "
        f"With {WHOLE} after it, the request's own sampling fields are ignored.",
    )
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    stream: bool | None = None
    return_steps: bool | None = Field(None, description="Adds each step's candidates.")
    cache_prompt: bool | None = None
    cache_salt: str | None = Field(
        None, max_length=1024, description="Only requests with the same salt share cached prompts."
    )
    timings_per_token: Any = None
    return_progress: Any = None
    thinking_budget_tokens: Any = None
    reasoning_budget_tokens: Any = None
    reasoning: Any = None
    thinking: Any = None

    # Settings that clients send in more forms than their declaration allows.
    seed: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    max_new_tokens: int | None = None
    n_keep: int | None = None
    n_cache_reuse: int | None = None
    token_healing: Literal["off", "space", "any"] | StrictBool | None = None
    stop: Stops = None
    stopping_strings: Stops = None
    logit_bias: (
        Annotated[dict[str, _Bias], Field(max_length=_MAX_BIASES)]
        | Annotated[
            list[tuple[StrictInt | str, _Bias]], Field(max_length=_MAX_BIASES, fail_fast=True)
        ]
        | None
    ) = None

    banned_tokens: Annotated[list[str | StrictInt], Field(fail_fast=True)] | str | None = None
    dry_sequence_breakers: _Strings | str | None = None
    samplers: Annotated[list[str], Field(max_length=64, fail_fast=True)] | None = None
    sampler_order: Annotated[list[StrictInt], Field(max_length=64)] | None = None
    rep_pen_range: int | None = None
    bad_words: _Strings | None = None

    @model_validator(mode="before")
    @classmethod
    def _resolve_aliases(cls, body: dict[str, Any]) -> dict[str, Any]:
        reject_unsupported_constraints(body)
        # Clients send "", {}, 0 and false to mean "off".
        body = {name: value for name, value in body.items() if value or name not in _OFF_IF_EMPTY}
        for alias, name in _ALIASES.items():
            if body.get(name) is None and alias in body:
                body = {**body, name: body[alias]}
        return body

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _limit_biased_text(cls, given: Any) -> Any:
        """Runs before validation, which would be slow for an oversized list."""
        keys: Iterable[Any] = ()
        if isinstance(given, dict):
            keys = filterfalse(_is_token_id, given)
        elif isinstance(given, list):
            keys = (pair[0] for pair in given if isinstance(pair, list) and pair)
        lengths = (max(1, len(key)) for key in keys if isinstance(key, str))
        if any(total > MAX_BIASED_CHARACTERS for total in accumulate(lengths)):
            message = f"logit_bias has more than {MAX_BIASED_CHARACTERS:,} characters of text."
            raise ApiError(400, f"{message} Give token ids.", param="logit_bias")
        return given

    _unknown_names: tuple[str, ...] = ()

    @model_validator(mode="wrap")
    @classmethod
    def _record_unknown_names(cls, body: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        fields, known = validate(body), cls.model_fields.keys() | _ALIASES.keys()
        unknown = (name for name in body if name not in known)
        fields._unknown_names = tuple(islice(unknown, _MAX_UNKNOWN_NAMES))
        return fields

    @property
    def unknown_names(self) -> tuple[str, ...]:
        return self._unknown_names

    @property
    def preset_name(self) -> str:
        return (self.model or "").removesuffix(WHOLE)

    @property
    def wants_whole_preset(self) -> bool:
        return (self.model or "").endswith(WHOLE)

    def grammar_sources(self) -> list[Any]:
        """The fields that may be compiled to a grammar."""
        return [getattr(self, name, None) for name in (*ConstraintFields.model_fields, "tools")]

    def _reasoning_budgets(self) -> list[Any]:
        """The values of the aliases of `reasoning_budget`, in order of precedence."""
        nested = [each for each in (self.reasoning, self.thinking) if isinstance(each, dict)]
        inner = [each.get(key) for each in nested for key in ("max_tokens", "budget_tokens")]
        return [self.reasoning_budget_tokens, self.thinking_budget_tokens, *inner]

    def settings(self, tokenize: Callable[[str], list[int]]) -> dict[str, Any]:
        """The request's values by setting name, with None for those that it leaves alone."""
        changes = {field.name: getattr(self, field.name) for field in dataclasses.fields(Settings)}
        limits = (self.max_completion_tokens, self.n_predict, self.max_tokens, self.max_new_tokens)
        changes["max_tokens"] = next((_clip(n, -1) for n in limits if n is not None), None)
        budgets = [each for each in self._reasoning_budgets() if type(each) is int]
        if budgets and changes["reasoning_budget"] is None:
            changes["reasoning_budget"] = _clip(budgets[0], -1)
        if self.n_keep is not None:
            changes["n_keep"] = _clip(self.n_keep, KEEP_OPENING)
        if self.n_cache_reuse is not None:
            changes["n_cache_reuse"] = _clip(self.n_cache_reuse, 0)
        if self.seed is not None:
            changes["seed"] = -1 if self.seed in (-1, _RANDOM_SEED) else self.seed % 2**63
        stops = [given for given in (self.stop, self.stopping_strings) if given is not None]
        if stops:
            lists = ([given] if isinstance(given, str) else given for given in stops)
            changes["stop"] = list(dict.fromkeys(stop for given in lists for stop in given))
        if self.samplers is not None:
            changes["samplers"] = [name for name in self.samplers if stage_named(name)]
        elif self.sampler_order:
            changes["samplers"] = kobold_order(self.sampler_order)
        if self.rep_pen_range is not None and changes["repeat_last_n"] is None:
            changes["repeat_last_n"] = _clip(self.rep_pen_range, -1) or -1  # Kobold's 0 is our -1.
        phrases, token_ids = _parse_banned(self.banned_tokens or [])
        if phrases := phrases + (self.bad_words or []):
            changes["banned_strings"] = [*(changes["banned_strings"] or ()), *phrases]
        if token_ids or self.logit_bias is not None:
            changes["logit_bias"] = self._biases(tokenize) | dict.fromkeys(token_ids, BAN)
        if isinstance(self.dry_sequence_breakers, str):
            changes["dry_sequence_breakers"] = _parse_breakers(self.dry_sequence_breakers)
        breakers = changes["dry_sequence_breakers"]
        if isinstance(breakers, list) and len(breakers) > MAX_BREAKERS:
            message = f"there are {len(breakers):,} DRY breakers; the limit is {MAX_BREAKERS}."
            raise ApiError(400, message, param="dry_sequence_breakers")
        return changes | self.constraint()

    def _biases(self, tokenize: Callable[[str], list[int]]) -> dict[int, float]:
        """Keys are ids, or text whose tokens all get the bias. `false` bans."""
        given, biases = self.logit_bias or [], {}
        for key, bias in given.items() if isinstance(given, dict) else given:
            if bias is True:
                raise ApiError(400, "a logit bias is a number, or false.", param="logit_bias")
            if isinstance(given, dict) and _is_token_id(str(key)):
                key = int(key) if len(str(key)) < 20 else -1
            for token in tokenize(key) if isinstance(key, str) else [key]:
                biases[token] = BAN if bias is False else bias
        return biases


def _is_token_id(key: str) -> bool:
    return key.removeprefix("-").isdecimal()


def _parse_banned(given: str | list[str | int]) -> PhraseList:
    """Accepts a list, comma-separated token ids, or the contents of a ban-list file."""
    if isinstance(given, list):
        phrases, token_ids = split_token_ids([item for item in given if isinstance(item, str)])
        return PhraseList(phrases, token_ids + [item for item in given if isinstance(item, int)])
    if len(given) > _MAX_BAN_TEXT_LENGTH:
        message = f"banned_tokens is longer than {_MAX_BAN_TEXT_LENGTH} characters. Send a list."
        raise ApiError(400, message, param="banned_tokens")
    if re.fullmatch(r"[\[\],\s0-9]*", given):
        return PhraseList([], [int(digits[:20]) for digits in re.findall("[0-9]+", given)])
    return parse_phrase_list(given, "banned_tokens")


def _parse_breakers(text: str) -> Any:
    try:
        return pydantic_core.from_json(text) if text else None
    except ValueError:
        message = "dry_sequence_breakers is a list of strings, or one written as JSON."
        raise ApiError(400, message, param="dry_sequence_breakers") from None


def _clip(value: int, low: int) -> int:
    """Clients send out-of-range numbers to mean "no limit"."""
    return max(low, min(value, INT32_MAX))
