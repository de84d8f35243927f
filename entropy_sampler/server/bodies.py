"""Reads a request's JSON within the limits, and describes it in the OpenAPI schema."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import ClientDisconnect, Request

from entropy_sampler.server.errors import ApiError
from entropy_sampler.server.options import MAX_BODY_BYTES, MAX_JSON_DEPTH, MAX_JSON_ITEMS
from entropy_sampler.server.threads import SideThreads, while_connected


class Body(BaseModel):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)


B = TypeVar("B", bound=Body)
T = TypeVar("T")

_SLICE_BYTES = 1 << 18


async def read_body(request: Request, model: type[B]) -> B:
    """Any Content-Type is taken: `curl -d` and some clients send JSON under another."""
    too_large = ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "the body ended early.") from None
    request.state.size, request.state.since = len(data), time.monotonic()
    # Each step keeps the interpreter's lock throughout, so others get a turn between them.
    value = await off_the_loop(request, lambda: _parse(bytes(data)))
    return await off_the_loop(request, lambda: _validate(value, model))


async def off_the_loop(request: Request, work: Callable[[], T]) -> T:
    """Work for a request whose body has been read. It never begins if the client leaves first."""
    threads: SideThreads = request.app.state.backend.threads
    running = threads.run(work, request.state.size, request.state.since)
    return await while_connected(request.receive, running)


def documented(model: type[Body]) -> dict[str, Any]:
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
    """The strings, arrays and objects in a JSON text, without building any of them."""
    quotes = brackets = 0
    escape = b""
    for start in range(0, len(data), _SLICE_BYTES):
        part = (escape + data[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" * part.endswith(b"\\")
        pieces = part.replace(b'\\"', b"").split(b'"')
        outside = b"".join(pieces[quotes % 2 :: 2])
        brackets += outside.count(b"[") + outside.count(b"{")
        quotes += len(pieces) - 1
    return quotes // 2 + brackets


def _parse(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_JSON_ITEMS and count_items(data) > MAX_JSON_ITEMS:
        raise ApiError(
            400,
            f"the JSON is past the limit of {MAX_JSON_ITEMS:,} strings, arrays and objects, "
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
        hint = " A string holds half of a surrogate pair, such as a cut emoji." * is_cut
        raise ApiError(400, f"the body is not valid JSON: {error}.{hint}") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object.")
    return value


def _validate(value: dict[str, Any], model: type[B]) -> B:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        # Of a union's alternatives, the one that got furthest says the most.
        faults = error.errors(include_input=False, include_url=False)
        fault = max(faults, key=lambda f: (len(f["loc"]), not f["type"].endswith("_type")))
        name = str(fault["loc"][0])
        inner = [p for p in fault["loc"][1:] if isinstance(p, int) or p in ("role", "content")]
        place = ".".join(map(str, [name, *inner]))
        raise ApiError(400, f"{place}: {fault['msg']}.", param=name) from None
