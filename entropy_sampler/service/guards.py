"""Who may call the server: checks of Host, Origin and the API key."""

import hashlib
import hmac
import ipaddress
import socket
from collections.abc import Callable, Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from entropy_sampler.service.errors import ApiError
from entropy_sampler.service.options import ServerOptions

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
    any_host = "*" in names or (not is_loopback and options.api_key is not None)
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


def key_check(api_key: str, public: Collection[str]) -> Check:
    # Digests have one length, so the comparison hides the key's length too.
    expected = hashlib.sha256(api_key.encode(errors="surrogateescape")).digest()

    def check(path: str, headers: Headers) -> ApiError | None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [bearer.strip() * (scheme.lower() == "bearer"), headers.get("x-api-key", "")]
        digests = [hashlib.sha256(key.encode("latin-1")).digest() for key in offered]
        if path in public or any(hmac.compare_digest(d, expected) for d in digests):
            return None
        return ApiError(
            401,
            "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )

    return check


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
