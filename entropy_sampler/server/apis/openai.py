"""The fields and formatting that OpenAI's chat and completions APIs share."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

from entropy_sampler.config.stages import COMPLETION
from entropy_sampler.events import Finished, Result, Token
from entropy_sampler.server.backend import Backend
from entropy_sampler.server.bodies import Body
from entropy_sampler.server.encoding import Json, step_entry
from entropy_sampler.server.fields import GenerationFields
from entropy_sampler.server.formatter import Formatter
from entropy_sampler.server.generation import Generation


class StreamOptions(Body):
    include_usage: bool | None = None


class OpenAiFields(GenerationFields):
    stream_options: StreamOptions | None = None
    verbose: Any = None

    def settings(self, tokenize: Callable[[str], list[int]]) -> dict[str, Any]:
        changes = super().settings(tokenize)
        has_penalty = changes["presence_penalty"] or changes["frequency_penalty"]
        if has_penalty and changes["repeat_last_n"] is None:  # OpenAI's cover the whole reply.
            changes["repeat_last_n"] = COMPLETION
        return changes


F = TypeVar("F", bound=OpenAiFields)


class OpenAiFormatter(Formatter[F]):
    """Wraps the partial choices that a subclass makes in OpenAI's envelope, and adds `usage`."""

    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    response_object: ClassVar[str]
    empty_part: ClassVar[Json]

    def __init__(self, fields: F, backend: Backend, generation: Generation) -> None:
        super().__init__(fields, backend, generation)
        self._includes_usage = fields.stream_options and fields.stream_options.include_usage
        self._results: dict[int, Result] = {}

    @property
    def reasoning_tokens(self) -> int:
        return 0

    @abstractmethod
    def parts(self, index: int, event: Token | Finished, position: int) -> Iterator[Json]:
        """The partial choice for each of the event's chunks."""

    def finish_choice(self, choice: Json) -> Json:
        """Converts the merged parts to a choice of the non-streaming response."""
        return choice

    def chunks(self, index: int, event: Token | Finished, position: int) -> list[Json]:
        parts = list(self.parts(index, event, position))
        if isinstance(event, Finished):
            self._results[index] = event.result
            parts[-1].setdefault("finish_reason", event.result.finish_reason)
            parts[-1] |= self.generation.finish_fields(event.result)
        if self.fields.return_steps:
            parts[-1]["steps"] = [step_entry(event.step)] if isinstance(event, Token) else []
        usage = {"usage": None} if self._includes_usage else {}
        return [self._chunk(index, part) | usage for part in parts]

    def empty_chunk(self, index: int) -> Json:
        return self._chunk(index, self.empty_part)

    def final_chunks(self) -> list[Json | str]:
        if self._includes_usage:
            return [self._envelope(self.chunk_object, []) | self._totals(), "[DONE]"]
        return ["[DONE]"]

    def merge(self, chunks: list[list[Json]]) -> Json:
        parts = ([chunk["choices"][0] for chunk in completion] for completion in chunks)
        choices = [self.finish_choice(_merge_parts(each)) for each in parts]
        response = self._envelope(self.response_object, choices) | self._totals()
        if self.fields.verbose:
            prompt = self.backend.tokenizer.decode(self.generation.jobs[0].request.prompt)
            response["__verbose"] = {"prompt": prompt}
        return response

    def _chunk(self, index: int, part: Json) -> Json:
        choice = {"index": index, "logprobs": None, "finish_reason": None, **part}
        return self._envelope(self.chunk_object, [choice])

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": f"{self.id_prefix}-{self.generation.id}",
            "object": kind,
            "created": self.generation.created,
            "model": self.generation.model,
            "system_fingerprint": self.backend.fingerprint,
            "seed": self.generation.settings.seed,
            "choices": choices,
        }

    def _totals(self) -> Json:
        # A prompt counts once, however many choices it has.
        firsts = [result for i, result in self._results.items() if i % (self.fields.n or 1) == 0]
        prompt = sum(len(result.prompt_token_ids) for result in firsts)
        completion = sum(len(result.token_ids) for result in self._results.values())
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(r.stats.cached_tokens for r in firsts)},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }
        return {"usage": usage, "timings": self.timings(0)}


def _merge_parts(parts: list[Any]) -> Any:
    """Joins strings and lists, key by key, as a client does with a stream."""
    parts = [part for part in parts if part is not None]
    match parts[0] if parts else None:
        case dict():
            keys = dict.fromkeys(key for part in parts for key in part)
            return {key: _merge_parts([part.get(key) for part in parts]) for key in keys}
        case str():
            return "".join(parts)
        case list():
            return [item for part in parts for item in part]
        case value:
            return value
