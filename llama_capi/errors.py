"""The binding's errors. Arguments that would abort libllama raise `ValueError` instead."""


class LlamaError(Exception):
    """The base of the binding's errors."""


class LibraryError(LlamaError):
    """The file is not a libllama that this binding can use."""


class ModelError(LlamaError):
    """The model cannot be loaded, or cannot generate text."""


class ContextError(LlamaError):
    """libllama could not create the context."""


class StateError(LlamaError):
    """A sequence's state could not be saved, or does not fit this context."""


class ClosedError(LlamaError):
    """A handle was used after it was closed."""


class DecodeError(LlamaError):
    """`llama_decode` failed with `code`. Part of the batch may be in the cache."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class CacheFullError(DecodeError):
    """The KV cache has no room for the batch, and is unchanged."""
