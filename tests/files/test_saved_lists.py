"""Lists and tables that were edited, joined or exported before they reached us."""

import json

import pytest

from entropy_sampler import PromptError, SettingsError
from entropy_sampler.files.phrase_lists import parse_phrase_list, phrase_warnings
from entropy_sampler.files.prompts import Prompt, read_prompt_file

PHRASES = ["a testament to", "little did"]


@pytest.mark.parametrize("comment", ["// Mine", "# Mine"])
def test_comments_around_a_bracketed_list_are_not_phrases(comment):
    text = f'{comment}\n[\n"a testament to",\n{comment}\n"little did"\n]\n{comment}'
    assert parse_phrase_list(text, "list").phrases == PHRASES


@pytest.mark.parametrize("value", [[[p, 0.5] for p in PHRASES], {"banned_strings": PHRASES}])
def test_nested_json_with_a_slip_is_not_read_as_lines(value):
    text = json.dumps(value, indent=2)
    with pytest.raises(SettingsError, match=r"list is not valid JSON.*no comma before"):
        parse_phrase_list(f"{text[:-2]},{text[-2:]}", "list")
    with pytest.raises(SettingsError, match="no comments, at line 1"):
        parse_phrase_list(f"// Mine\n{text}", "list")


@pytest.mark.parametrize("heading", ["phrase", "Word", "BANNED_STRINGS"])
def test_a_first_phrase_that_may_be_a_heading_is_named(heading):
    (warning,) = phrase_warnings([heading, *PHRASES], "list")
    assert "If it is a heading" in warning
    assert not list(phrase_warnings([*PHRASES, heading], "list"))


@pytest.mark.parametrize("table", ["prompt,kind\n{},\n", '\ufeff"prompt","kind"\n"{}",""\n'])
def test_joined_tables_repeat_their_header(tmp_path, table):
    (path := tmp_path / "p.csv").write_text(table.format("A") + table.format("B"), "utf-8")
    assert list(read_prompt_file(path).values()) == [Prompt("A"), Prompt("B")]


@pytest.mark.parametrize("header", ["prompt,Prompt", "text,question"])
def test_two_columns_for_one_thing_are_refused(tmp_path, header):
    (path := tmp_path / "p.csv").write_text(f"{header}\nA,B\n")
    with pytest.raises(PromptError, match="line 1 has two columns that could be `prompt`"):
        read_prompt_file(path)
    path.write_text("text,prompt,question\nA,B,C\n")
    assert list(read_prompt_file(path).values()) == [Prompt("B")]


@pytest.mark.parametrize("row", ['"{}","3"', '"{}";"0.5"', "{} ,3", "{},3,", "{};3;;"])
def test_a_weight_is_never_a_phrase_or_a_part_of_one(row):
    assert parse_phrase_list("\n".join(map(row.format, PHRASES)), "list").phrases == PHRASES


def test_a_lone_comma_is_an_empty_row_only_in_a_table():
    assert parse_phrase_list("a testament to,3\n,\nlittle did,4", "list").phrases == PHRASES
    assert parse_phrase_list("a testament to\n,\n;", "list").phrases == [PHRASES[0], ",", ";"]


def test_a_comment_among_plain_lines_is_named():
    (warning,) = phrase_warnings(["# My list", *PHRASES, "###"], "list")
    assert "'# My list' looks like a comment" in warning


@pytest.mark.parametrize(("name", "line"), [("p.txt", "{}"), ("p.jsonl", '{{"prompt": "{}"}}')])
def test_joined_files_lose_each_byte_order_mark(tmp_path, name, line):
    parts = (f"{line.format(text)}\r\n".encode("utf-8-sig") for text in "AB")
    (path := tmp_path / name).write_bytes(b"".join(parts))
    assert list(read_prompt_file(path).values()) == [Prompt("A"), Prompt("B")]


def test_a_last_phrase_that_may_be_a_total_is_named():
    (warning,) = phrase_warnings([*PHRASES, "Total"], "list")
    assert "If it is a total" in warning
