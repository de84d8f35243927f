"""The chat: in this process, through a pipe, and in a pseudo-terminal."""

import json
import os
import re
import select
import signal
import time

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from support.driving import assert_refused, cli, start_cli

from entropy_sampler import EntropySampler, PromptError, Token
from entropy_sampler.console.chat import Chat
from entropy_sampler.console.conversation import Conversation, load_conversation
from entropy_sampler.console.reader import typed_messages

# The tiny model's bytes are text only if they are letters.
LETTERS = "root ::= [a-z]+"
FORMAT_1 = """{"format": "entropy-sampler conversation", "version": 1, "messages": [
  {"role": "system", "content": "Be brief."},
  {"role": "user", "content": "Café?"}, {"role": "assistant", "content": "Oui."}]}"""


class Session:
    def __init__(self, sampler, vocab, folder, capsys):
        self.sampler, self.file, self.capsys = sampler, folder / "chat.json", capsys
        self.chat, self.prompts, self.on_event = Chat(sampler, None, None, None), [], None
        stream = sampler.stream

        def watched(prompt, **options):
            for event in stream(prompt, **options):
                if self.on_event:
                    self.on_event(event)
                yield event

        def record(prompt, **options):
            if "alpha" in options:  # Only a check of new settings.
                return stream(prompt, **options)
            self.prompts.append(b"".join(map(vocab.piece, sampler.encode(prompt))).decode())
            return watched(prompt, **options)

        sampler.stream = record

    def say(self, *entries):
        self.chat.run(entries)
        return self.capsys.readouterr().err

    def contents(self):
        self.say(f"/save {self.file}")
        return [each["content"] for each in json.loads(self.file.read_text("utf-8"))["messages"]]


@pytest.fixture
def session(tiny, tmp_path, capsys):
    bans = dict.fromkeys([*range(97), *range(123, 320)], -100)
    options = {"n_ctx": 256, "prompt_cache": True, "seed": 1, "max_tokens": 10, "logit_bias": bans}
    with EntropySampler(tiny.path, **options) as sampler:
        yield Session(sampler, tiny.vocab, tmp_path, capsys)


def counts(log):
    return [tuple(map(int, pair)) for pair in re.findall(r"(\d+) of (\d+) prompt tokens", log)]


def test_only_a_new_turn_is_decoded(session):
    session.say("One")
    (cached, total), retried = counts(session.say("Two", "/retry"))
    first = len(session.sampler.encode("One"))
    assert first + 9 <= cached <= first + 10 < total  # The last token may not have been decoded.
    assert retried == (total, total)


def test_the_commands(session):
    session.say("/system Be brief.", "One", "//two")
    before = session.contents()
    assert [before[0], *before[1::2]] == ["Be brief.", "One", "/two"]
    session.say("/retry")
    assert session.contents()[:4] == before[:4]
    assert session.contents()[4] != before[4]
    session.say("/undo")
    assert session.contents() == before[:3]
    session.say("/clear", "Three")
    assert "One" not in session.prompts[-1]
    assert session.prompts[-1].startswith("system\nBe brief.")
    session.say(f'/load "{session.file}"', '/system ""', "Four", "/exit", "Never")
    assert session.contents()[::2] == ["One", "Four"]

    session.say("/preset article", "/set alpha 0.5", "/set top-k=3", '/set stop ["a b", "c"]')
    settings = session.sampler.settings
    assert (settings.alpha, settings.top_k, settings.min_p) == (0.5, 3, 0)
    assert settings.stop == ("a b", "c")
    assert "alpha = 0.5" in session.say("/set")
    assert all(f"/{n}" in session.say("/help") for n in ("set", "retry", "undo", "load", "exit"))
    assert not session.chat.has_failed


def test_a_faulty_entry_gets_its_cause_and_changes_nothing(session, tmp_path):
    (novel := tmp_path / "novel.json").write_text('{"messages": [], "title": "Mine"}')
    session.say("One")
    contents, settings = session.contents(), session.sampler.settings
    faults = {
        "/set alpha 3": "from -1 to 1",
        "/set alfa": "Did you mean alpha",
        "/set grammar root ::= (": "grammar",
        "/preset nope": "no preset",
        "/dance": "no command /dance",
        "/undo 2": "takes no argument",
        "/exit now": "takes no argument",
        f"/load {tmp_path}/none": "cannot read",
        f"/save {novel}": "left as it is",
        f"/save {tmp_path}/no/x": "no folder",
        "/load " + "x" * 5000: "too long",
        "word " * 100: "context holds 256",
        "caf\udce9": "not UTF-8",
    }
    for entry, cause in faults.items():
        assert re.match(f"error: .*{cause}", session.say(entry), re.S), entry
    assert (session.contents(), session.sampler.settings) == (contents, settings)
    assert "Mine" in novel.read_text()


def test_old_turns_leave_the_prompt_and_stay_in_the_file(session):
    log = session.say("/system Rules.", *(f"Message {number}." for number in range(12)))
    assert 1 <= log.count("no longer sees the oldest") <= 4
    assert all(prompt.startswith("system\nRules.") for prompt in session.prompts)
    assert "Message 0." not in session.prompts[-1]
    assert session.contents()[1::2] == [f"Message {number}." for number in range(12)]
    assert {len(reply) for reply in session.contents()[2::2]} == {10}


@pytest.mark.parametrize("setting", ["style", "direction"])
def test_old_turns_make_room_for_what_a_setting_adds_to_the_prompt(session, setting):
    session.say(f"/set {setting} {'Be brief. ' * 6}", *(f"Message {n}." for n in range(8)))
    assert not session.chat.has_failed
    assert [len(reply) for reply in session.contents()[1::2]] == [10] * 8


def test_undoing_a_long_message_brings_back_the_turns_that_it_pushed_out(session):
    assert "no longer sees" in session.say("One", "Two", "word " * 40)
    session.say("/undo", "Three")
    assert "One" in session.prompts[-1]


@pytest.mark.parametrize("between", [["Two", "/undo"], ["word " * 100]], ids=["undone", "refused"])
def test_a_retry_never_takes_the_seed_of_the_reply_that_it_replaces(session, between):
    seeds = re.findall(r"seed (\d+)", session.say("One", "/retry", *between, "/retry"))
    assert [*seeds[:2], seeds[-1]] == ["1", "2", "3"]


@pytest.mark.parametrize("command", ["/EXIT", "/quit", "/ exit"])
def test_nothing_is_read_after_exit(session, command):
    assert session.say(command, "Never") == ""


def test_ctrl_c_keeps_the_reply_so_far_and_the_cache(session):
    tokens = []

    def interrupt(event):
        if isinstance(event, Token):
            tokens.append(event.text)
        if len(tokens) == 4:
            signal.raise_signal(signal.SIGINT)

    session.on_event = interrupt
    assert "Stopped" in session.say("One")
    assert session.contents() == ["One", "".join(tokens[:3])]
    assert counts(session.say("Two"))[0][0] == len(session.sampler.encode("One"))


def test_a_retry_that_is_stopped_at_once_keeps_the_old_reply(session):
    session.say("One")
    before = session.contents()
    session.on_event = lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)]
    assert "Stopped" in session.say("/retry")
    assert session.contents() == before


def test_an_empty_reply_is_not_empty_to_the_template(session):
    session.say("/set max_tokens 0", "One", "Two")
    assert "assistant\n...\n" in session.prompts[-1]
    assert session.contents() == ["One", "", "Two", ""]


def test_another_conversation_in_the_file_is_set_aside(session, tmp_path):
    session.file.write_text(FORMAT_1, "utf-8")
    assert "chat.1.json" in session.say("One", f"/save {session.file}")
    assert (tmp_path / "chat.1.json").read_text("utf-8") == FORMAT_1
    assert "held another" not in session.say("/undo", "Two", "/save")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_conversation_of_format_1_opens_whole(tmp_path, encoding):
    (path := tmp_path / "c.json").write_text(FORMAT_1, encoding, newline="\r\n")
    load_conversation(path).save(path)
    assert json.loads(path.read_text("utf-8")) == json.loads(FORMAT_1)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "format version 2"),
        ("]}", "", "not valid JSON"),
        ('"user"', '"tool"', "message 2: its `role`"),
        ("Oui.", "\\ud800", "message 3: its `content`"),
        ('"messages"', '"notes"', "no list of `messages`"),
    ],
)
def test_a_faulty_conversation_is_refused(tmp_path, old, new, cause):
    (path := tmp_path / "c.json").write_text(FORMAT_1.replace(old, new), "utf-8")
    with pytest.raises(PromptError, match=cause):
        load_conversation(path)


def test_piped_input(tiny, make_tiny, tmp_path):
    saved, cache = tmp_path / "c.json", tmp_path / "cache"
    lines = [
        "One\\",
        "more",
        "",
        '"""',
        "/not a command",
        "",
        'end"""',
        '"""Hi""" I said',
        "/oops",
        f"/save {saved}",
    ]
    flags = ("-m", tiny.path, "-n", 5, "--grammar", LETTERS, "--prompt-cache", cache)
    outcome = cli("chat", *flags, stdin="\r\n".join(lines).encode("utf-8-sig"))
    messages = [each["content"] for each in json.loads(saved.read_text())["messages"]]
    assert messages[::2] == ["One\nmore", "/not a command\n\nend", '"""Hi""" I said']
    assert (outcome.stdout.splitlines(), outcome.returncode) == (messages[1::2], 1)
    resumed = cli("chat", *flags, stdin=f"/load {saved}\n/retry\n".encode())
    ((cached, total),) = counts(resumed.stderr)
    assert (cached, resumed.returncode) == (total, 0)
    assert_refused(cli("chat", "-m", make_tiny(template=None)), "no chat template")


def test_in_a_pseudo_terminal(tiny, tmp_path):
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    screen = b""

    def press(keys, then):
        nonlocal screen
        os.write(ours, keys.encode())
        start, deadline = len(screen), time.monotonic() + 60
        while not re.search(then.encode(), screen[start:], re.S):
            assert select.select([ours], [], [], max(0, deadline - time.monotonic()))[0], screen
            screen += os.read(ours, 65536)

    def take_terminal():
        os.setsid()
        os.close(os.open(os.ttyname(0), os.O_RDWR))

    # The editor turns on bracketed paste when it is ready for keys.
    ready, saved = r"\x1b\[\?2004h", tmp_path / "c.json"
    env = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": 1, "NO_COLOR": None}
    env["ENTROPY_SAMPLER_CONFIG"] = tmp_path
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command = ("chat", "-m", tiny.path, "-n", 6, "--ignore-eos", "--trace", "--logit-bias", "27=99")
    with start_cli(*command, env=env, preexec_fn=take_terminal, **streams) as process:
        try:
            press("", ready)
            press("ello\x01H\x05\x1b\rthere\r", f"finish: length.*{ready}")
            assert re.search(rb"\x1b\[38;5;\d+m\\x1b\x1b\[0m", screen)  # The model writes escapes.
            press("\x1b[A\r", f"tokens cached.*{ready}")
            press("dropped\x03", ready)
            press("/set max_tokens -1\r", f"max_tokens = -1.*{ready}")
            press("Go on\r", r"\\x1b")
            press("\x03", f"Stopped.*{ready}")
            press(f"/save {saved}\r", f"Saved.*{ready}")
            press("/undo\r", f"Removed.*{ready}")
            press("\x04", "unsaved conversation")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    messages = [each["content"] for each in json.loads(saved.read_text())["messages"]]
    assert messages[::2] == ["Hello\nthere", "Hello\nthere", "Go on"]
    assert messages[1] == "\x1b" * 6
    assert set(messages[5]) == {"\x1b"}
    assert len(load_conversation(tmp_path / "unsaved-chat.json").turns) == 2


def test_pasted_text_arrives_unchanged_and_a_typed_backslash_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("ENTROPY_SAMPLER_CONFIG", str(tmp_path))
    pastes = ["  make \\\n    all \\", '"""A docstring."""', "// note\nx", "/save x"]
    keys = "".join(f"\x1b[200~{text}\x1b[201~\r" for text in pastes) + "one\\\rtwo\r\x04"
    with create_pipe_input() as keyboard, create_app_session(keyboard, DummyOutput()):
        keyboard.send_text(keys)
        entries = list(typed_messages(Chat.completions()))
    assert entries == [*pastes[:2], f"/{pastes[2]}", "/save x", "one\ntwo"]


def test_every_unsaved_conversation_is_kept(tiny, tmp_path):
    with EntropySampler(tiny.path, n_ctx=256, max_tokens=2) as sampler:
        for entries in (["One"], ["Two", "/clear", "Three"]):
            Chat(sampler, None, None, tmp_path / "unsaved-chat.json").run(entries)
    kept = {p.name: load_conversation(p).turns[0][0]["content"] for p in tmp_path.glob("*.json")}
    assert kept == {
        "unsaved-chat.1.json": "One",
        "unsaved-chat.2.json": "Two",
        "unsaved-chat.json": "Three",
    }


def test_a_file_that_another_chat_has_saved_to_since_is_set_aside(session, tmp_path):
    path = tmp_path / "c.json"
    session.say("One", f"/save {path}")
    Conversation(None, [[{"role": "user", "content": "Theirs"}]]).save(path)
    session.say("/save")
    assert load_conversation(tmp_path / "c.1.json").turns[0][0]["content"] == "Theirs"
