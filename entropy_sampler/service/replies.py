"""Sends a generation to its client, whole or as server-sent events."""

import asyncio
import json
import marshal
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from operator import attrgetter
from typing import Any, Protocol, TypeVar

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from entropy_sampler.errors import GenerationError
from entropy_sampler.events import Candidate, Finished, PromptProgress, Step, Token
from entropy_sampler.service.backend import Backend
from entropy_sampler.service.bodies import off_the_loop, read_body
from entropy_sampler.service.errors import ApiError, as_api_error
from entropy_sampler.service.fields import GenerationFields
from entropy_sampler.service.generation import Generation
from entropy_sampler.service.guards import client_id
from entropy_sampler.service.threads import LARGE_BYTES, ClientLeftError, while_connected
from entropy_sampler.service.timings import Progress
from llama_capi import Vocab

Json = dict[str, Any]
F = TypeVar("F", bound=GenerationFields)

_KEEP_ALIVE_SECONDS = 15
_LARGE_REPLY_ENTRIES = 10_000
_ENTRY_BYTES = 64
_GRAMMAR_WEIGHT = 8
_SLICE_PARTS = 16_384
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Format(Protocol):
    """One route's shapes. A whole reply is made of its chunks, so the two cannot differ."""

    generation: Generation

    def chunks(self, index: int, event: Token | Finished) -> Iterator[Json]: ...

    def empty_chunk(self, index: int) -> Json:
        """A chunk without text, which can carry the prompt's progress."""

    def closing(self) -> Iterator[Json | str]:
        """What a stream ends with."""

    def whole(self, chunks: list[Json]) -> Json | list[Json]: ...


def backend_of(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


@dataclass(frozen=True, slots=True)
class _Candidates:
    """A reply may hold a million, and collecting or freeing that many objects stops the server."""

    packed: bytes


def step_entry(step: Step) -> Json:
    rows = tuple(map(attrgetter(*Candidate.__slots__), step.candidates))
    return _fields_of(step) | {"candidates": _Candidates(marshal.dumps(rows))}


def token_entry(vocab: Vocab, token: int, healed: bytes, **values: Any) -> Json:
    """A token in a list of probabilities, with its raw bytes, less those that the prompt had."""
    piece = vocab.piece(token, special=True).removeprefix(healed)
    return {"token": piece.decode(errors="replace"), "bytes": _byte_values(piece), **values}


async def generate(
    request: Request, model: type[F], prepare: Callable[[Backend, F], Format]
) -> Response:
    backend = backend_of(request)
    backend.check_room()
    fields = await read_body(request, model)
    fields.refuse_unsupported()
    fields.set_client(client_id(request))
    if request.state.size <= LARGE_BYTES:  # A long grammar or schema can take seconds to compile.
        request.state.size += len(str(fields.constraints())) * _GRAMMAR_WEIGHT
    # Rendering and tokenizing a long prompt would hold up the other streams.
    return _Reply(await off_the_loop(request, lambda: prepare(backend, fields)), fields)


class _Reply(Response):
    """Watches the socket throughout, so a client that leaves stops its work at once."""

    def __init__(self, shapes: Format, fields: GenerationFields) -> None:
        super().__init__()
        self._shapes = shapes
        self._stream = fields.stream
        jobs = shapes.generation.jobs if fields.return_progress else []
        self._progress = {index: Progress(job) for index, job in enumerate(jobs)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._shapes.generation.running(), suppress(ClientLeftError):
            work = (
                self._send_stream(send) if self._stream else self._send_whole(scope, receive, send)
            )
            await while_connected(receive, work)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        chunks: list[Json] = []
        generation = self._shapes.generation
        async for index, event in generation.events(are_kept=True):
            if not isinstance(event, PromptProgress):
                chunks += self._shapes.chunks(index, event)
            await asyncio.sleep(0)  # A backlog of events must not keep the loop to itself.
        entries = len(chunks) + generation.listed
        is_large = entries > _LARGE_REPLY_ENTRIES

        def encode() -> list[str]:
            whole = self._shapes.whole(chunks)
            return _encode_in_slices(whole) if is_large else [_ENCODER.encode(whole)]

        slices = await generation.threads.run(encode, entries * _ENTRY_BYTES * is_large)
        await sliced_json(slices)(scope, receive, send)

    async def _send_stream(self, send: Send) -> None:
        async def write(text: str) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        async def keep_alive() -> None:  # Proxies drop a stream that is silent in the queue.
            while True:
                await asyncio.sleep(_KEEP_ALIVE_SECONDS)
                if not has_begun:
                    await write(": waiting\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        has_begun, pings = False, asyncio.create_task(keep_alive())
        try:
            async for index, event in self._shapes.generation.events():
                for report in self._progress[index].reports(event) if self._progress else ():
                    await write(
                        _event(self._shapes.empty_chunk(index) | {"prompt_progress": report})
                    )
                if not isinstance(event, PromptProgress):
                    has_begun = True
                    for chunk in self._shapes.chunks(index, event):
                        await write(_event(chunk))
            for last in self._shapes.closing():
                await write(_event(last))
        except (GenerationError, ApiError) as error:
            await write(_event(as_api_error(error).body))
        finally:
            pings.cancel()
        await send({"type": "http.response.body", "body": b""})


def sliced_json(slices: list[str]) -> Response:
    """A reply that goes out slice by slice, so that a large one does not hold up the event loop."""
    if len(slices) == 1:
        return Response(slices[0], media_type="application/json")

    async def one_by_one() -> AsyncIterator[str]:
        for part in slices:
            yield part
            await asyncio.sleep(0)

    length = {"Content-Length": str(sum(map(len, slices)))}  # They are ASCII.
    return StreamingResponse(one_by_one(), headers=length, media_type="application/json")


def _event(data: Json | str) -> str:
    return f"data: {data if isinstance(data, str) else _ENCODER.encode(data)}\n\n"


def _encode_in_slices(value: object) -> list[str]:
    """Slower than `encode`, but that keeps the interpreter's lock until it is done."""
    parts = _ENCODER.iterencode(value)
    return list(iter(lambda: "".join(islice(parts, _SLICE_PARTS)), ""))


@lru_cache(maxsize=65_536)
def _byte_values(piece: bytes) -> tuple[int, ...]:
    """Shared, so that the garbage collector need not track each entry that holds them."""
    return tuple(piece)


def _as_json(value: Any) -> Json | list[Json]:
    if isinstance(value, _Candidates):
        return [
            dict(zip(Candidate.__slots__, row, strict=True)) for row in marshal.loads(value.packed)
        ]
    return _fields_of(value)


def _fields_of(value: Any) -> Json:
    return {name: getattr(value, name) for name in value.__slots__}


# ASCII only: some clients split lines at U+2028, or decode each network read alone.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_as_json)
