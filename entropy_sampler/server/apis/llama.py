"""llama-server's native API: POST /completion and /infill."""

import dataclasses
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt, field_validator

from entropy_sampler.events import Finished, Result, Step, Token
from entropy_sampler.prompt.inputs import Prompt, RawPrompt
from entropy_sampler.server.backend import Backend
from entropy_sampler.server.bodies import Body, openapi_body
from entropy_sampler.server.encoding import Json, step_entry, token_entry
from entropy_sampler.server.errors import unsupported
from entropy_sampler.server.fields import GenerationFields
from entropy_sampler.server.formatter import Formatter
from entropy_sampler.server.options import MAX_INFILL_FILES, MAX_N_PROBS
from entropy_sampler.server.request import CompletionRequest
from entropy_sampler.server.responses import generate

router = APIRouter()

_Pieces = Annotated[list[StrictInt | str], Field(fail_fast=True)]


class _NativeFields(GenerationFields):
    n_probs: int | None = Field(None, ge=0, le=MAX_N_PROBS)
    post_sampling_probs: bool | None = None
    image_data: Any = None
    return_tokens: Any = None
    response_fields: list[str] | None = Field(None, max_length=256, fail_fast=True)

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError


class LlamaFields(_NativeFields):
    prompt: str | _Pieces | Annotated[list[str | _Pieces], Field(fail_fast=True)]
    suffix: str | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _unwrap_prompt_objects(cls, prompt: Any) -> Any:
        def unwrap(item: Any) -> Any:
            if isinstance(item, dict) and item.get("multimodal_data"):
                raise ValueError("images and audio are not supported by this server")
            return item.get("prompt_string", item) if isinstance(item, dict) else item

        return list(map(unwrap, prompt)) if isinstance(prompt, list) else unwrap(prompt)

    def prompts(self) -> list[Prompt]:
        """A list with a token id in it is one prompt; any other list is several."""
        given = self.prompt
        is_one = isinstance(given, str) or not given or any(isinstance(each, int) for each in given)
        listed: list[Any] = [given] if is_one else list(given)
        return [RawPrompt([p] if isinstance(p, str) else p, self.suffix or "") for p in listed]


class ExtraFile(Body):
    filename: str = "file"
    text: str


class InfillFields(_NativeFields):
    input_prefix: str
    input_suffix: str
    input_extra: list[ExtraFile] | None = Field(None, max_length=MAX_INFILL_FILES, fail_fast=True)
    prompt: str | None = Field(None, description="The text between the prefix and the cursor.")
    context_shift: bool | None = Field(True, description="On by default, since editors send a lot.")

    def prompts(self) -> list[Prompt]:
        files = [(file.filename, file.text) for file in self.input_extra or ()]
        return [RawPrompt([self.input_prefix + (self.prompt or "")], self.input_suffix, files)]


def parse(fields: _NativeFields, _backend: Backend) -> CompletionRequest:
    if fields.image_data:
        raise unsupported("image_data", "images are")
    is_post_sampling = bool(fields.n_probs and fields.post_sampling_probs)
    return CompletionRequest(
        fields=fields,
        prompts=fields.prompts(),
        top_logprobs=fields.n_probs if fields.n_probs and not is_post_sampling else None,
        lists_candidates=is_post_sampling,
    )


class LlamaFormatter(Formatter[_NativeFields]):
    def chunks(self, index: int, event: Token | Finished, position: int) -> list[Json]:
        chunk = self.empty_chunk(index) | {"content": event.text}
        if isinstance(event, Finished):
            return [chunk | self._finish_fields(event.result)]
        chunk["tokens"] = [event.step.token_id]
        if self.fields.n_probs:
            # Mikupad rebuilds the text from these, so `token` must be the text that was sent.
            entry = {**self._probabilities(index, event.step, position), "token": event.text}
            chunk["completion_probabilities"] = [entry]
        if self.fields.return_steps:
            chunk["steps"] = [step_entry(event.step)]
        return [chunk]

    def empty_chunk(self, index: int) -> Json:
        return {"index": index, "content": "", "tokens": [], "stop": False}

    def merge(self, chunks: list[list[Json]]) -> Json | list[Json]:
        responses = [self._merge_one(completion) for completion in chunks]
        return responses[0] if len(responses) == 1 else responses

    def _merge_one(self, chunks: list[Json]) -> Json:
        merged = {**chunks[-1], "content": "".join(chunk["content"] for chunk in chunks)}
        is_wanted = {
            "tokens": self.fields.return_tokens is not False,
            "completion_probabilities": self.fields.n_probs,
            "steps": self.fields.return_steps,
        }
        for key in filter(is_wanted.get, is_wanted):
            merged[key] = [item for chunk in chunks for item in chunk.get(key, ())]
        if entries := merged.get("completion_probabilities"):
            entries[-1]["token"] += chunks[-1]["content"]
        return _select_fields(merged, paths) if (paths := self.fields.response_fields) else merged

    def _probabilities(self, index: int, step: Step, position: int) -> Json:
        output = self.generation.jobs[index].output
        healed = b"" if position else output.healed

        def entry(token: int, **values: Any) -> Json:
            return token_entry(self.backend.vocab, token, healed, id=token, **values)

        if not self.fields.post_sampling_probs:
            scored = output.logprobs[position]
            top = [entry(token, logprob=value) for token, value in scored.top]
            return entry(step.token_id, logprob=scored.logprob, top_logprobs=top)
        probs = {each.id: each.post_sampling_p for each in step.candidates}
        shown = sorted(probs.items(), key=lambda pair: -pair[1])[: self.fields.n_probs]
        top = [entry(token, prob=prob) for token, prob in shown]
        return entry(step.token_id, prob=probs[step.token_id], top_probs=top)

    def _finish_fields(self, result: Result) -> Json:
        stop_type = "limit" if result.finish_reason == "length" else "eos"
        return {
            "stop": True,
            "stop_type": "word" if result.stop_string else stop_type,
            "stopping_word": result.stop_string or "",
            "truncated": result.stats.dropped_tokens > 0 or result.finish_cause == "context",
            "model": self.generation.model,
            **self.generation.finish_fields(result),
            "generation_settings": dataclasses.asdict(result.settings)
            | {"n_predict": result.settings.max_tokens},
            "tokens_predicted": len(result.token_ids),
            "tokens_evaluated": len(result.prompt_token_ids),
            "tokens_cached": result.stats.cached_tokens,
            "has_new_line": "\n" in result.text,
            "prompt": self.backend.tokenizer.decode(result.prompt_token_ids),
        }


def _select_fields(response: Json, paths: list[str]) -> Json:
    """Applies `response_fields`, whose entries are paths such as `generation_settings/seed`."""
    picked = {}
    for path in paths:
        with suppress(KeyError, TypeError):
            picked[path] = reduce(getitem, path.split("/"), response)
    return picked


@router.post("/completion", **openapi_body(LlamaFields))
@router.post("/completions", include_in_schema=False)
async def completion(request: Request) -> Response:
    return await generate(request, LlamaFields, parse, LlamaFormatter)


@router.post("/infill", **openapi_body(InfillFields))
async def infill(request: Request) -> Response:
    return await generate(request, InfillFields, parse, LlamaFormatter)
