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
from entropy_sampler.prompt.inputs import Prompt, RawPrompt
from entropy_sampler.server.backend import Backend
from entropy_sampler.server.bodies import Body, documented
from entropy_sampler.server.encoding import Json, step_entry, token_entry
from entropy_sampler.server.errors import unsupported
from entropy_sampler.server.fields import GenerationFields
from entropy_sampler.server.generation import Generation
from entropy_sampler.server.options import MAX_INFILL_FILES, MAX_N_PROBS
from entropy_sampler.server.request import CompletionRequest
from entropy_sampler.server.responses import respond
from entropy_sampler.server.timings import timings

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
    def _take_text_of_objects(cls, prompt: Any) -> Any:
        def text_of(item: Any) -> Any:
            if isinstance(item, dict) and item.get("multimodal_data"):
                raise ValueError("images and audio are not supported by this server")
            return item.get("prompt_string", item) if isinstance(item, dict) else item

        return list(map(text_of, prompt)) if isinstance(prompt, list) else text_of(prompt)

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
    context_shift: bool | None = Field(True, description="Editors send more than fits.")

    def prompts(self) -> list[Prompt]:
        files = [(file.filename, file.text) for file in self.input_extra or ()]
        return [RawPrompt([self.input_prefix + (self.prompt or "")], self.input_suffix, files)]


def parse(fields: _NativeFields, _backend: Backend) -> CompletionRequest:
    if fields.image_data:
        raise unsupported("image_data", "images are")
    is_post = bool(fields.n_probs and fields.post_sampling_probs)
    return CompletionRequest(
        fields=fields,
        prompts=fields.prompts(),
        top_logprobs=fields.n_probs if fields.n_probs and not is_post else None,
        lists_candidates=is_post,
    )


class LlamaFormatter:
    def __init__(self, fields: _NativeFields, backend: Backend, generation: Generation) -> None:
        self.generation = generation
        self._fields = fields
        self._vocab = backend.vocab
        self._decode = backend.tokenizer.decode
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
            "truncated": stats.dropped_tokens > 0 or result.finish_cause == "context",
            "model": self.generation.model,
            **self.generation.ending(result),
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
    return await respond(request, LlamaFields, parse, LlamaFormatter)


@router.post("/infill", **documented(InfillFields))
async def infill(request: Request) -> Response:
    return await respond(request, InfillFields, parse, LlamaFormatter)
