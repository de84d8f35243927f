"""The playground: its files, and the routes that only it uses."""

import dataclasses
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from fastapi import APIRouter, Request, Response

from entropy_sampler.config.presets import dump_preset
from entropy_sampler.config.settings import Settings
from entropy_sampler.server.apis import chat, completions
from entropy_sampler.server.backend import Backend
from entropy_sampler.server.encoding import Json
from entropy_sampler.server.fields import GenerationFields
from entropy_sampler.server.request import CompletionRequest
from entropy_sampler.server.responses import backend_of, handle
from entropy_sampler.server.story_store import utf16_length

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).with_name("static")
# Not from `mimetypes`: on Windows that reads the registry, where .js is often plain text.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
FILES = {"/": _FOLDER / "index.html"} | {
    f"/static/{path.name}": path
    for path in _FOLDER.iterdir()
    if path.suffix in _TYPES.keys() - {".html"}
}
"""The static files, by route. They hold no server data, so they need no API key."""
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_INPUT_TYPES = {bool: "switch", int: "integer", float: "number", str: "text", tuple: "list"}


def _serve_file(route: str, path: Path) -> None:
    @router.api_route(route, methods=["GET", "HEAD"])
    def file() -> Response:
        return Response(path.read_bytes(), media_type=_TYPES[path.suffix], headers=_HEADERS)


for _route, _path in FILES.items():
    _serve_file(_route, _path)


@router.get("/playground/setup")
async def setup(request: Request) -> Json:
    backend = backend_of(request)
    return {
        "model": backend.model_name,
        "context": backend.encoder.limit,
        "has_chat": backend.encoder.chat.source is not None,
        "declarations": [_declaration(field) for field in dataclasses.fields(Settings)],
        "defaults": _described(backend.defaults),
        "presets": {name: _described(settings) for name, settings in backend.presets.items()},
    }


@router.post("/playground/preset")
async def preset(request: Request) -> Response:
    """The settings that a request with this body would have, as a preset file."""
    settings = await handle(request, GenerationFields, Backend.settings_for)
    title = f"From the playground, with {backend_of(request).model_name}"
    return Response(dump_preset(settings, title, ["alpha"]), media_type="application/toml")


@router.get("/playground/profile")
async def profile(request: Request) -> list[str]:
    """The clichés in the model's profile, in lower case and with single spaces."""
    backend = backend_of(request)
    found = await backend.threads.run(backend.engine.profile)
    return [entry.strip() for entry in found.entries]


@router.post("/playground/story-context")
async def story_context(request: Request) -> Json:
    def measure(backend: Backend, fields: completions.CompletionFields) -> Json:
        usage = _context_usage(backend, completions.parse(fields, backend))
        return usage | {"start": utf16_length(str(fields.prompt)[: usage["start"]])}

    return await handle(request, completions.CompletionFields, measure)


@router.post("/playground/chat-context")
async def chat_context(request: Request) -> Json:
    def measure(backend: Backend, fields: chat.ChatFields) -> Json:
        return _context_usage(backend, chat.parse(fields, backend))

    return await handle(request, chat.ChatFields, measure)


def _context_usage(backend: Backend, parsed: CompletionRequest) -> Json:
    """What the model is given for a request. `start` is the window's first character or message."""
    tokens, layout = backend.encoder.encode(parsed.prompts[0], backend.settings_for(parsed.fields))
    healed = layout.healing.text.decode()
    return {
        "tokens": len(tokens) + bool(healed),
        "limit": backend.encoder.limit,
        "start": layout.window_start or 0,
        "prompt": backend.tokenizer.decode(tokens) + healed,
    }


def _described(settings: Settings) -> Json:
    """The values, and the `future_score` that a request's own alpha or wave would bring."""
    return vars(settings) | {"score_with_alpha": settings.updated({"alpha": 0}).future_score}


def _declaration(field: "dataclasses.Field[Any]") -> Json:
    origin: Any = get_origin(field.type) or field.type
    return {
        "name": field.name,
        "type": "choice" if origin is Literal else _INPUT_TYPES.get(origin, "map"),
        "choices": get_args(field.type) if origin is Literal else None,
        "low": field.metadata.get("ge"),
        "high": field.metadata.get("le"),
        "description": field.metadata["description"],
    }
