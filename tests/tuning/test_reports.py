"""The files that a run leaves, with hostile text in every place that it can reach."""

import csv
import io
import json
import re
from dataclasses import replace

import pytest
from support.tuning import fill, words_with_variety

from entropy_sampler.config.presets import build_settings
from entropy_sampler.config.settings import Settings
from entropy_sampler.files.prompts import Prompt
from entropy_sampler.tuning.console import print_findings
from entropy_sampler.tuning.exports import as_csv
from entropy_sampler.tuning.reporting import report
from entropy_sampler.tuning.store import open_store

HOSTILE = ' =cmd()|"</p><script>document.title="owned"</script><img src=x>\x1b[2J{{7*7}}\né, '
GRID = 'alpha=-0.5,1 confidence_threshold=0.5,0.7,1 stop=["<b>\\u001b[red]"] logit_bias=[{"5":1}]'


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    def write(family, place, _):
        return HOSTILE + words_with_variety(9 + place + 9 * (family == "look-ahead")), -place / 40

    with open_store(tmp_path_factory.mktemp("run")) as store:
        prompts = [Prompt(f"{HOSTILE.strip()}{number}") for number in range(10)]
        fill(store, write, grid=GRID, prompts=prompts, seeds=2)
        return store.folder, report(store, 0.3, None)[0]


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_csv_and_the_json_agree_and_hold_no_formula(run):
    folder, _ = run
    rows, results = table(folder / "results.csv"), json.loads((folder / "results.json").read_text())
    assert results["version"] == 1
    assert [(row["configuration"], float(row["variety"])) for row in rows] == [
        (each["configuration"], each["reporting"]["variety"]["value"])
        for each in results["configurations"]
    ]
    assert float(rows[1]["alpha"]) == -0.5  # A number is no formula.
    samples = table(folder / "samples.csv")
    exact = [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]
    assert len(samples) == 13 * 10 * 2
    assert exact[0]["text"].startswith(HOSTILE)
    for column in ("text", "prompt"):
        assert [row[column] for row in samples] == [f"'{each[column]}" for each in exact]


def test_a_preset_gives_back_the_settings_whatever_lies_under_it(run):
    folder, findings = run
    assert findings.recommended.configuration.point["confidence_threshold"] == 1
    files = {"recommended.toml": findings.recommended, "best-min-p.toml": findings.best[2]}
    for name, row in files.items():
        loaded = build_settings(folder / name, {}, Settings(top_p=0.3, alpha=0.2, max_tokens=9))
        assert loaded == replace(row.configuration.settings, max_tokens=9)
    assert not (folder / "best-xtc.toml").exists()


def test_the_table_has_every_configuration_and_no_escape(run, capsys):
    print_findings(run[1], None)
    printed = capsys.readouterr().out
    assert printed.count("[red]") == 6 + 6 + 1  # Ours, the rival's, and the recommendation.
    assert "\x1b" not in printed
    assert "look-ahead against min-p: ahead." in printed


def test_the_page_stands_alone_and_keeps_text_as_text(run, browser):
    page, fetched, faults = browser.new_page(viewport={"width": 380, "height": 700}), [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("console", lambda message: faults.append(message.text))
    address = (run[0] / "report.html").as_uri()
    page.goto(address)
    assert [url for url in fetched if not url.startswith("data:")] == [address]
    assert faults == []
    assert page.locator("script, b, .samples img").count() == 0
    assert (
        page.locator(".samples p").first.text_content().startswith(HOSTILE.replace("\x1b", r"\x1b"))
    )
    assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 4
    assert page.locator(".maps table").first.locator("td").all_text_contents() == [
        f"{row.reporting['variety'].value:.3f}" for row in run[1].rows[1:7]
    ]
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_a_swept_preset_that_does_not_look_ahead_is_not_called_look_ahead(tmp_path, capsys):
    def write(family, place, _):
        return words_with_variety(30 if (family, place) == ("grid", 0) else 9), -1

    with open_store(tmp_path) as store:
        fill(store, write, grid="preset=xtc,default,min-p", rivals=())
        findings, *_ = report(store, 0.3, None)
    print_findings(findings, None)
    lines = [line.lstrip(" *+") for line in capsys.readouterr().out.splitlines()]
    names = [line.partition(" ")[0] for line in lines]
    assert names[names.index("reference") :][:7] == [
        *("reference", "preset=plain"),
        *("grid", "preset=xtc", "preset=min-p"),
        *("look-ahead", "preset=default"),
    ]
    assert lines[-1].startswith("Recommended: grid, preset=xtc.")
    assert findings.recommended.name == "grid (preset=xtc)"
    assert ": grid, preset=xtc" in (tmp_path / "recommended.toml").read_text()
    assert (tmp_path / "report.html").read_text().count(">grid</th>") == 2
    assert ">grid</text>" in (tmp_path / "frontier.svg").read_text()
    listed = json.loads((tmp_path / "results.json").read_text())["configurations"][1:]
    assert [(each["family"], each["looks_ahead"]) for each in listed] == [
        ("grid", False),
        ("look-ahead", True),
        ("grid", False),
    ]


def gaining(family, place, prompt):
    variety = 9 if family == "reference" else 12 + 4 * place + prompt % 2
    return words_with_variety(variety), -place / 20


def test_an_edited_preset_stays_and_an_outdated_one_goes(tmp_path):
    with open_store(tmp_path) as store:
        fill(store, gaining, rivals=("min-p", "xtc", "top-p"))
        report(store, 0.3, None)
        for name in ("recommended", "best-xtc"):
            (tmp_path / f"{name}.toml").write_text("alpha = 0.123")
        fill(store, gaining, rivals=("min-p",))
        presets = report(store, 0.07, None)[2]
    assert presets["recommended"].name == "recommended.1.toml"
    assert {path.stem: "0.123" in path.read_text() for path in tmp_path.glob("*.toml")} == {
        "recommended": True,
        "best-xtc": True,
        "recommended.1": False,
        "best-look-ahead": False,
        "best-min-p": False,
    }


def test_presets_that_a_run_did_not_record_are_replaced_unless_they_were_edited(tmp_path):
    with open_store(tmp_path) as store:
        fill(store, gaining, rivals=("min-p", "xtc", "top-p"))
        report(store, 0.3, None)
        store.set_fact("written presets", None)
        edits = {"best-xtc": "seed = 3\n", "best-top-p": "# Mine\n"}
        for path in tmp_path.glob("*.toml"):
            older = path.read_text().replace("\ndepth = 1\n", "\n")
            assert older != path.read_text()
            path.write_text(edits.get(path.stem, "") + older)
        presets = report(store, 0.3, None)[2]
    assert {name for name, path in presets.items() if path.stem != name} == set(edits)


@pytest.mark.parametrize("doubt", ["too few prompts", "no rival", "not clearly", "lost more"])
def test_nothing_is_recommended_without_evidence(tmp_path, doubt):
    def write(family, place, prompt):
        text, coherence = gaining(family, place, prompt)
        is_reported = prompt in store.halves()[1] and family != "reference"
        if doubt == "no rival" and family == "min-p":
            return text, coherence - 5
        if doubt == "not clearly" and is_reported:
            return words_with_variety(9), coherence
        return text, coherence - (doubt == "lost more" and is_reported)

    with open_store(tmp_path) as store:
        fill(store, write, prompts=8 if doubt == "too few prompts" else 10)
        findings, _, presets = report(store, 0.3, None)
    assert doubt in findings.doubt
    assert "recommended" not in presets
    assert json.loads((tmp_path / "results.json").read_text())["recommended"] is None
    assert "No recommendation" in (tmp_path / "report.html").read_text()


def test_alternating_genres_reach_both_halves_and_an_older_run_keeps_its_own(tmp_path):
    with open_store(tmp_path) as store:
        fill(store, gaining, prompts=20)
        assert [{index % 2 for index in half} for half in store.halves()] == [{0, 1}] * 2
        store.set_fact("halves", None)
        assert store.halves() == [[*range(0, 20, 2)], [*range(1, 20, 2)]]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_cell_is_a_formula_whatever_separator_is_expected(delimiter):
    texts = ["x;=2+2;", "a\t@b", "c\n=1+1", "d; -1+1", "Plain:\n- one, two"]
    written = "".join(as_csv({"n": "a", "text": text} for text in texts))
    rows = list(csv.reader(io.StringIO(written), delimiter=delimiter))
    assert not [cell for row in rows for cell in row if re.match(r"\s*([=@+]|-\S)", cell)]
    assert texts[-1] in written
