"""Takes a POST request from its body to its response, as JSON or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from fastapi.sse import KEEPALIVE_COMMENT, EventSourceResponse, format_sse_event
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from entropy_sampler.errors import GenerationError
from entropy_sampler.events import Finished, Token
from entropy_sampler.server.backend import Backend
from entropy_sampler.server.bodies import B, T, read_body, run_in_thread
from entropy_sampler.server.encoding import Json, encode, encode_in_slices, sliced_json
from entropy_sampler.server.errors import ApiError, as_api_error
from entropy_sampler.server.fields import GenerationFields
from entropy_sampler.server.formatter import F, Formatter
from entropy_sampler.server.generation import Generation
from entropy_sampler.server.guards import client_id
from entropy_sampler.server.request import CompletionRequest
from entropy_sampler.server.threads import LARGE_BYTES, ClientLeftError, while_connected

_KEEP_ALIVE_SECONDS = 15
_LARGE_RESPONSE_ENTRIES = 10_000
_ENTRY_BYTES = 64
_GRAMMAR_WEIGHT = 8  # A byte of grammar counts as this many bytes of body when scheduling work.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def backend_of(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


async def handle(request: Request, body: type[B], work: Callable[[Backend, B], T]) -> T:
    """For routes that generate nothing: reads the body, and runs `work` off the event loop."""
    fields = await read_body(request, body)
    return await run_in_thread(request, lambda: work(backend_of(request), fields))


async def generate(
    request: Request,
    body: type[F],
    parse: Callable[[F, Backend], CompletionRequest],
    formatter: Callable[[F, Backend, Generation], Formatter[Any]],
) -> Response:
    """For generation routes: reads the body, parses it, runs it and formats the events."""
    backend = backend_of(request)
    backend.worker.check_room()
    fields = await read_body(request, body)
    if request.state.size <= LARGE_BYTES:  # A long grammar or schema can take seconds to compile.
        request.state.size += len(str(fields.grammar_sources())) * _GRAMMAR_WEIGHT

    def prepare() -> Response:
        generation = backend.prepare(parse(fields, backend), client_id(request))
        return _GenerationResponse(formatter(fields, backend, generation))

    # Rendering and tokenizing a long prompt would block the other streams.
    return await run_in_thread(request, prepare)


class _GenerationResponse(Response):
    """Runs the jobs while it responds, and cancels them as soon as the client disconnects."""

    def __init__(self, formatter: Formatter[GenerationFields]) -> None:
        super().__init__()
        self._formatter = formatter
        self._generation = formatter.generation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._generation.running(), suppress(ClientLeftError):
            if self._formatter.fields.stream:
                stream = EventSourceResponse(self._stream(), headers=_STREAM_HEADERS)
                await while_connected(receive, stream.stream_response(send))
            else:
                response = await while_connected(receive, self._collect())
                await response(scope, receive, send)

    async def _collect(self) -> Response:
        formatter = self._formatter
        chunks: list[list[Json]] = [[] for _ in self._generation.jobs]
        async for index, event in self._generation.events(is_buffered=True):
            if isinstance(event, Token | Finished):
                chunks[index] += formatter.format(index, event)
            await asyncio.sleep(0)  # A backlog of events must not starve other requests.
        entries = sum(map(len, chunks)) + self._generation.buffered_entries
        is_large = entries > _LARGE_RESPONSE_ENTRIES

        def encode_merged() -> list[str]:
            merged = formatter.merge(chunks)
            return encode_in_slices(merged) if is_large else [encode(merged)]

        size = entries * _ENTRY_BYTES if is_large else 0
        return sliced_json(await formatter.backend.threads.run(encode_merged, size))

    async def _stream(self) -> AsyncIterator[bytes]:
        formatter = self._formatter
        try:
            async for index, event in self._generation.events(idle_seconds=_KEEP_ALIVE_SECONDS):
                if event is None:  # Proxies drop a stream that is silent.
                    yield KEEPALIVE_COMMENT
                elif formatter.fields.return_progress:
                    for chunk in formatter.progress_chunks(index, event):
                        yield self._sse(chunk)
                if isinstance(event, Token | Finished):
                    for chunk in formatter.format(index, event):
                        yield self._sse(chunk)
            for last in formatter.final_chunks():
                yield self._sse(last)
        except (GenerationError, ApiError) as error:
            yield self._sse(formatter.error_chunk(as_api_error(error)))

    def _sse(self, data: Json | str) -> bytes:
        if isinstance(data, str):
            return format_sse_event(data_str=data)
        name = data["type"] if self._formatter.names_events else None
        return format_sse_event(data_str=encode(data), event=name)
