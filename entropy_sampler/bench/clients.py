"""Starts a server on loopback, and sends it HTTP requests."""

import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from entropy_sampler.bench.common import command_line
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.errors import GenerationError
from entropy_sampler.server.options import API_KEY_VARIABLE

_HOST = "127.0.0.1"
_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Server:
    port: int
    pid: int
    name: str

    @contextmanager
    def request(self, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        """A POST if there is a body, else a GET. Leaving the block closes the connection."""
        with closing(self.send(path, body)) as connection, connection.getresponse() as response:
            yield response

    def send(self, path: str, body: object = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(_HOST, self.port, timeout=_TIMEOUT_SECONDS)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        method = "GET" if body is None else "POST"
        connection.request(method, path, data, {"Content-Type": "application/json"})
        return connection

    @contextmanager
    def post(self, path: str, body: object) -> Iterator[http.client.HTTPResponse]:
        """Like `request`, but raises unless the status is 200."""
        with self.request(path, body) as response:
            if response.status != 200:
                raise GenerationError(
                    f"{self.name} answered {path} with {response.status}: {response.read(300)!r}"
                )
            yield response

    def stream(self, path: str, body: dict[str, Any]) -> list[tuple[float, Any]]:
        """Each server-sent event, with its arrival time."""
        with self.post(path, {**body, "stream": True}) as response:
            lines = (line for line in response if line.startswith(b"data: {"))
            return [(time.perf_counter(), json.loads(line[6:])) for line in lines]

    def metrics(self) -> dict[str, float]:
        with self.request("/metrics") as response:
            lines = [line.decode().rpartition(" ") for line in response if line[:1] != b"#"]
        return {name.removeprefix("entropy_sampler_"): float(value) for name, _, value in lines}


def serving(options: LoadOptions, *flags: str) -> AbstractContextManager[Server]:
    return running(command_line("serve", *flags, options=options), "the server")


@contextmanager
def running(command: list[str], name: str) -> Iterator[Server]:
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile() as log:
        keyless = {key: value for key, value in os.environ.items() if key != API_KEY_VARIABLE}
        command = [*command, "--host", _HOST, "--port", str(port)]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=keyless)
        try:
            server, deadline = Server(port, process.pid, name), time.monotonic() + _TIMEOUT_SECONDS
            while not _is_ready(server):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    reason = log.read()[-400:].decode(errors="replace")
                    raise GenerationError(f"{name} did not start: {reason}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()
            process.wait()


def _is_ready(server: Server) -> bool:
    with suppress(OSError), server.request("/health") as response:
        return response.status == 200
    return False
