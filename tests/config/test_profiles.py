"""Making a profile, finding one, and writing without what it lists."""

import json
import re

import pytest
from support.driving import ROOT, SMOL, assert_refused, cli, start_cli
from support.serving import serving

from entropy_sampler import EntropySampler, SettingsError
from entropy_sampler.config.profiles import (
    dump_profile,
    find_profile,
    read_profile,
    saved_profile_path,
)
from entropy_sampler.profiling.overuse import find_overuse, general_frequencies
from entropy_sampler.profiling.texts import built_in_prompts
from entropy_sampler.sampling.backtracking import Backtracker
from entropy_sampler.sampling.cliches import ClicheFilter
from entropy_sampler.text.profile import Profile
from entropy_sampler.tuning.texts import count_listed

MINE = Profile(
    names=("Lily",), words=("little",), phrases=("young girl", "young woman", "lived in")
)
OPENING = "Once upon a time, there was a"


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("ENTROPY_SAMPLER_CONFIG", str(tmp_path / "config"))


def save(path, profile):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(dump_profile(profile, "A test"), "utf-8")
    return path


def test_overuse_is_what_recurs_unprompted_and_people_seldom_write():
    filler = "It was the one that they had to have. " * 3
    story = f"{filler}Then Elara's hand found a tapestry, and her heart pounding, she saw the {{}}."
    texts = [(f"About {n} lanterns", story.format("lantern")) for n in range(8)]
    texts += [("One prompt", "A zeppelin.")] * 9
    frequency = general_frequencies("en")
    found = {entry.text: entry for entry in find_overuse(texts, frequency, [], 150)}
    assert (found["Elara"].kind, found["tapestry"].kind) == ("names", "words")
    assert found["tapestry"].prompts == 8
    assert not {"lantern", "zeppelin", "the", "found a tapestry"} & found.keys()
    own = ["A tapestry hung\nthere. " * 5]
    assert "tapestry" not in {entry.text for entry in find_overuse(texts, frequency, own, 150)}
    phrases = find_overuse(
        [(str(n), f"{filler * 20}A deep breath.") for n in range(8)], frequency, [], 100
    )
    assert [(entry.kind, entry.text) for entry in phrases] == [("phrases", "deep breath")]


def test_the_built_in_prompts_are_not_those_of_tune():
    ours = {prompt.text for prompt in built_in_prompts()}
    tunes = (ROOT / "entropy_sampler/tuning/prompts.jsonl").read_text("utf-8")
    assert len(ours) > 150
    assert not [text for text in ours if text.partition(" about ")[2] in tunes]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    text = dump_profile(MINE, "").replace("words", "Words").replace("\n", "\r\n")
    (tmp_path / "p.txt").write_bytes(text.encode(encoding))
    assert read_profile(tmp_path / "p.txt") == MINE
    (tmp_path / "list").write_bytes(
        "Lily\r\n\r\n little \r\nYoung  girl\r\nyoung woman\r\nlived in".encode(encoding)
    )
    assert read_profile(tmp_path / "list").entries == MINE.entries


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2\nwords = ['a']", "version 2"),
        ("word = ['a']", "has the key 'word'"),
        ("words = 'a'", "must be a list"),
        ("words = ['a'", "not valid TOML"),
        ("words = ['...']", "lists no words"),
        ("phrases = ['a b c d e f g h i']", "more than 8 words"),
    ],
)
def test_a_faulty_file(tmp_path, text, message):
    (tmp_path / "p.toml").write_text(text)
    with pytest.raises(SettingsError, match=message):
        read_profile(tmp_path / "p.toml")


def test_a_given_file_wins_over_a_saved_one_and_that_over_a_shipped_one(config, tmp_path, capsys):
    shipped = find_profile(None, "HuggingFaceTB SmolLM3 3B")
    assert len(shipped.entries) > 100
    assert capsys.readouterr().err == ""
    assert find_profile(None, "Other") == shipped
    assert "`entropy-sampler profile`" in capsys.readouterr().err
    save(saved_profile_path("../Other"), MINE)
    assert find_profile(None, "other") == MINE
    assert find_profile(str(save(tmp_path / "p.toml", shipped)), "other") == shipped


@pytest.fixture(scope="module")
def sampler(smol, tmp_path_factory):
    path = save(tmp_path_factory.mktemp("profile") / "p.toml", MINE)
    with EntropySampler(SMOL, profile=path, n_ctx=1024, seed=1, temperature=0.5) as sampler:
        yield sampler


def test_strength_makes_an_entry_rarer_and_then_bans_it(sampler):
    def count(strength):
        results = sampler.generate_many([OPENING] * 16, 8, raw=True, profile_strength=strength)
        return sum(count_listed(result.text, OPENING, MINE) for _, result in results)

    assert count(0) > count(0.6) > count(1) == 0


def test_whole_words_count_at_the_very_end_too_but_not_those_of_the_prompt(sampler):
    greedy = {"raw": True, "preset": "plain", "temperature": 0}
    assert sampler.generate(OPENING, 2, **greedy) == " young woman"
    assert "young" not in sampler.generate(OPENING, 2, profile_strength=1, **greedy)
    assert sampler.generate(OPENING, 1, profile_strength=1, **greedy) == " young"
    prompt = f"{OPENING} young woman.\n{OPENING}"
    assert sampler.generate(prompt, 2, profile_strength=1, **greedy) == " young woman"


def test_an_entry_is_not_found_in_a_contraction(smol):
    def rejects(text):
        cliches = ClicheFilter(Profile(words=("won",)), 1, [], smol.vocab, "")
        backtracker = Backtracker(smol.vocab, None, cliches)
        return any(backtracker.read(t, smol.vocab.piece(t), 9) for t in smol.vocab.tokenize(text))

    assert rejects("I won it.")
    assert not rejects("I won't, and won’t wonder.")


def test_a_name_that_was_let_through_stays(tiny, tmp_path):
    settings = {"grammar": 'root ::= (" a" | " b" | " c"){60}', "logit_bias": {259: 4}, "seed": 2}

    def share(profile):
        with EntropySampler(tiny.path, profile=save(tmp_path / "p.toml", profile)) as sampler:
            return sampler.generate("x", raw=True, profile_strength=0.8, **settings).count("a") / 60

    assert share(Profile(names=("A",))) > 0.6 > share(Profile(words=("a",)))


def test_the_server_says_once_that_it_has_no_profile_and_a_request_names_no_file(tiny, tmp_path):
    with serving(tiny.path) as server:
        fields = {"prompt": "x", "n_predict": 5, "profile_strength": 1, "profile": "/absent"}
        for _ in range(2):
            assert server.post("/completion", **fields)["generation_settings"]["profile_strength"]
    assert server.log.count("There is no profile") == 1
    assert_refused(cli("generate", "x", "-m", tiny.path, "--profile", tmp_path / "no"), "No such")


def test_the_command_resumes_saves_and_keeps_an_edited_file(tiny, config, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP_LIB", str(tiny.library.path))
    monkeypatch.setenv("ENTROPY_SAMPLER_HOME", str(tmp_path / "home"))
    command = ("profile", "-m", tiny.path, "--texts", 300, "-n", 100)
    with start_cli(*command) as process:
        while not any(p.stat().st_size for p in tmp_path.glob("home/profile-texts/*")):
            assert process.poll() is None
        process.kill()
    outcome = cli(*command, "--json")
    assert 0 < int(re.search(r"(\d+) stored", outcome.stderr)[1]) < 300
    report, path = json.loads(outcome.stdout), saved_profile_path("tiny")
    assert len(read_profile(path).entries) == len(report["entries"]) > 0
    path.write_text("words = ['mine']")
    outcome = cli(*command)
    assert "300 stored" in outcome.stderr
    assert report["entries"][0]["text"] in outcome.stdout.split("\n")[1]
    assert path.with_name("tiny.toml.1.old").read_text() == "words = ['mine']"
    assert_refused(cli(*command, "--baseline", tmp_path / "home"), "no .txt or .md")
    assert_refused(cli(*command, "--language", "zz"), "no word frequencies")
