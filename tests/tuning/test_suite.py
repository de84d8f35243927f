"""The writing suite, the novels that it reads, and the files for a paper."""

import csv
import json
from collections import Counter

import pytest
from support.driving import assert_refused, cli

from entropy_sampler import PromptError
from entropy_sampler.files.word import write_docx
from entropy_sampler.tuning.books import passages
from entropy_sampler.tuning.suite import JOBS, suite_prompts

PARAGRAPHS = [f"P{number} " + "é b " * 10 + "end." for number in range(300)]
BOOK = "\n\n".join(PARAGRAPHS)
XHTML = '<html xmlns="http://www.w3.org/1999/xhtml"><body><section>{}</section></body></html>'
TITLE = "<hgroup><p>A title</p></hgroup>"
GUTENBERG = "Licence\n\n*** START OF THE EBOOK ***\n\n{}\n\n*** END OF THE EBOOK ***\n\nLicence"


def shelf(folder, name="novel.txt", data=None):
    (folder / "books" / name).parent.mkdir(parents=True)
    (folder / "books" / name).write_bytes(data or BOOK.encode())
    return folder / "books"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("NOVEL.TXT", BOOK.replace("\n", "\r\n").encode("utf-8-sig")),
        ("novel.md", BOOK.replace("\n\n", "\n").encode("utf-16")),
        ("novel.docx", write_docx(BOOK)),
        ("pg1.txt", GUTENBERG.format(BOOK.replace(" end", "\nend")).encode()),
        (
            "a_b/src/epub/text/chapter-1.xhtml",
            XHTML.format(TITLE + "".join(f"<p><i>\u2060{p}</i></p>" for p in PARAGRAPHS)).encode(),
        ),
    ],
    ids=["crlf", "lines", "word", "gutenberg", "standard ebooks"],
)
def test_every_form_of_a_novel_gives_the_same_passages(tmp_path, name, data):
    clean = passages(shelf(tmp_path / "clean"), [300, 1500])
    assert passages(shelf(tmp_path, name, data), [300, 1500]) == clean
    assert all(passage in BOOK for passage in clean)
    assert [len(passage.split()) for passage in clean] == [308, 1518]


def test_a_novel_s_hidden_files_are_not_read(tmp_path):
    books = shelf(tmp_path / ".shelf", "novel/1.txt")
    clean = passages(books, [300, 1500])
    (books / "novel/._1.txt").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X\xff")
    (books / "novel/.trash").mkdir()
    (books / "novel/.trash/2.md").write_text(BOOK.upper(), "utf-8")
    (books / "novel/notes.md").mkdir()
    assert passages(books, [300, 1500]) == clean


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("novel.epub", b"PK", "holds no novel"),
        ("short.txt", b"a\n\nb\n\nc\n\nd\n\ne", "too few passages"),
        ("a/chapter-1.xhtml", b"<p>", "not valid XHTML"),
    ],
)
def test_a_folder_that_gives_no_passages_says_why(tmp_path, name, data, cause):
    with pytest.raises(PromptError, match=cause):
        passages(shelf(tmp_path, name, data), [300])


def test_the_suite_has_its_four_jobs(tmp_path):
    prompts = suite_prompts(list(JOBS), 0, shelf(tmp_path))
    assert Counter(p.kind for p in set(prompts)) == dict(zip(JOBS, (40, 40, 40, 16), strict=True))
    roles = {tuple(m["role"] for m in p.messages) for p in prompts if p.kind == "role-play"}
    assert roles == {("system", "user", "assistant", "user")}


def test_a_run_resumes_without_its_books_and_reports_each_job(tiny, tmp_path, make_tiny):
    books, run = shelf(tmp_path), tmp_path / "run"
    model = make_tiny(max_position_embeddings=4096)
    command = ["tune", "-m", model, "--out", run, "--rivals", "none", "--seeds", 1, "-n", 20]
    command += ["--grid", "style=50% plain_", "--suite-size", 2, "--suite", "continue,role-play"]
    assert_refused(cli(*command), "needs --books")
    assert cli(*command, "--books", books).returncode == 0
    assert "8 stored" in cli(*command, "--ballots", "all").stderr
    assert_refused(cli(*command, "--suite", "story"), "other prompts")

    with (run / "ballots-all.csv").open(encoding="utf-8-sig", newline="") as file:
        ballots = list(csv.DictReader(file))
    assert sum("assistant: " in ballot["prompt"] for ballot in ballots) == 2
    (tmp_path / "v.csv").write_text("id,better\n" + "".join(f"{b['id']},tie\n" for b in ballots))
    outcome = cli("tune", "--out", run, "--report-only", "--verdicts", tmp_path / "v.csv", "--json")
    (by_kind,) = (each["by_kind"] for each in json.loads(outcome.stdout)["preferences"])
    assert {kind: each["pairs"] for kind, each in by_kind.items()} == {
        "continue": 2,
        "role-play": 2,
    }
    assert r"2 & look-ahead & style=50\% plain\_ & " in (run / "table.tex").read_text()
    assert r"| 2 | look-ahead | style=50% plain\_ | " in (run / "table.md").read_text()
    assert (run / "figure.pdf").read_bytes().startswith(b"%PDF")
