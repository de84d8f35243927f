"""Reading files as people save them, and writing them whole."""

import codecs
import io
import subprocess
import sys
import zipfile

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from entropy_sampler import PromptError
from entropy_sampler.console.conversation import load_conversation
from entropy_sampler.profiles import read_profile
from entropy_sampler.storage import write_atomically
from entropy_sampler.text.files import MAX_TEXT_BYTES, read_text
from entropy_sampler.text.prompt_files import Prompt, read_prompt_file

KILLED_WRITER = """
import os, pathlib, signal, sys
from entropy_sampler.storage import write_atomically
with write_atomically(pathlib.Path(sys.argv[1])) as file:
    file.write(b"half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def read(data):
    return read_text(io.BytesIO(data), "f")


def docx():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", "<w:t>Once</w:t>")
    return data.getvalue()


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_file_with_a_byte_order_mark_reads_as_its_clean_twin(encoding, newline):
    assert read(f"\ufeffCafé{newline}{newline}한{newline}".encode(encoding)) == "Café\n\n한\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
@example("the → door")
@example("…")
@example("")
@example('<meta charset="windows-1252"> café')
def test_unicode_is_never_taken_for_anything_else(encoding, text):
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize(
    "text",
    [
        "Café au lait",
        "“No.”\n“Yes—”\n“I’m not…”\n“A café…”",
        "Il était à côté, déjà âgé. « Où êtes-vous ? »",
        "Größe: 5 €. ¿Qué, señor?",
        "A plain line.\n" * 5000 + "It’s over.",
    ],
    ids=range(5),
)
def test_windows_1252_reads_as_utf_8_does_and_is_named(text, capsys):
    assert read(text.encode("cp1252")) == text
    assert "read as Windows-1252" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("Привет, как дела? Это длинный текст.".encode("cp1251"), "not in UTF-8.*Save it as"),
        ("これは日本語の文章です。".encode("shift_jis"), "not in UTF-8"),
        (("It’s a long way to the end of the road. " * 200).encode() + b"\xe9", "damaged"),
        (codecs.BOM_UTF8 + b"A caf\xe9 at dawn", "damaged"),
        ("Cafe".encode("utf-16-le"), "byte-order mark"),
        (codecs.BOM_UTF16_LE + b"a", "UTF-16"),
        (b"a" * (MAX_TEXT_BYTES + 1), "16 MiB"),
        (docx(), r"\.docx.*Save it as plain text"),
        (rb"{\rtf1\ansi Once upon a time}", "RTF.*Save it as plain text"),
        (b"%PDF-1.7\n", "PDF"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0", r"\.doc "),
    ],
    ids=range(11),
)
def test_a_file_that_cannot_be_read_says_why(data, message):
    with pytest.raises(PromptError, match=message):
        read(data)


@pytest.mark.parametrize("row", ["Total,", "TOTAL:,4", ",Grand Total", 'Sum,"1,234.5"'])
def test_a_row_of_totals_is_left_out_and_named(tmp_path, capsys, row):
    (path := tmp_path / "p.csv").write_text(f"prompt,answer\nTotal 2 and 2.,4\n{row}\n")
    assert read_prompt_file(path) == {2: Prompt("Total 2 and 2.", answers=("4",))}
    assert "line 3 is a row of totals" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["p.json", "p.jsonl", "p.txt"])
def test_prompts_may_be_a_json_list_as_pandas_writes_it(tmp_path, name):
    rows = '[\n {"prompt": "A", "answer": NaN, "raw": NaN},\n {"prompt": "B", "answer": 4.0}\n]'
    (path := tmp_path / name).write_text(rows)
    assert [*read_prompt_file(path).values()] == [Prompt("A"), Prompt("B", answers=("4",))]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('["A", "B", {"kind": "poem"}]', "json, item 3: there is no `prompt`"),
        ('[\n"A",\n7]', "json, item 2 is not a text or an object"),
        ('"A"\n\n7', "json, line 3 is not a text or an object"),
        ('[\n"A"\n"B"]', "json is not JSON .*at line 3"),
    ],
)
def test_a_fault_is_placed_by_its_item_in_a_list_and_else_by_its_line(tmp_path, text, cause):
    (path := tmp_path / "p.json").write_text(text)
    with pytest.raises(PromptError, match=cause):
        read_prompt_file(path)


def test_a_conversation_and_a_profile_may_be_pasted_with_their_fence(tmp_path):
    (path := tmp_path / "f").write_text('```json\n[{"role": "user", "content": "Hi"}]\n```\n')
    assert load_conversation(path).messages() == [{"role": "user", "content": "Hi"}]
    path.write_text('```toml\nwords = ["glow"]\n```\n')
    assert read_profile(path).words == ("glow",)


@pytest.mark.parametrize("reader", [load_conversation, read_prompt_file])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[\n"A",\n]', "comma before .*line [23]"),
        ("// Mine\n[]", "no comments"),
        ("[“A”]", "straight double quotes"),
        ('[\xa0"A"]', "no-break space has to be a plain space, at column 2"),
    ],
)
def test_a_slip_in_json_is_named(tmp_path, reader, text, cause):
    (path := tmp_path / "f.json").write_text(text, "utf-8")
    with pytest.raises(PromptError, match=cause):
        reader(path)


def test_the_next_write_clears_what_a_killed_one_left(tmp_path):
    path, bystander = tmp_path / "story [1].json", tmp_path / ".story [1].json.1"
    for each in (path, bystander):
        each.write_bytes(b"old")
    subprocess.run([sys.executable, "-c", KILLED_WRITER, path], check=False)
    assert (path.read_bytes(), len([*tmp_path.iterdir()])) == (b"old", 3)
    with write_atomically(path) as file:
        file.write(b"new")
    assert (path.read_bytes(), {*tmp_path.iterdir()}) == (b"new", {path, bystander})


def test_a_write_that_is_under_way_is_left_alone(tmp_path):
    with write_atomically(path := tmp_path / "f") as slow:
        slow.write(b"slow")
        with write_atomically(path) as quick:
            quick.write(b"quick")
        assert path.read_bytes() == b"quick"
    assert (path.read_bytes(), [*tmp_path.iterdir()]) == (b"slow", [path])
