"""Encodes responses as JSON, without holding up the event loop for a large one."""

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


def encode(value: object) -> str:
    return _ENCODER.encode(value)


def encode_in_slices(value: object) -> list[str]:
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
