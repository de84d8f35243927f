"""Prompt files and grids."""

import re
from collections import Counter

import pytest

from entropy_sampler.config.settings import Settings
from entropy_sampler.errors import PromptError, SettingsError
from entropy_sampler.files.prompts import Prompt
from entropy_sampler.tuning import grid
from entropy_sampler.tuning.prompts import BUILT_IN_PROMPTS, read_prompts, split_halves

CLEAN = [
    Prompt("A café, at dawn.", "story"),
    Prompt("She said", raw=True),
    Prompt("2 + 2?", answers=("4", "four")),
]
CSV = 'prompt,kind,raw,answer\n"A café, at dawn.",story,,\nShe said,,true,\n2 + 2?,,,4|four\n'
SEMICOLONS = "Prompt; KIND;Raw;Answer\nA café, at dawn.;Story;no;\nShe said;;YES\n2 + 2?;;;4|four"
JSONL = (
    '{"prompt": "A café, at dawn.", "kind": "story", "id": 7}\n'
    '{"Prompt": "She said", "raw": true, "answer": null}\n\n'
    '{"prompt": "2 + 2?", "answer": [4, "four"]}'
)


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(tmp_path / name, **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", CSV),
        ("p.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("p.csv", "\nMy prompts,,,\n,,,\n" + CSV + ",,,\n\n"),
        ("p.csv", "Prompts\n" + CSV),
        ("p.csv", "sep=;\n" + SEMICOLONS),
        ("p.tsv", SEMICOLONS.replace(";", "\t").encode("utf-16")),
        ("p.txt", SEMICOLONS.replace(";", "\t").encode("utf-16")),
        ("p.csv", f"```csv\n{CSV}```\n"),
        ("p.jsonl", JSONL),
        ("p.txt", JSONL.encode("utf-8-sig")),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_prompts(tmp_path, name, content):
    assert read(tmp_path, name, content) == CLEAN


def test_text_has_a_prompt_to_a_line_and_one_column_needs_no_quotes(tmp_path):
    expected = [Prompt("One,two, 1,000.", raw=True), Prompt('"Three," he said', raw=True)]
    assert read(tmp_path, "p.txt", ' One,two, 1,000. \n\n"Three," he said\n', raw=True) == expected
    table = 'prompt\nOne,two, 1,000.\n"""Three,"" he said"\n'
    assert read(tmp_path, "p.csv", table, raw=True) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.txt", "\n", "holds no prompts"),
        ("p.txt", "Only one.", "at least two prompts"),
        ("p.txt", "A\nB\nA", "line 3: it repeats line 1"),
        ("p.json", '["A", "B", "A"]', "item 3: it repeats item 1"),
        ("p.txt", "\n".join(map(str, range(10_001))), "limit of 10,000"),
        ("p.csv", "A story.\nA poem.\n", "column named `prompt`"),
        ("p.csv", "input,topic\nWhy?,question\nA,poem\nB,tale", "column named `prompt`"),
        ("p.csv", "prompt,kind\nA,tale\nA,poem", "line 3: it repeats line 2"),
        ("p.csv", "prompt,kind\nOne, two,story\n", "line 2 is not valid CSV: it has more cells"),
        ("p.csv", 'prompt,kind\n"Open,story\nB,poem\n', "not valid CSV"),
        ("p.csv", "prompt,kind\n,story\n", "line 2: there is no `prompt`"),
        ("p.csv", "prompt,raw\nA,maybe\n", "`raw` must be true or false, not 'maybe'"),
        ("p.jsonl", '{"prompt": "A"}\n{"prompt": }', "line 2 is not JSON"),
        ("p.jsonl", "[" * 100_000, "line 1 is not JSON"),
        ("p.jsonl", '{"prompt": 3}', "not text"),
        ("p.jsonl", '{"prompt": "\\ud800"}', "not valid Unicode"),
        ("p.jsonl", '{"prompt": "A", "answer": [[1]]}', "`answer` must be"),
    ],
    ids=lambda value: value[:20],
)
def test_a_faulty_file_is_refused_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(PromptError, match=re.escape(cause)):
        read(tmp_path, name, content)


def test_the_halves_of_our_prompts_hold_the_same_kinds():
    prompts = read_prompts(BUILT_IN_PROMPTS)
    halves = split_halves(prompts)
    assert sorted(halves[0] + halves[1]) == [i for i, p in enumerate(prompts) if not p.answers]
    for half in halves:
        kinds = Counter(prompts[index].kind for index in half)
        assert kinds == {"story": 5, "poem": 5, "dialogue": 5, "continuation": 5}


def plan(*grids, base=None):
    return grid.plan_configurations(base or Settings(), grid.parse_axes(grids), list(grid.RIVALS))


def test_every_rival_gets_as_many_different_configurations_and_a_wider_grid_keeps_them():
    narrow, wide = plan("alpha=0,1", "top-k=5,9"), plan("alpha=0,0.5,1", "top_k=5,9,20")
    sizes = Counter(each.family for each in wide)
    assert sizes == {"reference": 1, "look-ahead": 9} | dict.fromkeys(grid.RIVALS, 9)
    assert len({repr(each.settings) for each in wide}) == len(wide)
    assert all(each in wide for each in narrow)
    assert [each.settings.looks_ahead for each in wide] == [c.family == "look-ahead" for c in wide]


def test_rivals_share_the_penalties_and_the_length_but_not_the_filters():
    base = Settings(repeat_penalty=1.2, max_tokens=7, typical_p=0.5)
    rival = plan("alpha=0", base=base)[2].settings
    assert (rival.repeat_penalty, rival.max_tokens, rival.typical_p) == (1.2, 7, 1)


def test_a_penalty_in_the_grid_is_swept_for_the_rivals_too():
    rivals = [each for each in plan("repeat_penalty=1,1.5") if each.family == "min-p"]
    assert [each.settings.repeat_penalty for each in rivals] == [1, 1.5]
    assert rivals[1].label.endswith("repeat_penalty=1.5")


def test_a_preset_of_the_users_does_not_replace_a_rival(tmp_path, monkeypatch):
    expected = plan("alpha=0")
    monkeypatch.setenv("ENTROPY_SAMPLER_CONFIG", str(tmp_path))
    (tmp_path / "presets").mkdir()
    for name in ("plain", "min-p"):
        (tmp_path / f"presets/{name}.toml").write_text("top_k = 3")
    assert plan("alpha=0") == expected


def test_a_grid_takes_presets_switches_and_lists():
    grids = ["preset=article,wave", "go_back=true,1", 'stop=[["a,b"], "c"]', "alpha=.5,0.50"]
    ours = [each for each in plan(*grids) if each.family == "look-ahead"]
    assert [(c.settings.has_wave, c.settings.stop) for c in ours] == [
        (wave, stop) for wave in (False, True) for stop in (("a,b",), ("c",))
    ]
    assert ours[0].label == 'preset=article go_back=true stop=["a,b"] alpha=0.5'
    assert plan("preset=plain,xtc")[1].family == "grid"


@pytest.mark.parametrize(
    ("grids", "cause"),
    [
        (["alpha"], "NAME=A,B,C"),
        (["alfa=0"], "Did you mean alpha"),
        (["alpha=0,2"], "from -1 to 1"),
        (["alpha=[null]"], "null"),
        (["preset=nope"], "no preset 'nope'"),
        (["seed=1,2"], "--seeds"),
        (["alpha=0", "alpha=1"], "two grids"),
        (["stop=[a"], "not JSON"),
        ([f"{n}={list(range(2, 42))}" for n in ("top_k", "top_n_future")], "limit is 1,000"),
    ],
)
def test_a_faulty_grid_is_refused_with_the_cause(grids, cause):
    with pytest.raises(SettingsError, match=re.escape(cause)):
        grid.parse_axes(grids)
