"""POST /completion and /infill, as llama.cpp's server has them."""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt, field_validator

from entropy_sampler.events import Finished, Result, Step, Token
from entropy_sampler.service.backend import Backend
from entropy_sampler.service.bodies import Body, documented
from entropy_sampler.service.errors import unsupported
from entropy_sampler.service.fields import GenerationFields
from entropy_sampler.service.options import MAX_INFILL_FILES, MAX_N_PROBS
from entropy_sampler.service.replies import Json, generate, step_entry, token_entry
from entropy_sampler.service.timings import timings
from entropy_sampler.settings import Settings
from entropy_sampler.text.fitting import Fitted, PromptFitter

router = APIRouter()

_Pieces = Annotated[list[StrictInt | str], Field(fail_fast=True)]


class _NativeFields(GenerationFields):
    n_probs: int | None = Field(None, ge=0, le=MAX_N_PROBS)
    post_sampling_probs: bool | None = None
    image_data: Any = None
    return_tokens: Any = None
    response_fields: list[str] | None = Field(None, max_length=256, fail_fast=True)

    def refuse_unsupported(self) -> None:
        if self.image_data:
            raise unsupported("image_data", "images are")

    def fit_prompts(self, backend: Backend, settings: Settings) -> list[Fitted]:
        raise NotImplementedError


class LlamaFields(_NativeFields):
    prompt: str | _Pieces | Annotated[list[str | _Pieces], Field(fail_fast=True)]
    suffix: str | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _take_text_of_objects(cls, prompt: Any) -> Any:
        def text_of(item: Any) -> Any:
            if isinstance(item, dict) and item.get("multimodal_data"):
                raise ValueError("images and audio are not supported by this server")
            return item.get("prompt_string", item) if isinstance(item, dict) else item

        return list(map(text_of, prompt)) if isinstance(prompt, list) else text_of(prompt)

    @property
    def prompts(self) -> list[Any]:
        """A list with a token id in it is one prompt; any other list is several."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        is_one = not self.prompt or any(isinstance(item, int) for item in self.prompt)
        return [self.prompt] if is_one else list(self.prompt)

    def fit_prompts(self, backend: Backend, settings: Settings) -> list[Fitted]:
        backend.check_choices(self, len(self.prompts))
        fitter = PromptFitter(backend.encoder, settings, self.suffix or "")
        return [fitter.raw([p] if isinstance(p, str) else p) for p in self.prompts]


class ExtraFile(Body):
    filename: str = "file"
    text: str


class InfillFields(_NativeFields):
    input_prefix: str
    input_suffix: str
    input_extra: list[ExtraFile] | None = Field(None, max_length=MAX_INFILL_FILES, fail_fast=True)
    prompt: str | None = Field(None, description="The text between the prefix and the cursor.")
    context_shift: bool | None = Field(True, description="Editors send more than fits.")

    def fit_prompts(self, backend: Backend, settings: Settings) -> list[Fitted]:
        files = [(file.filename, file.text) for file in self.input_extra or ()]
        fitter = PromptFitter(backend.encoder, settings, self.input_suffix)
        return [fitter.infill(self.input_prefix + (self.prompt or ""), files)]


class LlamaFormat:
    def __init__(self, backend: Backend, fields: _NativeFields) -> None:
        self._fields = fields
        self._vocab = backend.vocab
        self._decode = backend.encoder.decode
        settings = backend.settings_for(fields)
        is_post = bool(fields.n_probs and fields.post_sampling_probs)
        self.generation = backend.prepare(
            fields,
            settings,
            fields.fit_prompts(backend, settings),
            top_logprobs=fields.n_probs if fields.n_probs and not is_post else None,
            lists_candidates=is_post or bool(fields.return_steps),
        )
        self._written = [0] * len(self.generation.jobs)

    def chunks(self, index: int, event: Token | Finished) -> Iterator[Json]:
        chunk = self.empty_chunk(index) | {"content": event.text}
        if isinstance(event, Finished):
            yield chunk | self._ending(index, event.result)
            return
        chunk["tokens"] = [event.step.token_id]
        if self._fields.n_probs:
            # Mikupad rebuilds the text from these, so `token` is the text that was released.
            entry = {**self._probabilities(index, event.step), "token": event.text}
            chunk["completion_probabilities"] = [entry]
        if self._fields.return_steps:
            chunk["steps"] = [step_entry(event.step)]
        self._written[index] += 1
        if self._fields.timings_per_token:
            chunk["timings"] = timings(self.generation.jobs[index], self._written[index])
        yield chunk

    def empty_chunk(self, index: int) -> Json:
        return {"index": index, "content": "", "tokens": [], "stop": False}

    def closing(self) -> Iterator[Json | str]:
        return iter(())

    def whole(self, chunks: list[Json]) -> Json | list[Json]:
        by_index: list[list[Json]] = [[] for _ in self._written]
        for chunk in chunks:
            by_index[chunk["index"]].append(chunk)
        replies = [self._joined(own) for own in by_index]
        return replies[0] if len(replies) == 1 else replies

    def _joined(self, chunks: list[Json]) -> Json:
        reply = {**chunks[-1], "content": "".join(chunk["content"] for chunk in chunks)}
        lists = {
            "tokens": self._fields.return_tokens is not False,
            "completion_probabilities": self._fields.n_probs,
            "steps": self._fields.return_steps,
        }
        for key in filter(lists.get, lists):
            reply[key] = [item for chunk in chunks for item in chunk.get(key, ())]
        if entries := reply.get("completion_probabilities"):
            entries[-1]["token"] += chunks[-1]["content"]
        return _picked(reply, paths) if (paths := self._fields.response_fields) else reply

    def _probabilities(self, index: int, step: Step) -> Json:
        job, position = self.generation.jobs[index], self._written[index]
        healed = b"" if position else job.output.healed

        def entry(token: int, **values: Any) -> Json:
            return token_entry(self._vocab, token, healed, id=token, **values)

        if not self._fields.post_sampling_probs:
            scored = job.output.logprobs[position]
            top = [entry(token, logprob=value) for token, value in scored.top]
            return entry(step.token_id, logprob=scored.logprob, top_logprobs=top)
        chances = {each.id: each.post_sampling_p for each in step.candidates}
        shown = sorted(chances.items(), key=lambda pair: -pair[1])[: self._fields.n_probs]
        top = [entry(token, prob=chance) for token, chance in shown]
        return entry(step.token_id, prob=chances[step.token_id], top_probs=top)

    def _ending(self, index: int, result: Result) -> Json:
        stats, written = result.stats, len(result.token_ids)
        stop_type = "limit" if result.finish_reason == "length" else "eos"
        return {
            "stop": True,
            "stop_type": "word" if result.stop_string else stop_type,
            "stopping_word": result.stop_string or "",
            "finish_cause": result.finish_cause,
            "truncated": stats.dropped_tokens > 0 or result.finish_cause == "context",
            "model": self.generation.model,
            "seed": result.seed,
            **({"warnings": result.warnings} if result.warnings else {}),
            "generation_settings": dataclasses.asdict(result.settings)
            | {"n_predict": result.settings.max_tokens},
            "tokens_predicted": written,
            "tokens_evaluated": len(result.prompt_token_ids),
            "tokens_cached": stats.cached_tokens,
            "has_new_line": "\n" in result.text,
            "prompt": self._decode(result.prompt_token_ids),
            "timings": timings(self.generation.jobs[index], written),
        }


def _picked(reply: Json, paths: list[str]) -> Json:
    """Only the fields that a client names, as in `generation_settings/seed`."""
    picked = {}
    for path in paths:
        with suppress(KeyError, TypeError):
            picked[path] = reduce(getitem, path.split("/"), reply)
    return picked


@router.post("/completion", **documented(LlamaFields))
@router.post("/completions", include_in_schema=False)
async def completion(request: Request) -> Response:
    return await generate(request, LlamaFields, LlamaFormat)


@router.post("/infill", **documented(InfillFields))
async def infill(request: Request) -> Response:
    return await generate(request, InfillFields, LlamaFormat)
