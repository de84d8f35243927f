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

_SMALL_WORK_THREADS = 4
LARGE_BYTES = 64 * 1024
_AGING_BYTES_PER_SECOND = 16 * 1024  # Waiting a second counts as being this much smaller.
_MAX_SLEEP_SECONDS = 1.0


@dataclass(order=True)
class _Task:
    priority: float  # The lowest runs first.
    work: Callable[[], Any] = field(compare=False)
    result: Future[Any] = field(compare=False, default_factory=Future)


class RequestThreads:
    """A pool for small tasks, and one thread for large ones so that they cannot take every core.

    While `is_engine_busy()`, that thread sleeps after each task for as long as the task took.
    """

    def __init__(self, is_engine_busy: Callable[[], bool]) -> None:
        self._is_working = False
        self._is_engine_busy = is_engine_busy
        self._small = ThreadPoolExecutor(_SMALL_WORK_THREADS, "small-work")
        self._large = ThreadPoolExecutor(1, "large-work")
        self._queue: queue.PriorityQueue[_Task] = queue.PriorityQueue()
        self._is_stopping = threading.Event()

    @property
    def has_large_work(self) -> bool:
        return self._is_working or not self._queue.empty()

    async def run(self, work: Callable[[], T], size: int = 0, arrived: float | None = None) -> T:
        """Runs `work` on a thread. Cancelling the call skips work that has not started.

        `size` estimates the bytes to process, and `arrived` is when the request came in. Smaller
        tasks run first, unless a larger one has waited long.
        """
        if size <= LARGE_BYTES:
            return await asyncio.wrap_future(self._small.submit(work))
        task = _Task((arrived or time.monotonic()) + size / _AGING_BYTES_PER_SECOND, work)
        self._queue.put(task)
        self._large.submit(self._run_next)
        result: T = await asyncio.wrap_future(task.result)
        return result

    def stop(self) -> None:
        """Returns once no thread is using the model."""
        self._is_stopping.set()
        for threads in (self._small, self._large):
            threads.shutdown(cancel_futures=True)

    def _run_next(self) -> None:
        task, started = self._queue.get(), time.monotonic()
        self._is_working = True
        try:
            if task.result.set_running_or_notify_cancel():
                task.result.set_result(task.work())
        except BaseException as error:
            task.result.set_exception(error)
        self._is_working = False
        del task  # The error's traceback holds this frame, and would make a cycle.
        if self._is_engine_busy():
            self._is_stopping.wait(min(time.monotonic() - started, _MAX_SLEEP_SECONDS))


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Awaits `work`, and cancels it if the client disconnects. The body must be read first."""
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
        super().__init__(CLIENT_LEFT, "the client disconnected.")


async def _client_leaves(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
