"""The HTTP client for a judge model behind an OpenAI-compatible URL."""

import json
import re
from typing import Any
from urllib.parse import urlsplit

import httpx2
import tenacity

from entropy_sampler.errors import TuningError
from entropy_sampler.tuning.options import JUDGE_KEY_VARIABLE

RETRIES = 4
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504, 529)
_MAX_WAIT_SECONDS = 60
_MAX_REPLY_BYTES = 1 << 20
_SHORT_REPLY = {"temperature": 0, "max_tokens": 8}
_LONG_REPLY = {"max_completion_tokens": 4096}


class JudgeClient:
    def __init__(self, url: str, model: str | None, key: str | None) -> None:
        try:
            parts = urlsplit(url)
            is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_http = False
        if not is_http:
            raise TuningError("--judge takes a URL, such as http://127.0.0.1:8080/v1.")
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._base = parts._replace(path=path)
        self._host = parts.netloc.rpartition("@")[2]  # Reports must not hold a password.
        if not ((key := (key or "").strip()).isascii() and key.isprintable()):
            raise TuningError(
                f"{JUDGE_KEY_VARIABLE} contains characters that are invalid in a key."
            )
        self._client = httpx2.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx2.Timeout(300, connect=10),
        )
        self._options: dict[str, Any] = dict(_SHORT_REPLY)

        status, listing = self._send("/models")
        cards = listing.get("data") if status == 200 and isinstance(listing, dict) else None
        first = cards[0] if isinstance(cards, list) and cards else None
        first = first if isinstance(first, dict) else {}
        if status in (401, 403):
            raise self._http_error(status, listing)
        if not (model or isinstance(first.get("id"), str)):
            raise TuningError(f"{self._host} lists no models at {path}/models. Give --judge-model.")
        self._model = model or first["id"]
        self.name = f"{self._model} at {self._host}"
        if first.get("owned_by") == "entropy-sampler":
            # Turn off look-ahead, to get the most likely answer.
            self._options |= {"alpha": -1, "wave_period": 0}
            self.name = f"{first.get('id')} at {self._host}"

    def ask(self, question: str) -> str:
        """Asks for a short reply, and raises the token limit if the model needs to reason."""
        body = {"model": self._model, "messages": [{"role": "user", "content": question}]}
        status, reply = self._send("/chat/completions", body | self._options)
        is_thinking = status == 200 and self._text(reply).strip()[:1] in ("", "<")
        if "max_tokens" in self._options and (status == 400 or is_thinking):
            self._options = (self._options if is_thinking else {}) | _LONG_REPLY
            self._options.pop("max_tokens", None)
            return self.ask(question)
        if status != 200:
            raise self._http_error(status, reply)
        return self._text(reply)

    def close(self) -> None:
        self._client.close()

    def _text(self, reply: Any) -> str:
        try:
            text = str(reply["choices"][0]["message"].get("content") or "")
        except (LookupError, TypeError, AttributeError):
            raise TuningError(
                f"the judge at {self._host} did not send a chat completion."
            ) from None
        return text.encode(errors="replace").decode()

    def _send(self, route: str, body: dict[str, Any] | None = None) -> tuple[int, Any]:
        url = self._base._replace(path=self._base.path + route).geturl()
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(httpx2.TransportError)
            | tenacity.retry_if_result(lambda answer: answer[0].status_code in _BUSY_STATUSES),
            stop=tenacity.stop_after_attempt(1 + RETRIES),
            wait=_seconds_to_wait,
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        try:
            response, data = retrying(self._request, url, body)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            cause = re.findall(r"\[(?:Errno|WinError) -?\d+\] ([\w ]+)", str(error)) or [
                type(error).__name__
            ]
            raise TuningError(f"cannot reach the judge at {self._host}: {cause[-1]}.") from error
        try:
            return response.status_code, json.loads(data)
        except (ValueError, RecursionError):
            return response.status_code, data.decode(errors="replace")

    def _request(self, url: str, body: dict[str, Any] | None) -> tuple[httpx2.Response, bytes]:
        data = b""
        with self._client.stream("POST" if body else "GET", url, json=body) as response:
            for piece in response.iter_bytes(1 << 16):
                if len(data := data + piece) > _MAX_REPLY_BYTES * (1 if body else 16):
                    raise TuningError(f"the judge at {self._host} sent too long a reply.")
        return response, data

    def _http_error(self, status: int, reply: Any) -> TuningError:
        error = reply.get("error", reply) if isinstance(reply, dict) else reply
        message = error.get("message", error) if isinstance(error, dict) else error
        hint = f" Its key goes in {JUDGE_KEY_VARIABLE}." if status in (401, 403) else ""
        return TuningError(f"the judge at {self._host} answered {status}: {message!s:.200}{hint}")


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    """`Retry-After` if the server sent it, else exponential backoff."""
    assert state.outcome is not None
    asked = "" if state.outcome.failed else state.outcome.result()[0].headers.get("retry-after", "")
    seconds = float(asked) if asked.isdecimal() else 2.0**state.attempt_number / 8
    return min(seconds, _MAX_WAIT_SECONDS)
