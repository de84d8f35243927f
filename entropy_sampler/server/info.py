"""The routes that generate nothing: models, tokens, properties, health and metrics."""

import dataclasses
from functools import cache

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from entropy_sampler.server.backend import Backend
from entropy_sampler.server.bodies import Body, openapi_body
from entropy_sampler.server.encoding import Json, encode, sliced_json
from entropy_sampler.server.errors import ApiError
from entropy_sampler.server.fields import TokenIds
from entropy_sampler.server.responses import backend_of, handle

router = APIRouter()

_SLICE_TOKENS = 8192


class TokenizeFields(Body):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeFields(Body):
    tokens: TokenIds = []  # noqa: RUF012 - pydantic copies it


def _model_card(backend: Backend, name: str) -> Json:
    length = backend.engine.capabilities.max_length
    card = {"id": name, "object": "model", "created": backend.started}
    return {**card, "owned_by": "entropy-sampler", "max_model_len": length}


@router.get("/v1/models")
async def models(request: Request) -> Json:
    """Lists the model, whose name selects the server's defaults, and then the presets."""
    backend = backend_of(request)
    names = dict.fromkeys([backend.model_name, *backend.presets])
    return {"object": "list", "data": [_model_card(backend, name) for name in names]}


@router.get("/models")
async def llama_models(request: Request) -> Json:
    """Lists only the model, since llama-server's clients expect a single entry."""
    backend = backend_of(request)
    return {"object": "list", "data": [_model_card(backend, backend.model_name)]}


@router.get("/slots")
async def slots(request: Request) -> list[Json]:
    """One entry for each completion that can run at once. Prompts and outputs are left out."""
    backend = backend_of(request)
    if not backend.options.slots:
        raise ApiError(501, "this server was started with --no-slots.")
    limits, running = backend.engine.capabilities, list(backend.engine.running)
    entries: list[Json] = [
        {"id": n, "n_ctx": limits.max_length, "speculative": limits.max_draft_tokens > 0}
        | {"is_processing": n < len(running)}
        for n in range(limits.parallel)
    ]
    for entry, job in zip(entries, running, strict=False):
        decoded, max_tokens = len(job.output.token_ids), job.request.settings.max_tokens
        left = max_tokens - decoded if max_tokens >= 0 else -1
        entry["next_token"] = [{"has_next_token": True, "n_decoded": decoded, "n_remain": left}]
    return entries


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Json:
    backend = backend_of(request)
    return _model_card(backend, name if name in backend.presets else backend.model_name)


@router.post("/tokenize", **openapi_body(TokenizeFields))
async def tokenize(request: Request) -> Response:
    return sliced_json(await handle(request, TokenizeFields, _tokenize))


def _tokenize(backend: Backend, fields: TokenizeFields) -> list[str]:
    """Returns JSON in slices, since encoding it in one call would hold the GIL for too long."""

    def piece(token: int) -> str | list[int]:
        data = backend.vocab.piece(token, special=True)
        return text if (text := backend.vocab.text(token)).encode() == data else list(data)

    @cache
    def entry(token: int) -> str:
        return encode({"id": token, "piece": piece(token)} if fields.with_pieces else token)

    tokens = backend.tokenizer.tokenize(fields.content, parse_special=fields.parse_special)
    if fields.add_special:
        tokens = backend.tokenizer.with_one_bos(tokens)
    slices = [
        ("," if start else "") + ",".join(map(entry, tokens[start : start + _SLICE_TOKENS]))
        for start in range(0, len(tokens), _SLICE_TOKENS)
    ]
    return ['{"tokens":[', *slices, "]}"]


@router.post("/detokenize", **openapi_body(DetokenizeFields))
async def detokenize(request: Request) -> Json:
    def decode(backend: Backend, fields: DetokenizeFields) -> Json:
        return {"content": backend.tokenizer.decode(fields.tokens)}

    return await handle(request, DetokenizeFields, decode)


@router.get("/props")
async def props(request: Request) -> Json:
    backend = backend_of(request)
    limits, encoder = backend.engine.capabilities, backend.encoder
    return {
        "default_generation_settings": {
            "n_ctx": limits.max_length,
            "params": dataclasses.asdict(backend.defaults),
        },
        "total_slots": limits.parallel,
        "build_info": backend.fingerprint,
        "model_alias": backend.model_name,
        "model_path": backend.engine.context.model.path.name,
        "chat_template": encoder.chat.source or "",
        "bos_token": encoder.chat.bos_token,
        "eos_token": encoder.chat.eos_token,
        "modalities": {"vision": False, "audio": False},
    }


@router.get("/health")
@router.get("/v1/health", include_in_schema=False)
async def health() -> Json:
    return {"status": "ok"}


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    text = generate_latest(backend_of(request).metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)
