"""Who may call the server: checks of Host, Origin and the API key."""

import hashlib
import hmac
import ipaddress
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

# No web page can be served from these, so none can rebind them to us.
_LOCAL_NAMES = {"localhost", "host.docker.internal", "host.containers.internal"}


class Guard:
    """Middleware that answers with `check`'s error, if it has one."""

    def __init__(self, app: ASGIApp, check: Check) -> None:
        self._app = app
        self._check = check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._check(scope["path"], Headers(scope=scope)) if "path" in scope else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)


def allowed_origins(options: ServerOptions) -> list[str]:
    return [origin.rstrip("/").lower() for origin in options.cors_origin]


def browser_check(options: ServerOptions, *, is_loopback: bool) -> Check:
    """Keeps out other sites' pages: by Origin, and by Host for those that rebind their name."""
    names = _LOCAL_NAMES | {_host_name(name) for name in options.allow_host}
    if not is_loopback:
        names |= {options.host.lower(), socket.gethostname().lower()}
    # On a network a server goes by names that we cannot know, and a page has no key.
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
    """Who may share cached prompts: those with one key, or without keys, those at one address."""
    headers, peer = request.headers, request.client and request.client.host
    if api_keys := request.app.state.backend.options.api_key:
        known = {_digest(key.encode(errors="surrogateescape")) for key in api_keys}
        return next(key for key in _offered_keys(headers) if key in known).hex()
    # A proxy appends the address that it saw. A forged one cannot reach another peer's cache.
    forwarded = ",".join(headers.getlist("x-forwarded-for")).rpartition(",")[2].strip()
    return f"{peer} {forwarded}"


def _offered_keys(headers: Headers) -> list[bytes]:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [_digest(key.encode("latin-1")) for key in offered]


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them hides the key's length too."""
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
