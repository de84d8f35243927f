"""A stand-in for the Hugging Face Hub, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.token = None
        self.downloads = []
        self.faults = {"listing": [], "file": []}
        """The statuses with which the next such requests are answered."""
        self.stall = False
        self.stalled = threading.Event()
        self.release = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def add(self, name, files, branch="main"):
        contents = {file: path.read_bytes() for file, path in files.items()}
        revisions = self.repositories.setdefault(name, {})
        revisions[branch] = revisions[_commit(contents)] = contents

    def stop(self):
        self.release.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # Tests kill clients on purpose.


def _commit(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        route = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(?:resolve|revision)/([^/]+)(?:/(.+))?)?", path
        )
        revisions = route and hub.repositories.get(route[1])
        if not revisions or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            return self._reply(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        if faults := hub.faults["file" if route[3] else "listing"]:
            return self._reply(faults.pop(0), b"{}")
        if (files := revisions.get(route[2] or "main")) is None:
            return self._reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if route[3] is None:
            siblings = [
                {"rfilename": name, "size": len(data), "blobId": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            info = {"id": route[1], "sha": _commit(files), "siblings": siblings}
            return self._reply(200, json.dumps(info).encode())
        data = files[route[3]]
        headers = {"X-Repo-Commit": _commit(files), "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if self.command == "GET":
            hub.downloads.append(route[3])
        return self._reply(200, data, headers, stall=hub.stall)

    do_HEAD = do_GET  # noqa: N815

    def _reply(self, status, body, headers=None, stall=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if stall else body)
            if stall:
                self.server.stalled.set()
                self.server.release.wait(30)

    def log_message(self, *_):
        pass
