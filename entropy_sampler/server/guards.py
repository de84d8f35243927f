"""Access control: checks of the Host and Origin headers and of the API key."""

import hashlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Callable, Collection
from itertools import product
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from entropy_sampler.server.errors import ApiError
from entropy_sampler.server.options import ServerOptions

Check = Callable[[str, Headers], ApiError | None]

# These names are not in public DNS, so they are safe from DNS rebinding.
_LOCAL_NAMES = {"localhost", "host.docker.internal", "host.containers.internal"}
_PROXY_HEADER = re.compile(r"forwarded|x-forwarded-|x-real-ip|via$|cf-connecting-ip")


class Guard:
    """Middleware that rejects a request if `check` returns an error."""

    def __init__(self, app: ASGIApp, check: Check) -> None:
        self._app = app
        self._check = check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._check(scope["path"], Headers(scope=scope)) if "path" in scope else None
        await (refusal.response(scope["path"]) if refusal else self._app)(scope, receive, send)


def allowed_origins(options: ServerOptions) -> list[str]:
    return [origin.rstrip("/").lower() for origin in options.cors_origin]


def browser_check(options: ServerOptions, *, is_loopback: bool) -> Check:
    """Rejects cross-site requests by their Origin, and DNS rebinding by its Host."""
    names = _LOCAL_NAMES | {_host_name(name) for name in options.allow_host}
    if not is_loopback:
        names |= {options.host.lower(), socket.gethostname().lower()}
    # A server on a network may have names that we cannot know. The key then keeps pages out.
    any_host = "*" in names or (not is_loopback and bool(options.api_key))
    origins = allowed_origins(options)

    def check(_path: str, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        if not (any_host or (name := _host_name(host)) in names or _is_address(name)):
            return ApiError(403, f"the host {host!r} is not allowed. Serve with --allow-host.")
        if origin is None or "*" in origins:
            return None
        if origin.lower() not in (*origins, f"http://{host}", f"https://{host}"):
            return ApiError(403, f"the origin {origin!r} is not allowed. Serve with --cors-origin.")
        return None

    return check


def key_check(api_keys: Collection[str], public: Collection[str]) -> Check:
    expected = [_digest(key.encode(errors="surrogateescape")) for key in api_keys]

    def check(path: str, headers: Headers) -> ApiError | None:
        pairs = product(_offered_keys(headers), expected)
        if path in public or any(hmac.compare_digest(*pair) for pair in pairs):
            return None
        return ApiError(
            401,
            "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )

    return check


def client_id(request: Request) -> str:
    """The scope of the prefix cache: the API key, or the address if the server has no keys."""
    headers, peer = request.headers, request.client and request.client.host
    if api_keys := request.app.state.backend.options.api_key:
        known = {_digest(key.encode(errors="surrogateescape")) for key in api_keys}
        return next(key for key in _offered_keys(headers) if key in known).hex()
    # A proxy appends the address that it saw. A forged one cannot reach another peer's cache.
    forwarded = ",".join(headers.getlist("x-forwarded-for")).rpartition(",")[2].strip()
    return f"{peer} {forwarded}"


def story_owner(request: Request) -> str:
    """The subfolder of the client's stories. No other site reaches them, whatever CORS allows."""
    headers, host = request.headers, request.headers.get("host", "").lower()
    is_own_page = headers.get("sec-fetch-site") == "same-origin"
    own_origins = ("", f"http://{host}", f"https://{host}")
    if not (is_own_page or headers.get("origin", "").lower() in own_origins):
        raise ApiError(403, "stories are served only to the playground's own page.")
    if request.app.state.backend.options.api_key:
        return f"key-{client_id(request)[:16]}"
    # nginx adds no header unless it is told to, but it speaks HTTP/1.0, which no browser does.
    is_proxied = request.scope["http_version"] == "1.0" or any(map(_PROXY_HEADER.match, headers))
    peer = request.client.host if request.client else ""
    if is_proxied or not (_is_loopback(peer) and _is_loopback(_host_name(host))):
        message = "the server keeps stories for another machine, or behind a proxy, only"
        raise ApiError(403, f"{message} if it has an API key. Serve with --api-key.")
    return ""


def _is_loopback(name: str) -> bool:
    return name == "localhost" or (_is_address(name) and ipaddress.ip_address(name).is_loopback)


def _offered_keys(headers: Headers) -> list[bytes]:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [_digest(key.encode("latin-1")) for key in offered]


def _digest(key: bytes) -> bytes:
    """Digests have a fixed length, so comparing them does not leak the key's length."""
    return hashlib.sha256(key).digest()


def _host_name(host: str) -> str:
    try:
        return "" if "@" in host else urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
