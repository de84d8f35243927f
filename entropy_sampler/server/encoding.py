"""Encodes responses as JSON, in slices if that would otherwise block the event loop."""

import asyncio
import json
import marshal
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from operator import attrgetter
from typing import Any

from starlette.responses import Response, StreamingResponse

from entropy_sampler.events import Candidate, Step
from llama_capi import Vocab

Json = dict[str, Any]
_SLICE_PARTS = 16_384


@dataclass(frozen=True, slots=True)
class _PackedCandidates:
    """Packed, because garbage-collecting up to a million small objects would stall the server."""

    packed: bytes


def step_entry(step: Step) -> Json:
    rows = tuple(map(attrgetter(*Candidate.__slots__), step.candidates))
    return _fields_of(step) | {"candidates": _PackedCandidates(marshal.dumps(rows))}


def token_entry(vocab: Vocab, token: int, healed: bytes, **values: Any) -> Json:
    """A token's entry in a logprobs list, without the `healed` bytes that ended the prompt."""
    piece = vocab.piece(token, special=True).removeprefix(healed)
    return {"token": piece.decode(errors="replace"), "bytes": _byte_values(piece), **values}


def sliced_json(slices: list[str]) -> Response:
    """A JSON response that yields to the event loop after sending each slice."""
    if len(slices) == 1:
        return Response(slices[0], media_type="application/json")

    async def one_by_one() -> AsyncIterator[str]:
        for part in slices:
            yield part
            await asyncio.sleep(0)

    length = {"Content-Length": str(sum(map(len, slices)))}  # The JSON is ASCII.
    return StreamingResponse(one_by_one(), headers=length, media_type="application/json")


def encode(value: object) -> str:
    return _ENCODER.encode(value)


def encode_in_slices(value: object) -> list[str]:
    """Slower than `encode`, but lets other threads take the GIL in between."""
    parts = _ENCODER.iterencode(value)
    return list(iter(lambda: "".join(islice(parts, _SLICE_PARTS)), ""))


@lru_cache(maxsize=65_536)
def _byte_values(piece: bytes) -> tuple[int, ...]:
    """Cached tuples, so that the garbage collector need not track the entries that hold them."""
    return tuple(piece)


def _as_json(value: Any) -> Json | list[Json]:
    if isinstance(value, _PackedCandidates):
        return [
            dict(zip(Candidate.__slots__, row, strict=True)) for row in marshal.loads(value.packed)
        ]
    return _fields_of(value)


def _fields_of(value: Any) -> Json:
    return {name: getattr(value, name) for name in value.__slots__}


# ASCII only: some clients split lines at U+2028, or decode each network read alone.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_as_json)
