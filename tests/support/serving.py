"""A real server process on loopback."""

import json
import re
import socket
import threading
import time
from contextlib import contextmanager

import openai
import requests

from support.driving import start_cli


class Server:
    def __init__(self, process):
        self.process = process
        self.log = ""
        for line in process.stderr:
            self.log += line.decode()
            if ready := re.search(r"Serving .* at http://[\d.]+:(\d+)", self.log):
                break
        assert ready, self.log
        self.port = int(ready[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def _read_log(self):
        for line in self.process.stderr:
            self.log += line.decode()

    def stop(self):
        self.process.terminate()
        status = self.process.wait(60)
        self._reader.join()
        return status

    def get(self, path, **options):
        return requests.get(self.url + path, timeout=120, **options)

    def send(self, path, body=None, **options):
        return requests.post(self.url + path, json=body, timeout=120, **options)

    def post(self, path, **body):
        response = self.send(path, body)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, path, **body):
        response = self.send(path, {**body, "stream": True})
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        return events_of(response)

    def start_request(self, path, **body):
        """A socket with the request sent and nothing read."""
        connection, data = socket.socket(), json.dumps(body).encode()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection

    def metrics(self):
        lines = (line.rpartition(" ") for line in self.get("/metrics").text.splitlines())
        prefix = "entropy_sampler_"
        return {k.removeprefix(prefix): float(v) for k, _, v in lines if k.startswith(prefix)}

    def wait_for(self, **expected):
        for _ in range(3000):
            metrics = self.metrics()
            if all(metrics[name] == value for name, value in expected.items()):
                return metrics
            time.sleep(0.01)
        raise AssertionError(f"never saw {expected} in {metrics}")

    def assert_all_returned(self):
        self.wait_for(running=0, queued=0)
        self.post("/completion", prompt="x", n_predict=0)  # By its end, the engine is at rest.
        metrics = self.wait_for(running=0, queued=0)
        assert metrics["cells_used"] == metrics["cells_cached"]
        assert metrics["sequences_used"] == metrics["sequences_cached"]


def events_of(response):
    lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def assert_error(response, status, *phrases):
    assert response.status_code == status, response.text
    assert set(response.json()) == {"error"}
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    for phrase in phrases:
        assert str(phrase) in response.json()["error"]["message"]


@contextmanager
def serving(model, *flags, **options):
    with start_cli("serve", "-m", model, "--port", 0, *flags, **options) as process:
        try:
            server = Server(process)
            yield server
            server.stop()
            assert "Traceback" not in server.log, server.log
        finally:
            process.kill()
