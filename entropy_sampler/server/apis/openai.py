"""What OpenAI's two generating routes have in common."""

from collections.abc import Iterator
from typing import Any, ClassVar

from entropy_sampler.events import Finished, Result, Token
from entropy_sampler.server.backend import Backend
from entropy_sampler.server.bodies import Body
from entropy_sampler.server.encoding import Json, step_entry
from entropy_sampler.server.fields import GenerationFields
from entropy_sampler.server.generation import Generation
from entropy_sampler.server.timings import timings


class StreamOptions(Body):
    include_usage: bool | None = None


class OpenAiFields(GenerationFields):
    stream_options: StreamOptions | None = None
    verbose: Any = None


class OpenAiFormatter:
    """A subclass gives each event's part of a choice; parts add up to the whole choice."""

    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_object: ClassVar[str]
    empty_part: ClassVar[Json]

    def __init__(self, fields: OpenAiFields, backend: Backend, generation: Generation) -> None:
        self.generation = generation
        self._vocab = backend.vocab
        self._choices = fields.n or 1
        self._returns_steps = fields.return_steps
        self._includes_usage = fields.stream_options and fields.stream_options.include_usage
        self._times_each_token = fields.timings_per_token
        self._fingerprint = backend.fingerprint
        prompt = generation.jobs[0].request.prompt
        self._verbose = (
            {"__verbose": {"prompt": backend.tokenizer.decode(prompt)}} if fields.verbose else {}
        )
        self._results: dict[int, Result] = {}
        self._written = [0] * len(generation.jobs)

    def parts(self, index: int, event: Token | Finished, position: int) -> Iterator[Json]:
        """`position` is the number of this text's tokens before the event."""
        raise NotImplementedError

    def finish(self, choice: Json) -> Json:
        """Turns the sum of the parts into the unstreamed choice."""
        return choice

    def chunks(self, index: int, event: Token | Finished) -> Iterator[Json]:
        parts = list(self.parts(index, event, self._written[index]))
        self._written[index] += isinstance(event, Token)
        if isinstance(event, Finished):
            self._results[index] = event.result
            parts[-1].setdefault("finish_reason", event.result.finish_reason)
            parts[-1] |= self.generation.ending(event.result)
        if self._returns_steps:
            parts[-1]["steps"] = [step_entry(event.step)] if isinstance(event, Token) else []
        usage = {"usage": None} if self._includes_usage else {}
        for part in parts:
            choice = {"index": index, "logprobs": None, "finish_reason": None, **part}
            chunk = {**self._envelope(self.chunk_object, [choice]), **usage}
            if part is parts[-1] and (isinstance(event, Finished) or self._times_each_token):
                chunk["timings"] = self._timings(index)
            yield chunk

    def empty_chunk(self, index: int) -> Json:
        choice = {"index": index, "logprobs": None, "finish_reason": None, **self.empty_part}
        return self._envelope(self.chunk_object, [choice])

    def closing(self) -> Iterator[Json | str]:
        if self._includes_usage:
            yield {**self._envelope(self.chunk_object, []), **self._totals()}
        yield "[DONE]"

    def whole(self, chunks: list[Json]) -> Json:
        parts: list[list[Json]] = [[] for _ in self._written]
        for chunk in chunks:
            (choice,) = chunk["choices"]
            parts[choice["index"]].append(choice)
        choices = [self.finish(_add_up(choice_parts)) for choice_parts in parts]
        return {**self._envelope(self.whole_object, choices), **self._totals(), **self._verbose}

    def _totals(self) -> Json:
        return {"usage": self._usage(), "timings": self._timings(0)}

    def _timings(self, index: int) -> Json:
        return timings(self.generation.jobs[index], self._written[index])

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": f"{self.id_prefix}-{self.generation.id}",
            "object": kind,
            "created": self.generation.created,
            "model": self.generation.model,
            "system_fingerprint": self._fingerprint,
            "seed": self.generation.settings.seed,
            "choices": choices,
        }

    def _usage(self) -> Json:
        # A prompt counts once, however many choices it has.
        firsts = [result for i, result in self._results.items() if i % self._choices == 0]
        prompt = sum(len(result.prompt_token_ids) for result in firsts)
        completion = sum(len(result.token_ids) for result in self._results.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(r.stats.cached_tokens for r in firsts)},
        }


def _add_up(parts: list[Any]) -> Any:
    """Joins strings and lists, key by key, as a client does with a stream."""
    parts = [part for part in parts if part is not None]
    match parts[0] if parts else None:
        case dict():
            keys = dict.fromkeys(key for part in parts for key in part)
            return {key: _add_up([part.get(key) for part in parts]) for key in keys}
        case str():
            return "".join(parts)
        case list():
            return [item for part in parts for item in part]
        case value:
            return value
