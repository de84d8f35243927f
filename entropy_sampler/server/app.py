"""Builds the FastAPI app from the routes, the middleware and the error handlers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from entropy_sampler.errors import EntropySamplerError
from entropy_sampler.server import guards, info, playground, story_routes
from entropy_sampler.server.apis import anthropic, chat, completions, llama, openai_responses
from entropy_sampler.server.backend import Backend
from entropy_sampler.server.errors import ApiError, as_api_error
from entropy_sampler.server.metrics import MetricsMiddleware


def create_app(backend: Backend, *, is_loopback: bool) -> FastAPI:
    options = backend.options

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        backend.worker.start(asyncio.get_running_loop())
        yield
        await asyncio.to_thread(backend.worker.stop)

    app = FastAPI(
        title="entropy-sampler",
        version=version("entropy-sampler"),
        lifespan=lifespan,
        docs_url=None,  # Those pages load scripts from other sites.
        redoc_url=None,
    )
    app.state.backend = backend
    apis = (chat, completions, openai_responses, anthropic, llama, info)
    for routes in (*apis, playground, story_routes) if options.ui else apis:
        app.include_router(routes.router)
    for kind in (ApiError, HTTPException, EntropySamplerError, Exception):
        app.add_exception_handler(kind, _error_response)

    # Innermost first. CORS wraps the key check, since a preflight has no key and a 401 needs
    # CORS headers too.
    if options.api_key:
        public = {"/health", "/v1/health", *playground.FILES}
        app.add_middleware(guards.Guard, check=guards.key_check(options.api_key, public))
    if options.cors_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=guards.allowed_origins(options),
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )
    app.add_middleware(guards.Guard, check=guards.browser_check(options, is_loopback=is_loopback))
    app.add_middleware(MetricsMiddleware, metrics=backend.metrics)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    return as_api_error(error).response(request.url.path)
