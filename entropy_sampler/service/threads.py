"""The threads that parse, tokenize and encode for requests, so that the event loop stays free."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.types import Receive

from entropy_sampler.service.errors import CLIENT_LEFT, ApiError

T = TypeVar("T")

_THREADS_FOR_SMALL_WORK = 4


class SideThreads:
    """Large work takes turns on one thread, which leaves the engine and small requests a core."""

    def __init__(self) -> None:
        self._small = ThreadPoolExecutor(_THREADS_FOR_SMALL_WORK, "small-work")
        self._large = ThreadPoolExecutor(1, "large-work")

    async def run(self, work: Callable[[], T], *, is_large: bool) -> T:
        """If it is cancelled before the work has begun, the work is never done."""
        return await asyncio.wrap_future((self._large if is_large else self._small).submit(work))

    def stop(self) -> None:
        """Returns once no thread is using the model."""
        for threads in (self._small, self._large):
            threads.shutdown(cancel_futures=True)


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Cancels the work if the client leaves. The request's body must have been read."""
    task, leaving = asyncio.create_task(work), asyncio.create_task(_client_leaves(receive))
    try:
        await asyncio.wait([task, leaving], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        raise ClientLeftError
    finally:
        task.cancel()
        leaving.cancel()


class ClientLeftError(ApiError):
    def __init__(self) -> None:
        super().__init__(CLIENT_LEFT, "the client left before its reply.")


async def _client_leaves(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
