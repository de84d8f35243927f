"""The server's store of stories: who reaches it, and what it survives."""

import itertools
import json
import random
import socket
import sqlite3
import threading
from contextlib import closing, suppress

import pytest
import requests
from support.driving import posix_only
from support.serving import assert_error, serving

from entropy_sampler.files.paths import config_folder
from entropy_sampler.server.options import ServerOptions

ROUTE = "/playground/stories"


def saving(text, number=0, story="s", name="Ferry"):
    """What a tab sends to make `text` the story's current version."""
    version = f"{story}-{number}"
    records = [
        {"type": "version", "id": version, "story": story, "time": number, "words": text},
        {"type": "bookmark", "id": f"{story}:bookmark", "story": story, "trail": [version]},
        {"type": "story", "id": story, "story": story, "name": name},
    ]
    return {
        "tab": "t",
        "records": records,
        "text": {"story": story, "version": version, "text": text},
    }


def texts(folder):
    return [file.read_text() for file in folder.rglob("*.md")]


def test_no_name_leaves_the_folder_and_no_other_user_reads_it(tiny, tmp_path):
    names = ["../up", "/etc/x", "..\\up", "CON", "a\0b", ".", "", "é" * 5000]
    with serving(tiny.path, "--stories", folder := tmp_path / "stories") as server:
        for name in names:
            assert not server.post(ROUTE, **saving("Once", story=f"../{name[:50]}", name=name))[
                "problem"
            ]
        forged = {"type": "version", "id": "s:file", "story": "s", "name": "../up.md"}
        assert_error(server.send(ROUTE, {"tab": "t", "records": [forged]}), 400, "wrong id")
    assert list(tmp_path.iterdir()) == [folder]
    assert len(list(folder.glob("*.md"))) == len(names)
    if hasattr(socket, "AF_UNIX"):
        assert {path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()]} == {0}


def test_stories_ignore_cors_and_need_a_key_behind_a_proxy(tiny, tmp_path):
    with serving(tiny.path, "--stories", tmp_path, "--cors-origin", "*") as server:
        server.post(ROUTE, **saving("Once"))
        other_site = {"Origin": "https://site.example"}
        assert server.send("/tokenize", {"content": "a"}, headers=other_site).ok
        assert_error(server.send(ROUTE, {"tab": "u"}, headers=other_site), 403, "own page")
        for header in ("X-Forwarded-For", "Forwarded", "X-Real-IP", "Via"):
            assert_error(server.send(ROUTE, {"tab": "u"}, headers={header: "x"}), 403, "--api-key")
        with socket.create_connection(("127.0.0.1", server.port)) as bare_nginx:
            bare_nginx.sendall(f"POST {ROUTE} HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n".encode())
            assert b" 403 " in bare_nginx.recv(100)


def test_each_key_has_its_own_stories(tiny, tmp_path):
    with serving(
        tiny.path, "--stories", tmp_path, "--api-key", "one", "--api-key", "two"
    ) as server:

        def send(key, body):
            return server.send(ROUTE, body, headers={"X-Api-Key": key, "X-Forwarded-For": "x"})

        store = send("one", saving("Secret")).json()["store"]
        assert "Secret" in send("one", {"tab": "u", "load": "s"}).text
        assert "Secret" not in send("two", {"tab": "u", "load": "s"}).text
        assert_error(send("two", {"tab": "u", "store": store}), 409)
        assert_error(send("three", {"tab": "u"}), 401)


def test_a_kill_leaves_a_whole_text_and_every_version_that_was_answered(tiny, tmp_path):
    chance, numbers, answered = random.Random(0), itertools.count(), []
    for _ in range(3):
        with (
            serving(tiny.path, "--stories", tmp_path) as server,
            suppress(requests.RequestException),
        ):
            loaded = server.post(ROUTE, tab="u", load="s")["loaded"]
            assert {f"s-{n}" for n in answered} <= {record["id"] for record in loaded}
            assert not any(record.get("cause") == "edited" for record in loaded)
            threading.Timer(0.3 + chance.random() / 2, server.process.kill).start()
            for number in numbers:
                server.post(ROUTE, **saving(f"{number} " * 50_000, number))
                answered.append(number)
        for text in texts(tmp_path):
            assert text == f"{text.split()[0]} " * 50_000
            assert int(text.split()[0]) >= max(answered, default=0)
    assert answered


@posix_only
def test_a_full_disk_is_reported_and_loses_nothing(tiny, tmp_path):
    resource = pytest.importorskip("resource")
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs Linux")
    with serving(tiny.path, "--stories", tmp_path) as server:
        server.post(ROUTE, **saving("Once"))
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (100_000, limits[1]))
        assert_error(server.send(ROUTE, saving(long := "word " * 100_000, 1)), 507, "stories")
        assert texts(tmp_path) == ["Once"]
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
        server.post(ROUTE, **saving(long, 1))
    assert texts(tmp_path) == [long]


def test_a_file_that_cannot_be_read_is_not_overwritten(tiny, tmp_path):
    with serving(tiny.path, "--stories", tmp_path) as server:
        server.post(ROUTE, **saving("Once"))
        (file,) = tmp_path.glob("*.md")
        file.write_bytes(edited := "Één".encode("cp1252"))
        assert "UTF-8" in server.post(ROUTE, **saving("Twice", 1))["problem"]
        assert file.read_bytes() == edited
        assert "Twice" in json.dumps(server.post(ROUTE, tab="u", load="s")["loaded"])
        with closing(sqlite3.connect(tmp_path / "stories.sqlite")) as database:
            database.execute("PRAGMA user_version = 2")
        assert_error(server.send(ROUTE, {"tab": "u"}), 507, "version 2")


def test_an_editor_that_saves_by_a_storys_old_name_is_heard(tiny, tmp_path):
    with serving(tiny.path, "--stories", tmp_path) as server:
        server.post(ROUTE, **saving("Once"))
        (old,) = tmp_path.glob("*.md")
        server.post(ROUTE, **saving("Twice", 1, name="Quay"))
        old.write_text("Thrice")
        loaded = server.post(ROUTE, tab="u", load="s")["loaded"]
    assert [each["words"] for each in loaded if each.get("cause") == "edited"] == ["hr"]
    assert [(file.name[:4], file.read_text()) for file in tmp_path.glob("*.md")] == [
        ("Quay", "Thrice")
    ]


def test_another_file_whose_name_ends_like_a_storys_is_left_alone(tiny, tmp_path):
    with serving(tiny.path, "--stories", tmp_path) as server:
        server.post(ROUTE, **saving("Once"))
        (file,) = tmp_path.glob("*.md")
        # A writer's copy, macOS's metadata and Emacs's lock.
        others = {"Copy of ": b"Once", "._": b"\0\5\26\7", ".#": b"me@host.1"}
        for prefix, data in others.items():
            file.with_name(prefix + file.name).write_bytes(data)
        assert not server.post(ROUTE, **saving("Twice", 1))["problem"]
    assert file.read_text() == "Twice"
    assert {each: file.with_name(each + file.name).read_bytes() for each in others} == others


def test_a_file_that_cannot_be_read_follows_its_story_through_new_names(tiny, tmp_path):
    with serving(tiny.path, "--stories", tmp_path) as server:
        server.post(ROUTE, **saving("Once"))
        next(tmp_path.glob("*.md")).write_bytes(edited := "Één".encode("cp1252"))
        for name in ("Quay", "Pier"):
            assert "UTF-8" in server.post(ROUTE, **saving("Once", name=name))["problem"]
    assert [(f.name[:4], f.read_bytes()) for f in tmp_path.glob("*.md")] == [("Pier", edited)]


def test_no_record_makes_the_store_unreadable(tiny, tmp_path):
    with serving(tiny.path, "--stories", tmp_path) as server:
        server.post(ROUTE, **saving("Once"))
        forged = {"type": "story", "id": "s:file", "story": "s:file", "name": "stories.sqlite"}
        assert_error(server.send(ROUTE, {"tab": "t", "records": [forged]}), 400, "wrong id")
        record = '{"type": "story", "id": "s", "story": "s", "size": 1e999}'
        assert server.send(ROUTE, data=f'{{"tab": "t", "records": [{record}]}}').ok
        assert server.post(ROUTE, tab="u")["before"][-2]["size"] is None


def test_stories_are_not_kept_with_the_config():
    folder = ServerOptions().stories_folder
    assert not folder.is_relative_to(config_folder())
