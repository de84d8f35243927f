"""The routes and fields that llama-server's clients expect."""

import socket

import pytest
import requests
from support.serving import assert_error, serving

from entropy_sampler.server.loading import answering_while_loading

USER = [{"role": "user", "content": "A secret."}]
TEXT = {"max_tokens": 5, "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny.path, "--alias", "quill", "-np", 2, "-c", 1024) as server:
        yield server


def test_the_model_and_its_health_are_under_both_names(server):
    assert [card["id"] for card in server.get("/models").json()["data"]] == ["quill"]
    assert server.get("/v1/health").json() == {"status": "ok"}


def test_both_chat_routes_write_the_same(server):
    ours, theirs = (
        server.post(f"{prefix}/chat/completions", messages=USER, **TEXT) for prefix in ("/v1", "")
    )
    assert (theirs["choices"], theirs["model"]) == (ours["choices"], "quill")
    first = server.stream("/chat/completions", messages=USER, **TEXT)[0]
    assert first["choices"][0]["delta"] == {"role": "assistant", "content": None}
    error = server.send("/chat/completions", {"messages": USER * 99}).json()["error"]
    assert (error["type"], error["n_ctx"]) == ("exceed_context_size_error", 1024)
    assert error["n_prompt_tokens"] > 1024


def test_the_applied_template_is_the_chats_prompt(server):
    chat = {"messages": USER, "style": "Be brief."}
    prompt = server.post("/apply-template", **chat)["prompt"]
    reply = server.post("/v1/chat/completions", verbose=True, **chat, **TEXT)
    assert prompt == reply["__verbose"]["prompt"]
    count = server.post("/chat/completions/input_tokens", **chat)["input_tokens"]
    assert count == reply["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("route", "body"),
    [("/v1/chat/completions", {"messages": USER}), ("/v1/completions", {"prompt": "Once"})],
)
def test_openais_routes_have_timings(server, route, body):
    reply = server.post(route, **body, **TEXT)
    timings = reply["timings"]
    assert timings["prompt_n"] + timings["cache_n"] == reply["usage"]["prompt_tokens"]
    assert timings["predicted_per_second"] == pytest.approx(5000 / timings["predicted_ms"])
    assert server.stream(route, **body, **TEXT)[-2]["timings"]["predicted_n"] == 5
    chunks = server.stream(route, timings_per_token=True, **body, **TEXT)[:-1]
    assert [c["timings"]["predicted_n"] for c in chunks if "timings" in c] == [1, 2, 3, 4, 5, 5]


def test_a_prompts_progress_runs_from_its_cached_part_to_its_end(server):
    server.post("/completion", prompt="x" * 100, n_predict=0)
    chunks = server.stream("/completion", prompt="x" * 400, return_progress=True, **TEXT)
    reports = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    assert [report["processed"] for report in reports] == [100, 228, 356, 400]
    assert {(report["cache"], report["total"]) for report in reports} == {(100, 400)}


def test_a_completion_gives_only_the_fields_asked_for(server):
    fields = ["prompt", "generation_settings/n_predict", "content/none", "none"]
    reply = server.post(
        "/completion", prompt={"prompt_string": "Hi"}, response_fields=fields, **TEXT
    )
    assert reply == {"prompt": "Hi", "generation_settings/n_predict": 5}
    picture = {"prompt_string": "Hi", "multimodal_data": ["AAAA"]}
    assert_error(server.send("/completion", {"prompt": picture}), 400, "images")


def test_slots_show_how_busy_the_server_is_and_no_text(server):
    endless = {"ignore_eos": True, "context_shift": True, "stop": ["A secret."]}
    with server.start_request("/completion", prompt="A secret.", **endless):
        server.wait_for(running=1)
        response = server.get("/slots")
    assert [slot["is_processing"] for slot in response.json()] == [True, False]
    assert "secret" not in response.text
    server.wait_for(running=0)
    assert [slot["is_processing"] for slot in server.get("/slots").json()] == [False, False]


def test_slots_and_the_playground_can_be_turned_off(tiny):
    with serving(tiny.path, "--no-slots", "--no-ui") as server:
        assert [server.get(path).status_code for path in ("/slots", "/")] == [501, 404]


def test_every_request_gets_a_503_while_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with answering_while_loading(listener):
            assert_error(requests.get(f"{url}/health", timeout=30), 503, "Loading model")
            response = requests.post(f"{url}/completion", data=b"x" * 2_000_000, timeout=30)
            assert (response.status_code, response.headers["Retry-After"]) == (503, "2")
        with socket.create_connection(listener.getsockname()), listener.accept()[0]:
            assert listener.fileno() > 0  # The real server can take it over.
