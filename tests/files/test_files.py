"""Reading files as people save them, and writing them whole."""

import codecs
import io
import json
import subprocess
import sys
import zipfile

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from entropy_sampler import PromptError, StorageError
from entropy_sampler.config.profiles import read_profile
from entropy_sampler.console.conversation import Conversation, load_conversation
from entropy_sampler.files.prompts import Prompt, read_prompt_file
from entropy_sampler.files.reading import MAX_TEXT_BYTES, read_text
from entropy_sampler.files.writing import write_atomically
from entropy_sampler.tuning.texts import holds_answer

KILLED_WRITER = """
import os, pathlib, sys
from entropy_sampler.files.writing import write_atomically
with write_atomically(pathlib.Path(sys.argv[1])) as file:
    file.write(b"half")
    os._exit(9)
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
    ("text", "encoding", "place"),
    [
        ("Café au lait", "cp1252", "line 1, after 'Caf'"),
        ("A plain line.\n" * 5000 + "It’s over.", "cp1252", "line 5001, after 'It'"),
        ("Zażółć gęślą jaźń.", "cp1250", "line 1, after 'Za'"),
        ("Ano.\nŘekl, že přijde.", "cp1250", "the start of line 2"),
    ],
    ids=range(4),
)
def test_an_older_encoding_is_named_and_not_guessed(text, encoding, place):
    with pytest.raises(PromptError, match=f"not valid UTF-8 at {place}.*older encoding.*as UTF-8"):
        read(text.encode(encoding))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("Привет, как дела? Это длинный текст.".encode("cp1251"), "not valid UTF-8.*Save it as"),
        ("これは日本語の文章です。".encode("shift_jis"), "not valid UTF-8"),
        (("It’s a long way to the end of the road. " * 200).encode() + b"\xe9", "cut off"),
        ("Un café, déjà passé".encode()[:-1], "after 'Un café, déjà pass'.*cut off"),
        (codecs.BOM_UTF8 + b"A caf\xe9 at dawn", "damaged"),
        (b"\x7fELF\2\1\1\0\0\0", "NUL bytes"),
        (codecs.BOM_UTF16_LE + b"a", "UTF-16"),
        (b"a" * (MAX_TEXT_BYTES + 1), "16 MiB"),
        (docx(), r"\.docx.*Save it as plain text"),
        (rb"{\rtf1\ansi Once upon a time}", "RTF.*Save it as plain text"),
        (b"%PDF-1.7\n", "PDF"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0", r"\.doc "),
    ],
    ids=range(12),
)
def test_a_file_that_cannot_be_read_says_why(data, message):
    with pytest.raises(PromptError, match=message):
        read(data)


def prompts_in(path, text):
    path.write_text(text, "utf-8")
    return list(read_prompt_file(path).values())


@pytest.mark.parametrize(("cell", "is_named"), [("TOTAL:", True), ("Sum 17 + 25", False)])
def test_a_row_that_may_be_a_total_is_kept(tmp_path, capsys, cell, is_named):
    prompts = prompts_in(tmp_path / "p.csv", f"prompt,answer\nAdd 2 and 2.,4\n{cell},42\n")
    assert prompts[1] == Prompt(cell, answers=("42",))
    assert ("line 3 is read as a prompt" in capsys.readouterr().err) == is_named


@pytest.mark.parametrize(
    ("written", "cell"),
    [
        *([text] * 2 for text in ('"Who is there?" she asked.', '"Run, she said.', '"No."')),
        ('"""Who?"" she asked."', '"Who?" she asked.'),
        ('"Two\nlines"', "Two\nlines"),
    ],
)
def test_a_cell_between_tabs_is_read_as_typed(tmp_path, written, cell):
    prompts = prompts_in(tmp_path / "p.tsv", f'prompt\tkind\n{written}\ta\nSay "hi" now\tb\n')
    assert prompts == [Prompt(cell, "a"), Prompt('Say "hi" now', "b")]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.tsv", 'prompt\tkind\n"Run\ta\nStop"\tb\n', "line 2 .*quote is never closed"),
        ("p.csv", 'prompt,kind\n"Who?" she asked.,a\n', "line 2 .*text follows it"),
        ("p.txt", '["A story.", "A poem."]', "holds JSON"),
        ("p.txt", '[\n "A story.",\n "A poem."\n]\n', "holds JSON"),
        ("p.txt", "prompt,kind\nA story.,tale\n", "line 1 is the header of a table"),
        ("p.txt", "Mine\nid;Prompt\n1;A story.\n", "line 2 is the header of a table"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, text, cause):
    with pytest.raises(PromptError, match=cause):
        prompts_in(tmp_path / name, text)


def test_a_plain_list_may_start_like_a_table_or_json(tmp_path):
    lines = ["[Scene] A door opens.", "Text, then silence.", "A question, [whispered]"]
    assert prompts_in(tmp_path / "p.txt", "\n".join(lines)) == [*map(Prompt, lines)]


def test_numbers_as_spreadsheets_write_them(tmp_path, capsys):
    prompts = prompts_in(tmp_path / "p.csv", "prompt;raw;answer\nA;1.0;\nB;0,0;1.200\n")
    assert [prompt.raw for prompt in prompts] == [True, False]
    assert "line 3: 1.200 is ambiguous" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [("2,5", "2.5 2,50", "25 2 12,5"), ("1 200", "1200 1,200 1\u202f200", "200 1.2 11,200")],
)
def test_an_answer_is_matched_by_its_value(answer, right, wrong):
    assert all(holds_answer(f"It is {number}.", [answer]) for number in right.split(" "))
    assert not any(holds_answer(f"It is {number}.", [answer]) for number in wrong.split(" "))


def test_a_conversation_as_openais_clients_save_it(tmp_path):
    parts = [{"type": "text", "text": "Hi "}, {"type": "text", "text": "you"}]
    saved = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    (path := tmp_path / "c.json").write_text(json.dumps(saved))
    assert load_conversation(path).messages() == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi you"},
    ]


@pytest.mark.parametrize(
    "text", ["1. deep breath\n2. glow", "deep breath,12\nglow,3", '["deep breath", "glow"]']
)
def test_a_profile_is_read_as_a_ban_list_is(tmp_path, text):
    (path := tmp_path / "p.txt").write_text(text)
    assert read_profile(path).phrases == ("deep breath", "glow")


@pytest.mark.parametrize(("old", "new"), [(5000, 10), (10, 5000)])
def test_a_full_disk_leaves_no_partial_file_and_names_the_file(tmp_path, old, new):
    resource = pytest.importorskip("resource")
    path = tmp_path / "talk.json"
    Conversation(None, [[{"role": "user", "content": "a" * old}]]).save(path)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(StorageError, match=r"talk\.json"):
            Conversation(None, [[{"role": "user", "content": "b" * new}]]).save_over(path, [])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ([*tmp_path.iterdir()], path.read_bytes()) == ([path], before)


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
    # It leaves a temporary file and that file's lock.
    assert (path.read_bytes(), len([*tmp_path.iterdir()])) == (b"old", 4)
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


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("p.csv", 'prompt,kind\n"Hello, there" ,x\n', ["Hello, there"]),
        ("p.csv", 'prompt\n"Two\nlines" \nOne\n', ["Two\nlines", "One"]),
        ("p.txt", "Go on\nTranslate this, text\n", ["Go on", "Translate this, text"]),
        ("p.txt", '["Hello," she said.]\n[Go on]\n', ['["Hello," she said.]', "[Go on]"]),
    ],
)
def test_what_only_looks_faulty_is_read(tmp_path, name, text, prompts):
    (tmp_path / name).write_text(text)
    assert [each.text for each in read_prompt_file(tmp_path / name).values()] == prompts


@pytest.mark.parametrize(
    ("text", "cause"), [("id,instruction\n1,Go on\n", "header"), ("['a b','c d']", "holds JSON")]
)
def test_a_table_or_a_list_is_not_read_as_lines(tmp_path, text, cause):
    (tmp_path / "p.txt").write_text(text)
    with pytest.raises(PromptError, match=cause):
        read_prompt_file(tmp_path / "p.txt")


@pytest.mark.parametrize("row", ["Total: 12,", "Total 12,"])
def test_a_total_with_its_figure_is_named(tmp_path, capsys, row):
    (tmp_path / "p.csv").write_text(f"prompt,kind\nGo on,a\n{row}\n")
    read_prompt_file(tmp_path / "p.csv")
    assert "If it is a total" in capsys.readouterr().err


def test_a_power_is_not_a_number_of_two_digits():
    assert not holds_answer("It is 2⁵.", ["25"])
