"""Ownership of a native pointer."""

import weakref
from collections.abc import Callable
from typing import Self

from llama_capi.errors import ClosedError


class Handle:
    """Frees its pointer once, children first: on `close`, when collected, or at exit."""

    def __init__(
        self, pointer: int, free: Callable[[int], None], parent: "Handle | None" = None
    ) -> None:
        self._pointer = pointer
        self._parent = parent  # Keeps the parent alive.
        self._children: list[Callable[[], object]] = []
        self._finalizer = weakref.finalize(self, _free_tree, self._children, free, pointer)
        if parent is not None:
            parent._children.append(self._finalizer)

    @property
    def pointer(self) -> int:
        if self.closed:
            raise ClosedError(f"this {type(self).__name__} is closed")
        return self._pointer

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    def on_close(self, free: Callable[[], object]) -> None:
        """Calls `free` before this handle's own pointer is freed."""
        self._children.append(free)

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


def _free_tree(
    children: list[Callable[[], object]], free: Callable[[int], None], pointer: int
) -> None:
    for free_child in reversed(children):
        free_child()
    free(pointer)
