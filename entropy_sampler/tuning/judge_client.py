"""Asks a model behind an OpenAI-compatible URL."""

import json
import re
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from entropy_sampler.errors import TuningError
from entropy_sampler.tuning.options import JUDGE_KEY_VARIABLE

RETRIES = 4
_TIMEOUT_SECONDS = (10, 300)
_MAX_REPLY_BYTES = 1 << 20
_BRIEF = {"temperature": 0, "max_tokens": 8}
_ROOM_TO_REASON = {"max_completion_tokens": 4096}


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
        self._session = _open_session(key)
        self._options: dict[str, Any] = dict(_BRIEF)

        status, listing = self._send("/models")
        cards = listing.get("data") if status == 200 and isinstance(listing, dict) else None
        first = cards[0] if isinstance(cards, list) and cards else None
        first = first if isinstance(first, dict) else {}
        if status in (401, 403):
            raise self._refusal(status, listing)
        if not (model or isinstance(first.get("id"), str)):
            raise TuningError(f"{self._host} lists no models at {path}/models. Give --judge-model.")
        self._model = model or first["id"]
        self.name = f"{self._model} at {self._host}"
        if first.get("owned_by") == "entropy-sampler":
            self._options |= {
                "alpha": -1,
                "wave_period": 0,
            }  # Its likeliest answer, not its openest.
            self.name = f"{first.get('id')} at {self._host}"

    def ask(self, question: str) -> str:
        """Briefly at first. Reasoning models refuse that, or spend it all on thinking."""
        body = {"model": self._model, "messages": [{"role": "user", "content": question}]}
        status, reply = self._send("/chat/completions", body | self._options)
        is_thinking = status == 200 and self._text(reply).strip()[:1] in ("", "<")
        if "max_tokens" in self._options and (status == 400 or is_thinking):
            self._options = (
                self._options | _ROOM_TO_REASON if is_thinking else dict(_ROOM_TO_REASON)
            )
            self._options.pop("max_tokens", None)
            return self.ask(question)
        if status != 200:
            raise self._refusal(status, reply)
        return self._text(reply)

    def close(self) -> None:
        self._session.close()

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
        try:
            with self._session.request(
                "GET" if body is None else "POST",
                url,
                json=body,
                timeout=_TIMEOUT_SECONDS,
                allow_redirects=False,
                stream=True,
            ) as response:
                data = b""
                for piece in response.iter_content(1 << 16):
                    if len(data := data + piece) > _MAX_REPLY_BYTES * (1 if body else 16):
                        raise TuningError(f"the judge at {self._host} sent too long a reply.")
        except requests.RequestException as error:
            cause = re.findall(r"\[Errno -?\d+\] ([\w ]+)", str(error)) or [type(error).__name__]
            raise TuningError(f"cannot reach the judge at {self._host}: {cause[-1]}.") from error
        try:
            return response.status_code, json.loads(data)
        except (ValueError, RecursionError):
            return response.status_code, data.decode(errors="replace")

    def _refusal(self, status: int, reply: Any) -> TuningError:
        error = reply.get("error", reply) if isinstance(reply, dict) else reply
        message = error.get("message", error) if isinstance(error, dict) else error
        cure = f" Its key goes in {JUDGE_KEY_VARIABLE}." if status in (401, 403) else ""
        return TuningError(f"the judge at {self._host} answered {status}: {message!s:.200}{cure}")


def _open_session(key: str | None) -> requests.Session:
    retry = Retry(
        total=RETRIES,
        connect=2,
        backoff_factor=0.5,
        status_forcelist=(408, 429, 500, 502, 503, 504, 529),
        allowed_methods=None,
        raise_on_status=False,
        retry_after_max=60,
    )
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=retry))
    if key := (key or "").strip():
        if not (key.isascii() and key.isprintable()):
            raise TuningError(f"{JUDGE_KEY_VARIABLE} holds characters that no key has.")
        session.headers["Authorization"] = f"Bearer {key}"
    return session
