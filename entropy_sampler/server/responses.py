"""Answers a generating route: parse, prepare, run, and format, whole or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from typing import Protocol, TypeVar

from fastapi.sse import KEEPALIVE_COMMENT, EventSourceResponse, format_sse_event
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from entropy_sampler.errors import GenerationError
from entropy_sampler.events import Finished, PromptProgress, Token
from entropy_sampler.server.backend import Backend
from entropy_sampler.server.bodies import off_the_loop, read_body
from entropy_sampler.server.encoding import Json, encode, encode_in_slices, sliced_json
from entropy_sampler.server.errors import ApiError, as_api_error
from entropy_sampler.server.fields import GenerationFields
from entropy_sampler.server.generation import Generation
from entropy_sampler.server.guards import client_id
from entropy_sampler.server.request import CompletionRequest
from entropy_sampler.server.threads import LARGE_BYTES, ClientLeftError, while_connected
from entropy_sampler.server.timings import Progress

F = TypeVar("F", bound=GenerationFields)

_KEEP_ALIVE_SECONDS = 15
_LARGE_RESPONSE_ENTRIES = 10_000
_ENTRY_BYTES = 64
_GRAMMAR_WEIGHT = 8
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Formatter(Protocol):
    """Turns events into one API's JSON. A whole response is made of its chunks, so they agree."""

    def chunks(self, index: int, event: Token | Finished) -> Iterator[Json]: ...

    def empty_chunk(self, index: int) -> Json:
        """A chunk without text, which can carry the prompt's progress."""

    def closing(self) -> Iterator[Json | str]:
        """What a stream ends with."""

    def whole(self, chunks: list[Json]) -> Json | list[Json]: ...


def backend_of(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


async def respond(
    request: Request,
    body: type[F],
    parse: Callable[[F, Backend], CompletionRequest],
    formatter: Callable[[F, Backend, Generation], Formatter],
) -> Response:
    backend = backend_of(request)
    backend.worker.check_room()
    fields = await read_body(request, body)
    if request.state.size <= LARGE_BYTES:  # A long grammar or schema can take seconds to compile.
        request.state.size += len(str(fields.constraints())) * _GRAMMAR_WEIGHT

    def prepare() -> Response:
        generation = backend.prepare(parse(fields, backend), client_id(request))
        return _GenerationResponse(
            backend, generation, formatter(fields, backend, generation), fields
        )

    # Rendering and tokenizing a long prompt would hold up the other streams.
    return await off_the_loop(request, prepare)


class _GenerationResponse(Response):
    """It watches the socket throughout, so a client that leaves stops its work at once."""

    def __init__(
        self,
        backend: Backend,
        generation: Generation,
        formatter: Formatter,
        fields: GenerationFields,
    ) -> None:
        super().__init__()
        self._threads = backend.threads
        self._generation = generation
        self._formatter = formatter
        self._fields = fields

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._generation.running(), suppress(ClientLeftError):
            if self._fields.stream:
                stream = EventSourceResponse(self._stream(), headers=_STREAM_HEADERS)
                await while_connected(receive, stream.stream_response(send))
            else:
                whole = await while_connected(receive, self._whole())
                await whole(scope, receive, send)

    async def _whole(self) -> Response:
        chunks: list[Json] = []
        async for index, event in self._generation.events(are_kept=True):
            if isinstance(event, Token | Finished):
                chunks += self._formatter.chunks(index, event)
            await asyncio.sleep(0)  # A backlog of events must not keep the loop to itself.
        entries = len(chunks) + self._generation.listed
        is_large = entries > _LARGE_RESPONSE_ENTRIES

        def encode_whole() -> list[str]:
            whole = self._formatter.whole(chunks)
            return encode_in_slices(whole) if is_large else [encode(whole)]

        size = entries * _ENTRY_BYTES if is_large else 0
        return sliced_json(await self._threads.run(encode_whole, size))

    async def _stream(self) -> AsyncIterator[bytes]:
        formatter, jobs = self._formatter, self._generation.jobs
        progress = [Progress(job) for job in jobs] if self._fields.return_progress else []
        try:
            async for index, event in self._generation.events(idle_seconds=_KEEP_ALIVE_SECONDS):
                if event is None:  # Proxies drop a stream that is silent.
                    yield KEEPALIVE_COMMENT
                    continue
                for report in progress[index].reports(event) if progress else ():
                    yield _event(formatter.empty_chunk(index) | {"prompt_progress": report})
                if not isinstance(event, PromptProgress):
                    for chunk in formatter.chunks(index, event):
                        yield _event(chunk)
            for last in formatter.closing():
                yield _event(last)
        except (GenerationError, ApiError) as error:
            yield _event(as_api_error(error).body)


def _event(data: Json | str) -> bytes:
    return format_sse_event(data_str=data if isinstance(data, str) else encode(data))
