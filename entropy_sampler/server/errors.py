"""Converts exceptions to responses in OpenAI's error format."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from entropy_sampler.errors import (
    ConstraintError,
    GenerationError,
    PromptError,
    PromptTooLongError,
    SettingsError,
    StorageError,
)

CLIENT_LEFT = 499  # As nginx logs it.
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }

    def response(self, path: str) -> JSONResponse:
        """On Anthropic's routes, the body has a `type` too."""
        kind = {"type": "error"} if path.startswith("/v1/messages") else {}
        return JSONResponse(kind | self.body, self.status, self.headers)


class ShuttingDownError(GenerationError):
    """Ends the requests that are unfinished when the server stops."""


def unsupported(param: str, what: str) -> ApiError:
    """`what` is the subject and verb of the message, such as "images are"."""
    message = f"{what} not supported by this server. Leave `{param}` out."
    return ApiError(400, message, param=param, code="unsupported_parameter")


def as_llama_error(error: PromptTooLongError) -> ApiError:
    """The error as llama-server reports it, with `n_prompt_tokens` and `n_ctx`."""
    converted, (tokens, limit, _) = as_api_error(error), error.args
    count = tokens if isinstance(tokens, int) else limit + 1
    details = {"type": "exceed_context_size_error", "n_prompt_tokens": count, "n_ctx": limit}
    converted.body["error"] |= details
    return converted


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=dict(error.headers or {}))
        case PromptTooLongError():
            # Clients such as LiteLLM recognize this error by llama-server's wording.
            message = f"the request exceeds the available context size: {error}"
            return ApiError(400, message, code="context_length_exceeded")
        case PromptError() | SettingsError() | ConstraintError():
            return ApiError(400, str(error))
        case StorageError():
            return ApiError(507, str(error))
        case GenerationError():
            return ApiError(503 if isinstance(error, ShuttingDownError) else 500, str(error))
    return ApiError(500, "the server failed. Its log has the cause.")
