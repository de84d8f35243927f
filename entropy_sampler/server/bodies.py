"""Reads, limits and validates JSON request bodies, and describes them for OpenAPI."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import ClientDisconnect, Request

from entropy_sampler.server.errors import ApiError
from entropy_sampler.server.options import MAX_BODY_BYTES, MAX_JSON_DEPTH, MAX_JSON_ITEMS
from entropy_sampler.server.threads import RequestThreads, while_connected


class Body(BaseModel):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)


B = TypeVar("B", bound=Body)
T = TypeVar("T")

_SLICE_BYTES = 1 << 18


async def read_body(request: Request, model: type[B], limit_factor: int = 1) -> B:
    """Ignores Content-Type, because `curl -d` and some clients send JSON under other types."""
    max_bytes, max_items = limit_factor * MAX_BODY_BYTES, limit_factor * MAX_JSON_ITEMS
    too_large = ApiError(413, f"the body is larger than the limit of {max_bytes >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > max_bytes:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "the body ended early.") from None
    request.state.size, request.state.arrived = len(data), time.monotonic()
    # Each step holds the GIL throughout, so they are separate to let other work run in between.
    value = await run_in_thread(request, lambda: _parse(bytes(data), max_items))
    return await run_in_thread(request, lambda: validate(value, model))


async def run_in_thread(request: Request, work: Callable[[], T]) -> T:
    """Runs `work` off the event loop, unless the client disconnects. Call `read_body` first."""
    threads: RequestThreads = request.app.state.backend.threads
    running = threads.run(work, request.state.size, request.state.arrived)
    return await while_connected(request.receive, running)


def openapi_body(model: type[Body]) -> dict[str, Any]:
    """Route options that put `model` in the OpenAPI schema as the request's body."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [inline(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inline(definitions[node["$ref"].rpartition("/")[2]])
        return {key: inline(value) for key, value in node.items()}

    content = {"application/json": {"schema": inline(schema)}}
    return {"openapi_extra": {"requestBody": {"required": True, "content": content}}}


def count_items(data: bytes) -> int:
    """Counts the strings, arrays and objects in JSON without parsing it."""
    quotes = brackets = 0
    escape = b""
    for start in range(0, len(data), _SLICE_BYTES):
        part = (escape + data[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if part.endswith(b"\\") else b""
        pieces = part.replace(b'\\"', b"").split(b'"')
        outside = b"".join(pieces[quotes % 2 :: 2])
        brackets += outside.count(b"[") + outside.count(b"{")
        quotes += len(pieces) - 1
    return quotes // 2 + brackets


def _parse(data: bytes, max_items: int) -> dict[str, Any]:
    if len(data) > max_items and count_items(data) > max_items:
        raise ApiError(
            400,
            f"the JSON is past the limit of {max_items:,} strings, arrays and objects, "
            "nested ones included.",
        )
    try:
        value = pydantic_core.from_json(
            data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False
        )
    except ValueError as error:
        if "recursion limit" in str(error):
            raise ApiError(400, f"the JSON is nested deeper than {MAX_JSON_DEPTH}.") from None
        is_cut = "hex escape" in str(error)
        hint = " A string holds half of a surrogate pair, such as a cut emoji." if is_cut else ""
        raise ApiError(400, f"the body is not valid JSON: {error}.{hint}") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object.")
    return value


def validate(value: dict[str, Any], model: type[B]) -> B:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        # A union has an error for each alternative. The most deeply nested is the most useful.
        errors = error.errors(include_input=False, include_url=False)
        deepest = max(errors, key=lambda f: (len(f["loc"]), not f["type"].endswith("_type")))
        path, problem = _path(value, deepest), deepest["msg"].removeprefix("Value error, ")
        raise ApiError(400, f"{'.'.join(path)}: {problem}.", param=path[0]) from None


def _path(body: dict[str, Any], error: pydantic_core.ErrorDetails) -> list[str]:
    """The keys that lead to the error. Its `loc` also names the alternatives of unions."""
    name, *inner = error["loc"]
    path, value = [name], body.get(str(name), {})
    for key in inner:
        with suppress(LookupError, TypeError):
            value = value[key]
            path.append(key)
    missing = inner[-1:] if error["type"] == "missing" else []
    return [f"{key!s:.40}" for key in path + missing]
