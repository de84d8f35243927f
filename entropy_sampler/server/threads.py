"""The threads that parse, tokenize and encode for requests, so that the event loop stays free."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.types import Receive

from entropy_sampler.server.errors import CLIENT_LEFT, ApiError

T = TypeVar("T")

_THREADS_FOR_SMALL_WORK = 4
LARGE_BYTES = 64 * 1024
_BYTES_A_SECOND_OF_WAITING = 16 * 1024
_LONGEST_REST_SECONDS = 1.0


@dataclass(order=True)
class _Waiting:
    due: float
    work: Callable[[], Any] = field(compare=False)
    result: Future[Any] = field(compare=False, default_factory=Future)


class SideThreads:
    """Large work takes turns on one thread, which leaves the engine and small requests a core.

    While `is_engine_busy`, that thread rests after each piece for as long as the piece took.
    """

    def __init__(self, is_engine_busy: Callable[[], bool]) -> None:
        self._is_working = False
        self._is_engine_busy = is_engine_busy
        self._small = ThreadPoolExecutor(_THREADS_FOR_SMALL_WORK, "small-work")
        self._large = ThreadPoolExecutor(1, "large-work")
        self._line: queue.PriorityQueue[_Waiting] = queue.PriorityQueue()
        self._is_stopping = threading.Event()

    @property
    def has_large_work(self) -> bool:
        return self._is_working or not self._line.empty()

    async def run(self, work: Callable[[], T], size: int = 0, since: float | None = None) -> T:
        """If it is cancelled before the work has begun, the work is never done.

        `size` is about the bytes that it reads or writes, and `since` is when its request came.
        Smaller work goes ahead of larger, unless that has waited long.
        """
        if size <= LARGE_BYTES:
            return await asyncio.wrap_future(self._small.submit(work))
        waiting = _Waiting((since or time.monotonic()) + size / _BYTES_A_SECOND_OF_WAITING, work)
        self._line.put(waiting)
        self._large.submit(self._take_turn)
        result: T = await asyncio.wrap_future(waiting.result)
        return result

    def stop(self) -> None:
        """Returns once no thread is using the model."""
        self._is_stopping.set()
        for threads in (self._small, self._large):
            threads.shutdown(cancel_futures=True)

    def _take_turn(self) -> None:
        waiting, started = self._line.get(), time.monotonic()
        self._is_working = True
        try:
            if waiting.result.set_running_or_notify_cancel():
                waiting.result.set_result(waiting.work())
        except BaseException as error:
            waiting.result.set_exception(error)
        self._is_working = False
        del waiting  # The error's traceback holds this frame, and would make a cycle.
        if self._is_engine_busy():
            self._is_stopping.wait(min(time.monotonic() - started, _LONGEST_REST_SECONDS))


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
