"""OpenAI's completions API: POST /v1/completions."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field, field_validator

from entropy_sampler.events import Finished, Token
from entropy_sampler.prompt.inputs import RawPrompt
from entropy_sampler.sampling.logprobs import TokenLogprob
from entropy_sampler.server.apis.openai import OpenAiFields, OpenAiFormatter
from entropy_sampler.server.backend import Backend
from entropy_sampler.server.bodies import openapi_body
from entropy_sampler.server.encoding import Json
from entropy_sampler.server.errors import unsupported
from entropy_sampler.server.fields import TokenIds
from entropy_sampler.server.generation import Generation
from entropy_sampler.server.options import MAX_LOGPROBS
from entropy_sampler.server.request import CompletionRequest
from entropy_sampler.server.responses import generate
from entropy_sampler.text.stream import TextStream

router = APIRouter()


class CompletionFields(OpenAiFields):
    prompt: str | TokenIds | Annotated[list[str | TokenIds], Field(fail_fast=True)]
    echo: bool | None = None
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    best_of: int | None = None
    suffix: str | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_off(cls, value: Any) -> Any:
        return None if value is False else value

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


def parse(fields: CompletionFields, _backend: Backend) -> CompletionRequest:
    if (fields.best_of or 1) > (fields.n or 1):
        raise unsupported("best_of", "choosing among completions is")
    is_scored = bool(fields.echo) and fields.logprobs is not None
    return CompletionRequest(
        fields=fields,
        prompts=[
            RawPrompt([p] if isinstance(p, str) else p, fields.suffix or "", is_scored=is_scored)
            for p in fields.prompts
        ],
        top_logprobs=fields.logprobs,
        expendable=is_scored,
    )


class CompletionFormatter(OpenAiFormatter[CompletionFields]):
    id_prefix = "cmpl"
    chunk_object = response_object = "text_completion"
    empty_part: ClassVar[Json] = {"text": ""}

    def __init__(self, fields: CompletionFields, backend: Backend, generation: Generation) -> None:
        super().__init__(fields, backend, generation)
        self._vocab = backend.vocab
        texts = [p if isinstance(p, str) else backend.tokenizer.decode(p) for p in fields.prompts]
        self._prompt_texts = [text for text in texts for _ in range(fields.n or 1)]
        self._offsets = [_Offsets(len(text)) for text in self._prompt_texts]

    def parts(self, index: int, event: Token | Finished, position: int) -> Iterator[Json]:
        job = self.generation.jobs[index]
        wants_logprobs = job.request.top_logprobs is not None
        if position == 0 and self.fields.echo:
            yield {"text": self._prompt_texts[index], "logprobs": self._echoed_logprobs(index)}
        # With `echo` the end token is listed too: evaluation harnesses always drop the last entry.
        entries = job.output.logprobs[position : position + 1]
        if isinstance(event, Finished) and not self.fields.echo:
            entries = []
        offsets = [
            self._offsets[index].advance(self._vocab.piece(e.token).removeprefix(e.healed))
            for e in entries
        ]
        logprobs = self._logprobs(entries, offsets) if wants_logprobs else None
        yield {"text": event.text, "logprobs": logprobs}

    def _echoed_logprobs(self, index: int) -> Json | None:
        job = self.generation.jobs[index]
        if job.request.scores_from is None:
            return None
        pieces = [self._vocab.piece(token, special=True) for token in job.request.prompt]
        if not self._prompt_texts[index].encode().startswith(pieces[0]):
            pieces[0] = b""  # A BOS that we added.
        first, *offsets = map(_Offsets(0).advance, pieces)
        logprobs = self._logprobs(job.output.prompt_logprobs, offsets)
        first_entry = [self._token_text(job.request.prompt[0]), None, None, first]  # No logprob.
        for column, value in zip(logprobs.values(), first_entry, strict=True):
            column.insert(0, value)
        return logprobs

    def _logprobs(self, entries: list[TokenLogprob], offsets: list[int]) -> Json:
        return {
            "tokens": [self._token_text(entry.token, entry.healed) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [
                {
                    self._token_text(t, entry.healed): value
                    for t, value in (*entry.top, (entry.token, entry.logprob))
                }
                for entry in entries
            ],
            "text_offset": offsets,
        }

    def _token_text(self, token: int, healed: bytes = b"") -> str:
        """The token's text, or OpenAI's `bytes:` notation if it is not valid UTF-8."""
        piece = self._vocab.piece(token, special=True).removeprefix(healed)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class _Offsets:
    """Tracks the character offset at which each token starts."""

    def __init__(self, start: int) -> None:
        self._next = start
        self._stream = TextStream()

    def advance(self, piece: bytes) -> int:
        offset = self._next
        self._next += len(self._stream.push(piece))
        return offset


@router.post("/v1/completions", **openapi_body(CompletionFields))
async def completions(request: Request) -> Response:
    return await generate(request, CompletionFields, parse, CompletionFormatter)
