"""Blind ballots, and the measures that go with them."""

import csv
import json
from dataclasses import replace

import pytest
from support.driving import assert_refused, cli
from support.tuning import fill, findings_of, words_with_variety

from entropy_sampler.config.presets import build_settings
from entropy_sampler.text.profile import Profile
from entropy_sampler.tuning.ballots import read_verdicts
from entropy_sampler.tuning.plan import load_plan
from entropy_sampler.tuning.store import open_store


def write(family, place, prompt):
    return f"{family}{place} {words_with_variety(30 - 5 * place, prompt)}", -1.0


@pytest.fixture
def run(tmp_path):
    with open_store(tmp_path / "run") as store:
        fill(store, write, grid="alpha=0,1", seeds=2)
    return tmp_path / "run"


def tune(run, *arguments):
    return cli("tune", "--report-only", "--out", run, *arguments)


def ballots(run, half, *arguments):
    assert tune(run, "--ballots", half, *arguments).returncode == 0
    return [*map(json.loads, (run / f"ballots-{half}.jsonl").read_text().splitlines())]


def judged(ballot, liked):
    """This judge likes the texts that start with one of `liked`, and else the first."""
    is_b = ballot["text_b"].startswith(liked)
    return {
        "id": ballot["id"],
        "better": "AB"[is_b],
        "sense_a": 7 - 2 * is_b,
        "sense_b": 5 + 2 * is_b,
    }


def test_ballots_choose_on_one_half_and_report_on_the_other(run, tmp_path):
    choosing = ballots(run, "choosing")
    assert len(choosing) == 4 * 6 * 2
    assert set(choosing[0]) == {"id", "prompt", "text_a", "text_b", "better", "sense_a", "sense_b"}
    assert sum(ballot["text_a"].startswith("reference") for ballot in choosing) == 24
    assert len({ballot["prompt"] for ballot in choosing[:8]}) > 2

    lines = [json.dumps(judged(each, ("look-ahead1", "min-p1"))) for each in choosing]
    (first := tmp_path / "first.jsonl").write_text("\n".join(lines))
    reporting = ballots(run, "reporting", "--verdicts", first)
    assert not {b["prompt"] for b in reporting} & {b["prompt"] for b in choosing}
    writers = {ballot[side].split()[0] for ballot in reporting for side in ("text_a", "text_b")}
    assert writers == {"look-ahead1", "min-p1", "reference0"}
    assert build_settings(run / "preferred.toml", {}).alpha == 1
    assert str(run / "preferred.toml") in tune(run).stderr

    with (second := tmp_path / "second.csv").open("w", encoding="utf-16", newline="") as file:
        rows = [judged(ballot, "look-ahead").values() for ballot in reporting]
        csv.writer(file, delimiter=";").writerows(
            [["Mine"], ["ID", "Better", "Sense A", "sense_b"], *rows]
        )
    found = json.loads(tune(run, "--verdicts", second, "--json").stdout)["preferences"]
    shares = [(each["half"], each["preferred"]["value"]) for each in found]
    assert shares == [("choosing", s) for s in (0.5, 1, 0.5, 1)] + [("reporting", 1)] * 2
    assert found[-1]["sense_gap"] == {"value": 2, "low": 2, "high": 2}
    assert (found[-1]["pairs"], found[-1]["prompts"], found[-1]["judges"]) == (12, 6, ["second"])
    assert "in 100% (76% to 100%) of 12 pairs" in tune(run).stdout
    assert "Blind ballots on the reporting half" in (run / "report.html").read_text()


@pytest.mark.parametrize(("kind", "common"), [("all", "reference0"), ("first", "look-ahead0")])
def test_ballots_for_both_halves_are_counted_together(run, tmp_path, kind, common):
    written = ballots(run, kind)
    assert len(written) == 4 * 12 * 2
    assert all(common in (b["text_a"].split()[0], b["text_b"].split()[0]) for b in written)
    lines = [json.dumps(judged(ballot, "look-ahead0")) for ballot in written]
    (file := tmp_path / "judge.jsonl").write_text("\n".join(lines))
    found = json.loads(tune(run, "--verdicts", file, "--json").stdout)["preferences"]
    assert [(each["half"], each["pairs"]) for each in found] == [("both", 24)] * 4
    assert found[0]["preferred"]["value"] == 1
    assert not (run / "preferred.toml").exists()


def test_faulty_verdicts_are_refused_and_filled_in_ballots_are_not_overwritten(run, tmp_path):
    name, file = ballots(run, "choosing")[0]["id"], tmp_path / "v.csv"
    for rows, message in [
        ("b0,A,", "not the id of a ballot"),
        (f"{name},C,", "must be A, B or tie"),
        (f"{name},A,11", "from 1 to 10"),
        (f"{name},A,\n{name},B,", "another verdict"),
        (f"{name},,", "has no verdict"),
    ]:
        file.write_text(f"id,better,sense_a\n{rows}")
        assert_refused(tune(run, "--verdicts", file), message)
    (run / "ballots-choosing.csv").write_text(filled := f"id,better\n{name},tie")
    assert_refused(tune(run, "--ballots", "choosing"), "has verdicts in it")
    assert (run / "ballots-choosing.csv").read_text() == filled


@pytest.mark.parametrize("prompts", [8, 10])
def test_captions_speak_of_intervals_only_where_there_are_some(tmp_path, prompts):
    with open_store(tmp_path) as store:
        fill(store, write, prompts=prompts)
    shown = tune(tmp_path).stdout + (page := (tmp_path / "report.html").read_text())
    for claim in ("Intervals are 95%", "Crosses are", "for its interval"):
        assert (claim in shown) == (prompts == 10)
    assert ("There are no intervals" in shown) == (prompts == 8)
    assert "Tell story 0." in page.partition("The half that decided")[2]


@pytest.mark.parametrize("is_avoided", [False, True])
def test_slop_is_not_scored_by_the_list_that_was_avoided(tmp_path, is_avoided):
    text = "A deep breath, a story. " + "Then the same six words again. " * 6
    with open_store(tmp_path) as store:
        fill(store, lambda *_: (text, -1), grid="profile_strength=0,1", rivals=(), seeds=2)
        listed = Profile(words=("story", "sam"), phrases=("deep breath",))
        replace(load_plan(store), slop_list=listed, is_slop_list_avoided=is_avoided).save(store)
        _, without, avoiding = (row.choosing for row in findings_of(store).rows)
    assert (without["slop"], without["long_loops"], without["sameness"]) == (1000 / 41, 1, 1)
    assert avoiding["slop"] == (None if is_avoided else 1000 / 41)


def test_files_of_one_name_are_two_judges_and_a_moved_file_is_one(run, tmp_path):
    names = [ballot["id"] for ballot in ballots(run, "choosing")]

    def read(folder, better):
        (path := tmp_path / folder / "verdicts.csv").parent.mkdir(exist_ok=True)
        path.write_text("id,better,sense_a\n" + "".join(f"{n},{better},n/a\n" for n in names))
        with open_store(run) as store:
            read_verdicts(store, path)
            return {j: json.loads(store.verdicts(j)[names[0]])[0] for j in store.judges()}

    read("ann", "A")
    assert read("bo", "A") == {"ballots:verdicts": 1, "ballots:bo/verdicts": 1}
    assert read("bo", "B") == {"ballots:verdicts": 1, "ballots:bo/verdicts": 0}
    (tmp_path / "ann").rename(tmp_path / "moved")
    assert len(read("moved", "A")) == 2


def test_ballots_larger_than_a_prompt_file_may_be_are_read(run):
    name = ballots(run, "choosing")[0]["id"]
    row = json.dumps({"id": name, "text_a": "a" * (1 << 20), "better": "B"})
    (path := run / "large.jsonl").write_text(f"{row}\n" * 21)
    with open_store(run) as store:
        assert read_verdicts(store, path) == 1


def test_two_texts_are_one_pair_though_ballots_had_them_in_both_orders(run, tmp_path):
    written = [*ballots(run, "all"), *ballots(run, "first")]
    lines = [json.dumps(judged(ballot, "look-ahead0")) for ballot in written]
    (file := tmp_path / "judge.jsonl").write_text("\n".join(lines))
    found = json.loads(tune(run, "--verdicts", file, "--json").stdout)["preferences"][0]
    assert (found["pairs"], found["preferred"]["value"], found["sense_gap"]["value"]) == (24, 1, 2)
    assert found["preferred"]["low"] == pytest.approx(24 / (24 + 1.96**2))
