"""The nginx configuration in the docs, in front of a replica that is still loading."""

import re
import shutil
import socket
import subprocess

import pytest
import requests
import tenacity
from support.driving import ROOT
from support.tuning import mock_judge


@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")
def test_a_loading_replica_costs_no_request(tmp_path):
    docs = "".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    (config,) = re.findall(r"```nginx\n(.*?)```", docs, re.S)
    with socket.create_server(("127.0.0.1", 0)) as free:
        front = f"http://127.0.0.1:{free.getsockname()[1]}"
    with (
        mock_judge(lambda _: (503, {})) as (loading, refused),
        mock_judge(lambda _: (200, {})) as (well, _),
    ):
        for port, url in {8080: front, 8081: loading, 8082: well}.items():
            config = config.replace(f"127.0.0.1:{port}", url.removeprefix("http://"))
        opening = "daemon off; master_process off; pid nginx.pid; events {} http { access_log off;"
        (tmp_path / "nginx.conf").write_text(f"{opening} {config} }}")
        post = tenacity.retry(stop=tenacity.stop_after_delay(30))(
            requests.post
        )  # Until it listens.
        with subprocess.Popen(["nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "log"]) as nginx:
            try:
                headers = ({"X-Conversation-Id": str(number)} for number in range(30))
                statuses = {post(front, json={}, headers=each).status_code for each in headers}
            finally:
                nginx.terminate()
    assert refused
    assert statuses == {200}
