"""The engine's thread, and the queues between it and the event loop."""

import asyncio
import logging
import queue
import threading
from collections.abc import Callable
from functools import partial

from entropy_sampler.engine.job import Job
from entropy_sampler.engine.output import Listener
from entropy_sampler.engine.scheduler import Engine
from entropy_sampler.provision import machine
from entropy_sampler.server.errors import ApiError, ShuttingDownError

_logger = logging.getLogger(__name__)


class Worker:
    """Runs the engine on its own thread.

    If decoding uses every core, it gives up one while `is_core_wanted()`: ggml's threads wait for
    each other, so one that shares its core slows all of them.
    """

    def __init__(self, engine: Engine, max_queue: int, is_core_wanted: Callable[[], bool]) -> None:
        self.engine = engine
        self.capacity = engine.capabilities.parallel + max_queue
        self.unfinished = 0
        """The completions that are running or waiting. Only the event loop changes it."""
        self._is_core_wanted = is_core_wanted
        self._threads = engine.context.n_threads
        self._can_spare_core = self._threads >= max(2, machine.usable_cores())
        self._commands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._outbox: list[Callable[[], None]] = []
        self._thread: threading.Thread | None = None

    def start(self, loop: asyncio.AbstractEventLoop) -> None:
        self._thread = threading.Thread(target=self._run, args=(loop,), name="engine", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Returns once the decode in progress is over."""
        self._commands.put(None)
        if self._thread is not None:
            self._thread.join()

    def check_room(self, completions: int = 1) -> None:
        if self.unfinished + completions > self.capacity:
            message = f"the queue is full ({self.unfinished} of {self.capacity}). Try again."
            raise ApiError(429, message, headers={"Retry-After": "5"})

    def relay_to_loop(self, listener: Listener) -> Listener:
        """Wraps `listener`, so that events from the engine's thread reach it on the event loop."""
        return lambda event: self._outbox.append(partial(listener, event))

    def submit(self, jobs: list[Job]) -> None:
        self.check_room(len(jobs))
        self.unfinished += len(jobs)
        self._commands.put(lambda: [self.engine.submit(job) for job in jobs])

    def cancel(self, jobs: list[Job], then: Callable[[], None]) -> None:
        """`then` runs on the event loop once the engine has released the jobs."""

        def cancel_all() -> None:
            for job in jobs:
                self.engine.cancel(job)
            self._outbox.append(then)

        self._commands.put(cancel_all)

    def abort_all(self) -> None:
        error = ShuttingDownError("the server is shutting down. Try again.")
        self._commands.put(partial(self.engine.fail_all, error))

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            try:
                if not self._commands.empty() or not self.engine.has_work:
                    if (command := self._commands.get()) is None:
                        return
                    command()
                else:
                    self._choose_threads()
                    self.engine.step()
            except Exception:
                _logger.exception("an engine step failed, and its requests were aborted")
            # Wake the loop only once per step: each wake-up takes the GIL from this thread.
            if self._outbox and not loop.is_closed():
                deliveries, self._outbox = self._outbox, []
                loop.call_soon_threadsafe(_deliver, deliveries)

    def _choose_threads(self) -> None:
        spares_core = self._can_spare_core and self._is_core_wanted()
        count = self._threads - 1 if spares_core else self._threads
        for runner in self.engine.runners:
            if runner.context.n_threads != count:
                runner.context.set_threads(count)


def _deliver(deliveries: list[Callable[[], None]]) -> None:
    for deliver in deliveries:
        deliver()
