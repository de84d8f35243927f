"""What a new user does first, in ways that work on every platform."""

import json
import signal
import subprocess
import sys

import pytest
from support.driving import cli, start_cli
from support.serving import Server, serving

# Windows sends Ctrl-C to a whole console, so the command gets one of its own, which this joins.
PRESS_CTRL_C = """
import ctypes, sys
windows = ctypes.windll.kernel32
windows.FreeConsole()
assert windows.AttachConsole(int(sys.argv[1]))
windows.SetConsoleCtrlHandler(None, True)
assert windows.GenerateConsoleCtrlEvent(0, 0)
"""
OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if sys.platform == "win32" else {}


def press_ctrl_c(process):
    if sys.platform == "win32":
        subprocess.run([sys.executable, "-c", PRESS_CTRL_C, str(process.pid)], check=True)
    else:
        process.send_signal(signal.SIGINT)


@pytest.fixture
def flags(smol):
    return ["-m", smol.path, "--fork-width", 1, "--seed", 1]


def test_generate_continues_a_file_and_a_pipe_gets_utf_8(flags, tmp_path):
    (file := tmp_path / "café ü.txt").write_bytes("Über\r\nalles".encode())
    grammar = 'root ::= "é灯\\n" [a-z]{3}'
    outcome = cli("generate", *flags, "--raw", "-f", file, "--grammar", grammar)
    assert outcome.returncode == 0, outcome.stderr
    first, second = outcome.stdout.splitlines()
    assert (first, len(second)) == ("é灯", 3)
    assert "\x1b" not in outcome.stdout + outcome.stderr


def test_an_argument_is_not_expanded_and_a_notice_in_a_pipe_is_utf_8(library):
    assert "灯é$PATH.gguf" in cli("generate", "Hi", "-m", "灯é$PATH.gguf").stderr


def test_chat_saves_a_conversation(flags, tmp_path):
    typed = f"What is the capital of Françe?\r\n/save {tmp_path / 'chat.json'}\r\n".encode()
    outcome = cli("chat", *flags, "-n", 12, "--temperature", 0, stdin=typed)
    asked, answered = json.loads((tmp_path / "chat.json").read_bytes())["messages"]
    assert asked["content"] == "What is the capital of Françe?"
    assert "Paris" in answered["content"]
    assert outcome.stdout.strip() == answered["content"].strip()


def test_serve_streams_and_keeps_to_a_schema(smol):
    asked = {"model": "default", "messages": [{"role": "user", "content": "Hi"}]}
    schema = {"name": "answer", "schema": {"enum": ["yes", "no"]}}
    with serving(smol.path, "--fork-width", 1) as server:
        create = server.client.chat.completions.create
        chunks = create(**asked, max_tokens=6, seed=1, stream=True)
        pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
        assert "".join(pieces) == create(**asked, max_tokens=6, seed=1).choices[0].message.content
        reply = create(**asked, response_format={"type": "json_schema", "json_schema": schema})
        assert json.loads(reply.choices[0].message.content) in ("yes", "no")
        assert server.get("/static/app.js").headers["content-type"].startswith("text/javascript")


def test_tune_writes_its_report(smol, tmp_path):
    (tmp_path / "p.txt").write_bytes("Un café.\r\n灯台.\r\n".encode())
    command = ["tune", "-m", smol.path, "--prompts", tmp_path / "p.txt", "--out", tmp_path / "run"]
    command += ["--grid", "alpha=0", "--rivals", "min-p", "--seeds", 1, "-n", 16, "--fork-width", 1]
    outcome = cli(*command)
    assert outcome.returncode == 0, outcome.stderr
    assert "灯台" in (tmp_path / "run/report.html").read_text("utf-8")
    assert "6 samples, 6 stored" in cli(*command).stderr


def test_ctrl_c_ends_generate(flags):
    with start_cli("generate", *flags, "--ignore-eos", "Hi", **OWN_CONSOLE) as process:
        try:
            assert process.stdout.read(1)
            press_ctrl_c(process)
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert (process.returncode, b"Traceback" in errors) == (130, False)


def test_ctrl_c_ends_serve(flags):
    with start_cli("serve", *flags, "--port", 0, **OWN_CONSOLE) as process:
        try:
            server = Server(process)
            assert server.get("/health").status_code == 200
            press_ctrl_c(process)
            assert process.wait(60) in (0, 130)
        finally:
            process.kill()
    assert "Traceback" not in server.log
