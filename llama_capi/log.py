"""Routes libllama's log to `logging`, and keeps its errors for exception messages."""

import logging
import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from llama_capi.declarations import LOG_CONTINUED, LOG_ERROR, LogCallback

_logger = logging.getLogger("llama_capi")


class NativeLog:
    def __init__(self) -> None:
        self._errors: deque[str] = deque(maxlen=8)
        self._level = 0
        self.callback = LogCallback(self._receive)

    def take_errors(self, default: str = "libllama gave no reason") -> str:
        """The first error since the last call, which is the root cause. Clears the rest."""
        first = self._errors[0] if self._errors else default
        self._errors.clear()
        return first

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Clears old errors, and defers Ctrl-C until the wrapped native call returns.

        ctypes would print and then swallow a KeyboardInterrupt raised inside the log callback.
        """
        self._errors.clear()
        handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(handler):
            yield
            return
        interrupts: list[int] = []
        signal.signal(signal.SIGINT, lambda number, _frame: interrupts.append(number))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
            if interrupts:
                signal.raise_signal(signal.SIGINT)

    def _receive(self, level: int, text: bytes | None, _user_data: int | None) -> None:
        if level != LOG_CONTINUED:
            self._level = level
        line = (text or b"").decode(errors="replace").strip()
        if line:
            _logger.debug("%s", line)
            if self._level == LOG_ERROR:
                self._errors.append(line)
