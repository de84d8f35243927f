"""POST /completion, as llama.cpp's server has it."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from entropy_sampler.events import Finished, Result, Step, Token
from entropy_sampler.service.backend import Backend
from entropy_sampler.service.bodies import documented
from entropy_sampler.service.errors import unsupported
from entropy_sampler.service.fields import GenerationFields
from entropy_sampler.service.options import MAX_N_PROBS
from entropy_sampler.service.replies import Json, generate, token_entry

router = APIRouter()

_Pieces = Annotated[list[StrictInt | str], Field(fail_fast=True)]


class LlamaFields(GenerationFields):
    prompt: str | _Pieces | Annotated[list[str | _Pieces], Field(fail_fast=True)]
    n_probs: int | None = Field(None, ge=0, le=MAX_N_PROBS)
    post_sampling_probs: bool | None = None
    image_data: Any = None

    def refuse_unsupported(self) -> None:
        if self.image_data:
            raise unsupported("image_data", "images are")

    @property
    def prompts(self) -> list[Any]:
        """A list with a token id in it is one prompt; any other list is several."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        is_one = not self.prompt or any(isinstance(item, int) for item in self.prompt)
        return [self.prompt] if is_one else list(self.prompt)


class LlamaFormat:
    def __init__(self, backend: Backend, fields: LlamaFields) -> None:
        given = fields.prompts
        backend.check_choices(fields, len(given))
        self._fields = fields
        self._vocab = backend.vocab
        is_post = bool(fields.n_probs and fields.post_sampling_probs)
        self.generation = backend.prepare(
            fields,
            [backend.encoder.encode_pieces([p] if isinstance(p, str) else p) for p in given],
            top_logprobs=fields.n_probs if fields.n_probs and not is_post else None,
            lists_candidates=is_post or bool(fields.return_steps),
        )
        self._written = [0] * len(self.generation.jobs)

    def chunks(self, index: int, event: Token | Finished) -> Iterator[Json]:
        chunk: Json = {"index": index, "content": event.text, "tokens": [], "stop": False}
        if isinstance(event, Finished):
            yield chunk | self._ending(event.result)
            return
        chunk["tokens"] = [event.step.token_id]
        if self._fields.n_probs:
            # Mikupad rebuilds the text from these, so `token` is the text that was released.
            entry = {**self._probabilities(index, event.step), "token": event.text}
            chunk["completion_probabilities"] = [entry]
        if self._fields.return_steps:
            chunk["steps"] = [event.step]
        self._written[index] += 1
        yield chunk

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
            "tokens": True,
            "completion_probabilities": self._fields.n_probs,
            "steps": self._fields.return_steps,
        }
        for key in filter(lists.get, lists):
            reply[key] = [item for chunk in chunks for item in chunk.get(key, ())]
        if entries := reply.get("completion_probabilities"):
            entries[-1]["token"] += chunks[-1]["content"]
        return reply

    def _probabilities(self, index: int, step: Step) -> Json:
        if not self._fields.post_sampling_probs:
            scored = self.generation.jobs[index].output.logprobs[self._written[index]]
            top = [self._entry(token, logprob=value) for token, value in scored.top]
            return self._entry(step.token_id, logprob=scored.logprob, top_logprobs=top)
        chances = _plain_chances(step, self.generation.settings.temperature)
        shown = list(chances.items())[: self._fields.n_probs]
        top = [self._entry(token, prob=chance) for token, chance in shown]
        return self._entry(step.token_id, prob=chances[step.token_id], top_probs=top)

    def _entry(self, token: int, **values: Any) -> Json:
        return token_entry(self._vocab, token, id=token, **values)

    def _ending(self, result: Result) -> Json:
        stats, written = result.stats, len(result.token_ids)
        stop_type = "limit" if result.finish_reason == "length" else "eos"
        return {
            "stop": True,
            "stop_type": "word" if result.stop_string else stop_type,
            "stopping_word": result.stop_string or "",
            "truncated": False,
            "model": self.generation.model,
            "seed": result.seed,
            "generation_settings": dataclasses.asdict(result.settings),
            "tokens_predicted": written,
            "tokens_evaluated": len(result.prompt_token_ids),
            "tokens_cached": stats.cached_tokens,
            "timings": {
                "cache_n": stats.cached_tokens,
                "prompt_n": len(result.prompt_token_ids) - stats.cached_tokens,
                "prompt_ms": stats.prefill_seconds * 1000,
                "predicted_n": written,
                "predicted_ms": stats.seconds * 1000,
                "predicted_per_second": written / stats.seconds if stats.seconds else 0,
            },
        }


def _plain_chances(step: Step, temperature: float) -> dict[int, float]:
    """After the filters and temperature. The lazy search never learns look-ahead's chances."""
    if temperature == 0:
        return {c.id: float(c.id == step.token_id) for c in step.candidates}
    best = step.candidates[0].p or 1
    weights = {c.id: (c.p / best) ** (1 / temperature) for c in step.candidates}
    total = sum(weights.values()) or 1
    return {token: weight / total for token, weight in weights.items()}


@router.post("/completion", **documented(LlamaFields))
@router.post("/completions", include_in_schema=False)
async def completion(request: Request) -> Response:
    return await generate(request, LlamaFields, LlamaFormat)
