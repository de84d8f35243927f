"""A stand-in for llama.cpp's release on GitHub, on loopback."""

import hashlib
import io
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from entropy_sampler.provision.native import RELEASE_TAG


class FakeGitHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.digests = {}
        self.requests = []
        """The headers of each download."""
        self.cut_at = None
        self.heeds_range = True
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def add(self, name, content):
        self.files[name], self.digests[name] = content, hashlib.sha256(content).hexdigest()


def tar_of(top, folder=None, files=None):
    """As llama.cpp's workflow packs it: one folder that holds the libraries and their links."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=0) as archive:
        if folder:
            archive.add(folder.resolve(), top)
        for name, content in (files or {}).items():
            member = tarfile.TarInfo(f"{top}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        github, name = self.server, self.path.rpartition("/")[2]
        if self.path == f"/repos/ggml-org/llama.cpp/releases/tags/{RELEASE_TAG}":
            assets = [
                {
                    "name": name,
                    "size": len(content),
                    "digest": f"sha256:{github.digests[name]}",
                    "browser_download_url": f"{github.url}/download/{name}",
                }
                for name, content in github.files.items()
            ]
            return self._reply(200, json.dumps({"assets": assets}).encode())
        if self.path.startswith("/download/"):
            return self._reply(302, b"", {"Location": f"/storage/{name}"})
        github.requests.append(self.headers)
        start = int(self.headers["Range"][6:-1]) if github.heeds_range else 0
        return self._reply(206 if start else 200, github.files[name][start:], cut=github.cut_at)

    def _reply(self, status, body, headers=None, cut=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:cut])

    def log_message(self, *_):
        pass
