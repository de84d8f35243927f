"""Who may call the server, and how it copes with load, leavers, failures and signals."""

import json
import socket
import subprocess
import sys

import pytest
import requests
from starlette.datastructures import Headers
from starlette.testclient import TestClient
from support.driving import ROOT, assert_refused, cli, posix_only
from support.serving import assert_error, events_of, serving

from entropy_sampler import Settings
from entropy_sampler.config.options import LoadOptions
from entropy_sampler.prompt.encoder import PromptEncoder
from entropy_sampler.server import guards, run
from entropy_sampler.server.app import create_app
from entropy_sampler.server.backend import Backend
from entropy_sampler.server.options import ServerOptions
from llama_capi import DecodeError

SHORT = {"prompt": "a", "n_predict": 2}
# It would run for minutes.
ENDLESS = {"prompt": "a", "ignore_eos": True, "exhaustive": True, "top_k": 0, "min_p": 0}
# About 20 MB of events, far more than the sockets can hold.
LARGE = {**ENDLESS, "exhaustive": False, "n_predict": 1000, "return_steps": True, "stream": True}
PAGE = "https://writer.example"


@pytest.fixture(scope="module")
def narrow(tiny):
    with serving(tiny.path, "--parallel", 1, "--max-queue", 2) as server:
        yield server


def test_by_default_other_sites_cannot_drive_it(narrow):
    assert "at http://127.0.0.1:" in narrow.log
    assert "warning" not in narrow.log
    for origin in (PAGE, "null", "http://localhost:1"):
        assert_error(
            narrow.send("/completion", SHORT, headers={"Origin": origin}), 403, "--cors-origin"
        )
    for host in ("rebound.example", "localhost.example", "127.0.0.1.example", "a@localhost", "["):
        headers = {"Host": host, "Origin": f"http://{host}"}
        assert_error(narrow.send("/completion", SHORT, headers=headers), 403, "--allow-host")
    for headers in ({"Origin": narrow.url}, {"Host": "LOCALHOST:1"}, {"Host": "[::1]:80"}):
        assert narrow.send("/completion", SHORT, headers=headers).ok


@pytest.mark.parametrize(
    ("options", "is_allowed"),
    [
        ({}, False),
        ({"allow_host": ("Box.example:80",)}, True),
        ({"allow_host": ("*",)}, True),
        ({"api_key": "k"}, True),
    ],
)
def test_a_networks_host_name_needs_a_flag_or_a_key(options, is_allowed):
    check = guards.browser_check(ServerOptions(**options), is_loopback=False)
    assert (check("/", Headers({"host": "box.example:8080"})) is None) == is_allowed


def test_a_key_and_a_browser_client(tiny):
    env = {"ENTROPY_SAMPLER_API_KEY": "sécret"}
    with serving(tiny.path, "--cors-origin", f"{PAGE}/", env=env) as server:
        for path in ("/v1/models", "/props", "/metrics", "/openapi.json", "/absent"):
            assert_error(server.get(path), 401)
        assert server.get("/health").json() == {"status": "ok"}
        for wrong in ("Bearer", "Bearer sécre".encode(), b"Bearer \xff", "Basic sécret".encode()):
            refusal = server.send(
                "/completion", SHORT, headers={"Authorization": wrong, "Origin": PAGE}
            )
            assert_error(refusal, 401)
            assert refusal.headers["Access-Control-Allow-Origin"] == PAGE

        asking = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        preflight = requests.options(f"{server.url}/completion", headers={"Origin": PAGE, **asking})
        assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
        headers = {"Authorization": "Bearer sécret".encode(), "Origin": PAGE}
        reply = server.send("/completion?PRIVATE", {**SHORT, "prompt": "PRIVATE"}, headers=headers)
        assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (200, PAGE)
        assert server.send("/PRIVATE", {"prompt": "PRIVATE"}, headers=headers).status_code == 404
        assert_error(server.get("/props", headers=headers | {"Origin": f"{PAGE}.example"}), 403)
    assert "/completion 200" in server.log
    assert "PRIVATE" not in server.log
    assert "cret" not in server.log


def test_listening_wider_with_no_key_warns(tiny, monkeypatch, capsys):
    # An unbound socket reports the wildcard address, and accepts nobody.
    monkeypatch.setattr(run, "_listen", lambda *_: socket.socket())
    monkeypatch.setattr(run._Server, "run", lambda *_: None)
    monkeypatch.setattr(run.signal, "signal", lambda *_: None)
    for key, warns in ((None, True), ("k", False)):
        run.serve(
            ServerOptions(api_key=key), LoadOptions(model=str(tiny.path)), lambda base: base, None
        )
        assert ("no API key" in capsys.readouterr().err) == warns


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_work_whether_running_or_queued(narrow, stream):
    running = narrow.start_request("/completion", stream=stream, **ENDLESS)
    narrow.wait_for(running=1)
    queued = narrow.start_request("/v1/completions", stream=stream, n=2, **ENDLESS)
    narrow.wait_for(queued=2)
    refusal = narrow.send("/completion", SHORT)
    assert_error(refusal, 429, "queue")
    assert int(refusal.headers["Retry-After"]) > 0
    assert narrow.get("/health").ok

    before = narrow.metrics()["generated_tokens_total"]
    queued.close()
    narrow.wait_for(running=1, queued=0)
    running.close()
    narrow.assert_all_returned()
    assert narrow.metrics()["generated_tokens_total"] - before < 4000


def test_a_slow_reader_holds_up_nobody(narrow):
    before = narrow.metrics()["generated_tokens_total"]
    with narrow.start_request("/completion", **LARGE):
        narrow.wait_for(generated_tokens_total=before + 1000)
        assert narrow.send("/completion", SHORT).ok
    narrow.assert_all_returned()


def test_metrics_count_what_was_done(narrow):
    before = narrow.metrics()
    for _ in range(2):
        narrow.post("/completion", prompt="METRICS", n_predict=5, model="plain", ignore_eos=True)
    after = narrow.metrics()
    names = ("prompt_tokens", "cached_tokens", "cache_hits", "generated_tokens", "rows")
    assert [after[f"{name}_total"] - before[f"{name}_total"] for name in names] == [14, 7, 1, 10, 8]
    assert after["first_token_seconds_count"] - before["first_token_seconds_count"] == 2
    assert after["rows_per_token"] == after["rows_total"] / after["generated_tokens_total"]


@posix_only
def test_sigterm_ends_streams_with_an_error_and_exits_cleanly(tiny):
    with serving(tiny.path) as server, server.start_request("/completion", **LARGE):
        server.wait_for(generated_tokens_total=1000)  # That client never reads them.
        response = server.send("/v1/completions", {**ENDLESS, "stream": True}, stream=True)
        server.wait_for(running=1)
        assert server.stop() == 0
        assert "shutting down" in events_of(response)[-1]["error"]["message"]


def test_a_failed_decode_fails_its_own_request_and_the_server_goes_on(
    tiny, make_engine, monkeypatch
):
    def fail(_batch):
        raise DecodeError("the computation failed", -3)

    engine = make_engine(tiny, cached_prefixes=4)
    backend = Backend(engine, PromptEncoder(tiny, 512), Settings(), ServerOptions(max_queue=0))
    app = create_app(backend, is_loopback=True)
    with TestClient(app, base_url="http://localhost") as client:
        with monkeypatch.context() as patch:
            patch.setattr(engine.context, "decode", fail)
            assert_error(client.post("/completion", json=SHORT), 500, "computation failed")
            (event,) = events_of(client.post("/completion", json={**SHORT, "stream": True}))
            assert event["error"]["type"] == "server_error"
        assert client.post("/completion", json=SHORT).json()["tokens_predicted"] == 2


def test_a_port_in_use_and_other_bad_starts(narrow, tiny, tmp_path):
    (tmp_path / "t").write_text("{% for m in messages %}")
    outcome = cli("serve", "-m", tiny.path, "--port", 0, "--chat-template", tmp_path / "t")
    assert_refused(outcome, "not valid Jinja")
    command = [sys.executable, ROOT / "server.py", "--port", str(narrow.port)]
    outcome = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
    assert_refused(outcome, f"port {narrow.port} is in use", "--port")
    assert_refused(cli("serve", "--api-key", ""), "API key is empty")
    assert_refused(cli("serve", "-m", tiny.path, "--port", 0, "--logit-bias", "999=1"), "0 to 319")


def test_a_short_soak_fails_and_leaks_nothing(tiny):
    outcome = cli("bench", "soak", "-m", tiny.path, "-c", 600, "--requests", 100, "--json")
    last = json.loads(outcome.stdout)["results"][-1]
    names = ("ok", "dropped", "refused", "failed", "leaked_cells", "leaked_ids")
    assert [last[name] for name in names] == [80, 10, 10, 0, 0, 0]


def test_the_serving_benchmark_runs(tiny):
    outcome = cli(
        "bench", "serve", "-m", tiny.path, "--clients", 2, "-n", 400, "--repeats", 1, "--json"
    )
    report = json.loads(outcome.stdout)
    assert [row["measure"] for row in report["results"]][:3] == ["bare decodes", "default", "plain"]
    cached, cold = report["chat"]
    assert cached["cached_tokens"] >= 1500
    assert cold["cached_tokens"] == 0
