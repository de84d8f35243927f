"""Answers every request with a 503 while the model loads."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import HTMLResponse, Response
from starlette.types import Receive, Scope, Send

from entropy_sampler.server.errors import ApiError

# `Refresh` makes a browser reload the playground until the model is ready.
_HEADERS = {"Retry-After": "2", "Refresh": "2", "Connection": "close"}
_PAGE = """<!doctype html><html lang="en"><title>entropy-sampler</title>
<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">
<p>The model is loading. This page opens by itself when it is ready."""


async def _loading(scope: Scope, receive: Receive, send: Send) -> None:
    while (await receive()).get("more_body"):  # A client that is still sending would see a reset.
        pass
    response: Response = HTMLResponse(_PAGE, 503, _HEADERS)
    if "text/html" not in Headers(scope=scope).get("accept", ""):
        error = ApiError(503, "Loading model. Try again shortly.", headers=_HEADERS)
        response = error.response(scope["path"])
    await response(scope, receive, send)


@contextmanager
def answering_while_loading(listener: socket.socket) -> Iterator[None]:
    config = uvicorn.Config(
        _loading,
        log_config=None,
        access_log=False,
        server_header=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=1,
    )
    server = uvicorn.Server(config)
    duplicate = listener.dup()

    def run() -> None:
        # Windows ties a socket to the first proactor loop, which must be the real server's.
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(server.serve([duplicate]))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
        listener.setblocking(True)
