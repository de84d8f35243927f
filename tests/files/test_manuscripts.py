"""A writer's files: folders of chapters, .docx, lorebooks and character cards."""

import base64
import io
import json
import os
import zlib

import docx
import pytest
from docx.enum.style import WD_STYLE_TYPE
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from support.driving import assert_refused, cli

from entropy_sampler import PromptError, StorageError
from entropy_sampler.files.lorebooks import notes_from
from entropy_sampler.files.manuscripts import Appender, chapter_names, read_manuscript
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


@pytest.mark.parametrize(
    "names",
    [
        ["Chapter1.txt", "chapter 2.txt", "Ch_3.md", "chapter-10.txt"],
        ["The storm 1.txt", "Arrival 2.txt", "2b.txt", "3rd day.txt", "Epilogue.txt"],
        ["Part Two/3.txt", "Part Two/4.txt", "Part Three/5.txt"],
        ["Draft 2/Part 1/1.txt", "Draft 2/Part 1/2.txt", "Draft 2/Part 2/1.txt"],
        ["Chapter 2/text.md", "Chapter 10/text.md"],
        ["Book 1/1.txt", "Book 1/Epilogue.txt", "Book 2/Prologue.txt", "Book 2/1.txt"],
        ["Prologue/1.txt", "Prologue/2.txt", "Part 1/1.txt", "Epilogue/1.txt"],
    ],
)
def test_only_the_numbers_order_the_chapters(names):
    assert chapter_names(reversed(names), "book") == names


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["1.txt", "1.docx"], "1.docx and 1.txt.*same place"),
        (["Chapter 3.txt", "Chapter 03 - Copy.txt"], "same place"),
        (["Chapter 1.txt", "Chapter 2.txt", "Interlude 1.txt"], "same place"),
        (["Part One/1.txt", "Part Two/1.txt"], "same place"),
        (["Draft 2/1.txt", "Draft 2/notes.txt"], "notes.txt, whose name does not say"),
        (["Part 1/1.txt", "Part 1/notes.txt", "Part 2/1.txt"], "notes.txt, whose name"),
    ],
)
def test_an_order_that_the_names_leave_open_is_not_guessed(names, cause):
    with pytest.raises(PromptError, match=cause):
        chapter_names(names, "book")


def test_markdown_comes_back_from_a_docx():
    text = "# One\n\nShe *ran*, **fast**, ***home*** & <b>.\n\n* * *\n\n## Two\n\n2 * 3 * 4"
    assert read_docx(write_docx(f"{text}\x01"), "") == text


def text_of(document):
    document.save(data := io.BytesIO())
    return read_docx(data.getvalue(), "")


def runs_of(markdown):
    (paragraph,) = docx.Document(io.BytesIO(write_docx(markdown))).paragraphs
    return [(run.text, "i" * bool(run.italic) + "b" * bool(run.bold)) for run in paragraph.runs]


@pytest.mark.parametrize(
    ("markdown", "runs"),
    [
        ("_No_, __no__", [("No", "i"), (", ", ""), ("no", "b")]),
        ("*a **b** c*", [("a ", "i"), ("b", "ib"), (" c", "i")]),
        ("**a _b_**", [("a ", "b"), ("b", "ib")]),
        (r"\*sigh\*", [("*sigh*", "")]),
        *((text, [(text, "")]) for text in ("a_b_c, Mr ____", "\t1. [a](b) `c` &amp;")),
    ],
)
def test_emphasis_is_exported_as_markdown_defines_it(markdown, runs):
    assert runs_of(markdown) == runs


@pytest.mark.parametrize(
    ("parts", "markdown"),
    [
        (["", "Wait—", "he said"], "*Wait*—he said"),
        (["彼は", "「はい」", "と"], "彼は「*はい*」と"),
        (["So", ",", "no"], "So,no"),
        (["So ", " “no,”\nshe ", "said"], "So  *“no,”*\n*she* said"),
    ],
)
def test_italics_beside_punctuation_stay_valid_markdown(parts, markdown):
    paragraph = (document := docx.Document()).add_paragraph()
    for number, part in enumerate(parts):
        paragraph.add_run(part).italic = number == 1
    assert text_of(document) == markdown


@pytest.mark.parametrize("layout", ["#ABC.DE", "..#..ABC...DE..", "#.A.B.C..D.E."])
def test_a_wider_gap_than_usual_is_a_scene_break(layout):
    document = docx.Document()
    for mark in layout:
        document.add_heading("One") if mark == "#" else document.add_paragraph(mark.strip("."))
    text = "# One\n\nA\n\nB\n\nC\n\n\nD\n\nE"
    assert text_of(document) == read_docx(write_docx(f"\n\n\n{text}\n\n\n"), "") == text


def test_a_deleted_paragraph_break_joins_its_neighbours():
    document = docx.Document()
    deleted = f"<w:pPr {nsdecls('w')}><w:rPr><w:del/></w:rPr></w:pPr>"
    for text in ("A", "B", "", "She ", "ran.", "Last"):
        paragraph = document.add_paragraph(text)._p
        if text in ("", "She ", "Last"):
            paragraph.insert(0, parse_xml(deleted))
    assert text_of(document) == "A\n\nB\n\nShe ran.\n\nLast"


def test_styles_count_by_what_they_are_based_on():
    document = docx.Document()
    styles = document.styles
    styles.add_style("Chapter", WD_STYLE_TYPE.PARAGRAPH).base_style = styles["Heading 2"]
    thought = styles.add_style("Thought", WD_STYLE_TYPE.CHARACTER)
    thought.font.italic, thought.base_style = True, thought
    styles.add_style("Shout", WD_STYLE_TYPE.CHARACTER).base_style = styles["Strong"]
    document.add_paragraph("One", "Chapter")
    paragraph = document.add_paragraph()
    paragraph.add_run("No, ", "Thought")
    paragraph.add_run("not ", "Emphasis").italic = False
    paragraph.add_run("now", "Shout")
    assert text_of(document) == "## One\n\n*No,* not **now**"


def test_hidden_text_is_left_out():
    paragraph = (document := docx.Document()).add_paragraph("She")
    paragraph.add_run(" (fix this)").font.hidden = True
    paragraph.add_run(" ran.").font.hidden = False
    assert text_of(document) == "She ran."


def test_a_value_that_word_does_not_write_is_refused_as_damage():
    run = f"<w:r {nsdecls('w')}><w:rPr><w:i w:val='True'/></w:rPr><w:t>No</w:t></w:r>"
    (document := docx.Document()).add_paragraph()._p.append(parse_xml(run))
    with pytest.raises(PromptError, match="damaged"):
        text_of(document)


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
    assert cli(*command, "-f", tmp_path).stdout == f"aaa{os.linesep}"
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


@pytest.mark.parametrize("name", ["marta.json", "marta.txt"])
def test_a_card_may_be_pasted_with_its_fence(name):
    text = json.dumps(CARD)
    assert notes_from(f"```json\n{text}\n```\n".encode(), name) == notes_from(text.encode(), name)


def test_notes_may_be_pasted_with_their_fence():
    assert notes_from(b"```text\nKeys: Al\nHe swims.\n```\n", "a.txt").text == "Keys: Al\nHe swims."


def test_a_card_without_a_name_says_that_its_description_is_left_out():
    card = json.dumps(CARD["data"] | {"name": ""})
    assert "without a name" in notes_from(card.encode(), "a.json").warning


@pytest.mark.parametrize(
    "line", ["**Keys:** Al", "*Keys*: Al", "## Keys: Al", "- Keys: Al", "Keys : Al"]
)
def test_a_formatted_keys_line_is_named(line):
    assert line in notes_from(write_docx(f"{line}\nShe swims."), "notes.docx").warning
    assert not notes_from(b"Keys: Marta\nShe swims.", "notes.txt").warning


@pytest.mark.parametrize("start", [b"\xff\xd8\xff\xe0\0\x10JFIF", b"RIFF\n\x90\0\0WEBPVP8 "])
def test_a_card_that_a_site_converted_is_called_a_picture(start):
    with pytest.raises(PromptError, match=r"is a picture.*as PNG or JSON"):
        notes_from(start, "marta.png")
