"""Opens the port, loads the model, and serves until a signal."""

import asyncio
import errno
import gc
import ipaddress
import logging
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack

import uvicorn

from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import SettingsError
from entropy_sampler.grammar.compiler import index_vocabulary
from entropy_sampler.provision import machine
from entropy_sampler.runtime.loader import Runtime
from entropy_sampler.runtime.prompt_cache_folder import PromptCacheFolder, make_cache_folder
from entropy_sampler.runtime.sizes import Capacity
from entropy_sampler.server.app import create_app
from entropy_sampler.server.backend import Backend
from entropy_sampler.server.loading import answering_while_loading
from entropy_sampler.server.options import API_KEY_VARIABLE, CACHED_PREFIXES, ServerOptions
from entropy_sampler.terminal import notice

_GRACE_SECONDS = 5
_SWITCH_SECONDS = 0.0005


def serve(
    options: ServerOptions,
    load: LoadOptions,
    configure: Callable[[Settings], Settings],
    chat_template: str | None,
) -> None:
    machine.limit_malloc_arenas()
    # Bind first, so that a busy port is reported before minutes of downloading.
    with _listen(options.host, options.port) as listener, ExitStack() as opened:
        address, port = listener.getsockname()[:2]
        is_loopback = ipaddress.ip_address(address).is_loopback
        if not is_loopback and not options.api_key:
            notice(
                f"warning: listening on {address} with no API key, so anyone who can reach this "
                f"machine can use the model. Set --api-key or {API_KEY_VARIABLE}."
            )
        with answering_while_loading(listener):
            backend = _open_backend(options, load, configure, chat_template, opened)
        config = uvicorn.Config(
            create_app(backend, is_loopback=is_loopback),
            log_config=None,
            access_log=False,  # It would print query strings.
            server_header=False,
            proxy_headers=False,
            ws="none",
            timeout_keep_alive=75,  # Longer than nginx and most clients keep an idle connection.
            timeout_graceful_shutdown=3 * _GRACE_SECONDS,
        )
        logging.basicConfig(format="%(asctime)s %(message)s")
        logging.getLogger("entropy_sampler.server").setLevel(logging.INFO)
        # uvicorn raises the signal again once it has stopped, which must not kill the process.
        signal.signal(signal.SIGTERM, lambda *_: None)
        # Both shorten the event loop's waits for the GIL.
        gc.freeze()
        sys.setswitchinterval(_SWITCH_SECONDS)
        host = f"[{address}]" if ":" in address else address
        try:
            _Server(config, backend, f"http://{host}:{port}").run([listener])
        finally:
            backend.worker.stop()  # Before the model is freed.
            backend.threads.stop()


def _open_backend(
    options: ServerOptions,
    load: LoadOptions,
    configure: Callable[[Settings], Settings],
    chat_template: str | None,
    opened: ExitStack,
) -> Backend:
    if options.repeatable and load.max_draft_tokens:
        raise SettingsError("--repeatable cannot use drafting, which depends on measured timings.")
    if options.repeatable and options.prompt_cache:
        raise SettingsError("--repeatable caches no prompts, so it cannot use --prompt-cache.")
    folder = make_cache_folder(options.prompt_cache) if options.prompt_cache else None
    parallel, prefixes = (1, 0) if options.repeatable else (options.parallel, CACHED_PREFIXES)
    capacity = Capacity(parallel, prefixes, is_shared=True)
    runtime = opened.enter_context(Runtime(load, capacity, configure, chat_template))
    defaults = runtime.settings
    if options.repeatable:  # Otherwise fork_width would depend on measured timings.
        defaults = defaults.updated({"fork_width": defaults.fork_width or 1})
    # Any request may turn on look-ahead, which needs the measured decode costs.
    engine = runtime.open_engine(needs_costs=not defaults.fork_width)
    # Fail now on flags that would make every request fail.
    runtime.check_settings(defaults)
    if defaults.profile_strength:
        engine.profile()
    if runtime.model.vocab.end_tokens:  # llguidance holds the GIL while it does this.
        index_vocabulary(runtime.model.vocab)
    if folder:
        saved = PromptCacheFolder(folder, options.prompt_cache_size << 20, engine, runtime.options)
        saved.load()
        opened.callback(saved.save)  # It runs after the worker has stopped.
    return Backend(engine, runtime.encoder, defaults, options)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, backend: Backend, url: str) -> None:
        super().__init__(config)
        self._backend = backend
        self._url = url

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        options = self._backend.options
        if options.ui:
            notice(f"The playground keeps its stories in {options.stories_folder}")
        hint = " (open it for the playground)" if options.ui else ""
        notice(f"Serving {self._backend.model_name} at {self._url}{hint}")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Gives requests a few seconds to finish, then ends them with an error response."""
        loop = asyncio.get_running_loop()
        loop.call_later(_GRACE_SECONDS, self._backend.worker.abort_all)
        loop.call_later(_GRACE_SECONDS + 3, self._drop_connections)
        await super().shutdown(sockets)

    def _drop_connections(self) -> None:
        """For clients that neither read their response nor disconnect."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=1024)
    except (OSError, TypeError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SettingsError(
                f"port {port} is in use. Stop what holds it, or choose another with --port."
            ) from error
        raise SettingsError(
            f"cannot listen on {host}:{port}: {error}. Check --host and --port."
        ) from error
    # Accepted connections inherit this. Nagle's algorithm can delay a token by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
