"""A writer's files: folders of chapters, .docx, lorebooks and character cards."""

import base64
import io
import json
import zlib

import docx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from support.driving import assert_refused, cli

from entropy_sampler import PromptError, StorageError
from entropy_sampler.files.lorebooks import notes_from
from entropy_sampler.files.manuscripts import Appender, read_manuscript
from entropy_sampler.files.word import read_docx, write_docx
from entropy_sampler.text.notes import parse_notes

CARD = {
    "spec": "chara_card_v2",
    "data": {
        "name": "Marta Voss",
        "description": "{{char}} keeps the ferry.\r\nKeys: none",
        "character_book": {"entries": [{"keys": ["quay"], "content": "It is rotten."}]},
    },
}


def test_chapters_are_read_in_a_writers_order(tmp_path):
    files = {
        "Chapter 10.MD": b"Ten\n",
        "chapter 2.txt": "Één\r\n\r\n".encode("utf-16"),
        "chapter 2a.docx": write_docx("Two *and* more"),
        "chapter 3.txt": b"",
        "Prologue.txt": b"First",
        "~$apter 2a.docx": b"\0",
        ".hidden.txt": b"No",
        "cover.png": b"\0",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    assert read_manuscript(tmp_path) == "First\n\nÉén\n\nTwo *and* more\n\nTen\n"
    for name in ("Chapter Four.txt", "chapter 4.odt"):
        (tmp_path / name).touch()
        with pytest.raises(PromptError, match=name):
            read_manuscript(tmp_path)


def test_markdown_comes_back_from_a_docx():
    text = "# One\n\nShe *ran*, **fast**, ***home*** & <b>.\n\n* * *\n\n## Two\n\n2 * 3 * 4"
    assert read_docx(write_docx(f"{text}\x01"), "") == text


def test_tracked_changes_count_as_accepted():
    document = docx.Document()
    paragraph = document.add_paragraph("She ")._p
    for tag, inner in (("del", "<w:delText>walked</w:delText>"), ("ins", "<w:t>ran</w:t>")):
        paragraph.append(parse_xml(f"<w:{tag} {nsdecls('w')}><w:r>{inner}</w:r></w:{tag}>"))
    document.save(data := io.BytesIO())
    assert read_docx(data.getvalue(), "") == "She ran"
    with pytest.raises(PromptError, match="damaged"):
        read_docx(data.getvalue()[:-200], "a.docx")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("ending", "more", "joined"),
    [("", " ran.", " ran.\n"), ("\n", " ran.", " ran.\n"), ("\n\n", "A\nB", "\n\nA\nB\n")],
)
def test_appending_keeps_the_files_form(tmp_path, encoding, newline, ending, more, joined):
    def saved(text):
        return f"Één.\nShe{text}".replace("\n", newline).encode(encoding)

    (path := tmp_path / "a.txt").write_bytes(saved(ending))
    Appender(path).append(more)
    assert path.read_bytes() == saved(joined)


def test_appending_does_not_overwrite_an_edit(tmp_path):
    (path := tmp_path / "a.txt").write_text("She")
    appender = Appender(path)
    path.write_text("He")
    with pytest.raises(StorageError, match="changed"):
        appender.append(" ran.")
    assert path.read_text() == "He"


def test_generate_appends_to_the_last_chapter(tiny, tmp_path):
    (tmp_path / "1.txt").write_text("One.\n")
    (last := tmp_path / "2.txt").write_text("Two\n")
    command = ("generate", "-m", tiny.path, "--append", "-n", 3, "--logit-bias", "97=60")
    assert cli(*command, "-f", tmp_path).stdout == "aaa\n"
    assert (last.read_text(), (tmp_path / "1.txt").read_text()) == ("Twoaaa\n", "One.\n")
    assert_refused(cli(*command, "Hi"), "-f FILE")


def test_a_lorebook_becomes_notes_and_says_what_it_leaves_out():
    entries = [
        {"key": ["Ann", " the pilot"], "content": "Left-handed.", "keysecondary": ["x"]},
        {"key": [], "constant": True, "content": "It is 1920."},
        {"key": ["Bo"], "disable": True, "content": "A dog."},
        {"key": ["/d.g/i"], "content": "It barks."},
    ]
    book = json.dumps({"entries": dict(enumerate(entries))}).encode("utf-8-sig")
    text, warning = notes_from(book, "world.json")
    assert parse_notes(text) == [(("ann", "the pilot"), "Left-handed."), (("*",), "It is 1920.")]
    assert all(words in warning for words in ("secondary keys", "regular expressions"))


def test_a_card_is_read_from_json_or_from_its_picture():
    chunk = b"tEXtchara\0" + base64.b64encode(json.dumps(CARD).encode())
    png = (
        b"\x89PNG\r\n\x1a\n" + (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    )
    for data in (png, json.dumps(CARD).encode(), json.dumps(CARD["data"]).encode()):
        person, place = parse_notes(notes_from(data, "marta").text)
        assert person.keys == ("marta voss", "marta", "{{char}}")
        assert "Marta Voss keeps the ferry." in person.text
        assert place == (("quay",), "It is rotten.")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x89PNG\r\n\x1a\n", "no character card"),
        (b'{"entries": ', "not valid JSON"),
        (b'{"entries": [1]}', "not a lorebook"),
        (b"[]", "not a lorebook"),
        (b" ", "empty"),
    ],
)
def test_other_files_are_refused_as_notes(data, cause):
    with pytest.raises(PromptError, match=cause):
        notes_from(data, "a.json")
