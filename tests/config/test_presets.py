import json

import pytest
from support import tiny as tiny_models
from support.driving import alone, cli
from support.serving import serving

from entropy_sampler import EntropySampler, Settings, SettingsError
from entropy_sampler.config.presets import BUILT_IN, build_settings, dump_preset, migrate_settings
from entropy_sampler.tuning.grid import RIVALS

MINE = """version = 1
description = "Café"
alpha = 0.5
top_k = 7
banned_strings = ["é"]
[logit_bias]
5 = -100
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ENTROPY_SAMPLER_CONFIG", str(tmp_path))
    (tmp_path / "presets").mkdir()
    (tmp_path / "presets/mine.toml").write_text(MINE, "utf-8")
    return tmp_path / "presets"


def test_by_name_and_by_path(folder):
    chosen = build_settings("mine", {})
    assert (chosen.alpha, chosen.banned_strings, chosen.logit_bias) == (0.5, ("é",), {5: -100})
    assert build_settings(folder / "mine.toml", {}) == chosen
    (folder / "xtc.toml").write_text(MINE, "utf-8")
    assert build_settings("xtc", {}) == chosen


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(folder, encoding):
    loose = MINE.replace("top_k", "Top-K").replace("version", "Version").replace("\n", "\r\n")
    (folder / "loose.TOML").write_bytes(loose.encode(encoding))
    assert build_settings("loose", {}) == build_settings("mine", {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("temprature = 1", r"bad\.toml.*Did you mean temperature"),
        ("alpha = 3", r"bad\.toml.*-1 to 1"),
        ("\nalpha = 0,5", "line 2"),
        ("version = 3\nalpha = 0", "version 3.*Upgrade"),
        ("top_k = 1\ntop-k = 2", "twice"),
        ("", "empty"),
        ("stop = " + "[" * 9999, "not valid TOML"),
        ("top_k = 1\nalpha\xa0= 0", "no-break space has to be a plain space .at line 2, column 6"),
        ("stop = [\u202f]", "narrow no-break space"),
        ("style = “a”", "quotation mark has to be a straight quote"),
        ("\u200balpha = 0", "zero width space has to be removed"),
        ("version = 0x" + "f" * 9999, "number is too long"),
        ("top_k = 0x" + "f" * 9999, "number is too long"),
        ("a." * 9999 + "a = 1", "more than 100 dotted parts"),
        ("a = {b = 1, " + "'.' . " * 999 + "a = 1}", "more than 100 dotted parts"),
    ],
    ids=lambda value: value[:20],
)
def test_a_faulty_file(folder, text, message):
    (folder / "bad.toml").write_text(text, "utf-8")
    with pytest.raises(SettingsError, match=message):
        build_settings("bad", {})


@pytest.mark.parametrize(
    ("kind", "text"), [("toml", "top_k = 7"), ("json", '{"top_k": 7}'), ("yaml", "top_k: 7")]
)
def test_a_preset_may_be_pasted_with_its_fence(folder, kind, text):
    (folder / f"clean.{kind}").write_text(text)
    (folder / f"pasted.{kind}").write_text(f"\n```{kind} \n{text}\n``` \n\n")
    assert build_settings("pasted", {}) == build_settings("clean", {})


def test_a_no_break_space_within_quotes_is_kept(folder):
    (folder / "spaced.toml").write_text('stop = ["a\xa0b"]', "utf-8")
    assert build_settings("spaced", {}).stop == ("a\xa0b",)


def test_what_version_1_could_not_name_is_off_in_it(folder):
    steered = Settings(profile_strength=1, contrast_premise=1, negative_prompt="x", divergence=1)
    for name in ("mine", "plain", "article", *RIVALS.keys() - {"asked"}):
        chosen = vars(build_settings(name, {}, steered))
        assert {key: chosen[key] for key in migrate_settings({}, 1)} == migrate_settings({}, 1)
    (folder / "new.toml").write_text(MINE.replace("version = 1", "version = 2"), "utf-8")
    assert build_settings("new", {}).loop_guard
    (folder / "dumped.toml").write_text(dump_preset(steered, ""), "utf-8")
    assert "version = 2" in (folder / "dumped.toml").read_text("utf-8")
    assert build_settings("dumped", {}) == steered


def test_a_misspelt_name_and_an_absent_file(folder):
    with pytest.raises(SettingsError, match="Did you mean mine"):
        build_settings("mien", {})
    with pytest.raises(SettingsError, match="No such file"):
        build_settings(folder / "absent.toml", {})


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_built_in_preset_writes(tiny, make_engine, name):
    engine = make_engine(tiny, drafts={"attention": name == "entropix-attention"})
    result = alone(engine, [72], name, max_tokens=20, ignore_eos=True).result
    assert len(result.token_ids) == 20
    assert (result.stats.rows == 19) == (name not in ("default", "article", "wave"))


def test_precedence(tiny, folder, tmp_path):
    suggested = {"top_k": 33, "temp": 0.5, "top_p": 0.75, "min_p": 9.0, "penalty_repeat": 1.25}
    suggested["sequence"] = "penalties;top_k;temp"
    fields = {f"general.sampling.{key}": value for key, value in suggested.items()}
    model = tiny_models.rewrite_gguf(tiny.path, tmp_path / "m.gguf", fields=fields)
    with EntropySampler(model) as sampler:
        chosen = sampler.settings
    assert (chosen.top_k, chosen.min_p, chosen.samplers) == (
        33,
        0.05,
        ("penalties", "top_k", "temperature"),
    )

    flags = ("--preset", "mine", "--alpha", 0.25, "--temperature", 0.7)
    outcome = cli("generate", "Hi", "-n0", "--json", "-m", model, *flags)
    assert "general.sampling.min_p" in outcome.stderr
    (folder / "broken.toml").write_text("alpha = 9")
    with serving(model, *flags) as server:

        def used(**fields):
            return server.post("/completion", prompt="a", max_tokens=0, seed=1, **fields)[
                "generation_settings"
            ]

        def values(chosen):
            return [
                chosen[name]
                for name in ("top_p", "repeat_penalty", "top_k", "alpha", "temperature")
            ]

        assert (
            values(used())
            == values(json.loads(outcome.stdout)["settings"])
            == [0.75, 1.25, 7, 0.25, 0.7]
        )
        assert values(used(model="mine")) == [0.75, 1.25, 7, 0.5, 0.7]
        assert values(used(model="article", temperature=2)) == [1, 1, 7, 0, 2]
        assert used(model=str(folder / "mine.toml")) == used(model="broken") == used()
        assert "broken.toml" in server.log


def test_a_file_without_a_version_has_todays_defaults(tmp_path):
    (path := tmp_path / "mine.toml").write_text("top_k = 5")
    assert build_settings(path, {}) == Settings(top_k=5)
    path.write_text("version = 1\ntop_k = 5")
    assert not build_settings(path, {}).loop_guard


@pytest.mark.parametrize(
    ("layers", "alpha"),
    [
        ([(None, {"temperature": 0})], -1),
        ([("default", {"temperature": 0})], -1),
        ([(None, {"temperature": 0}), (None, {"top_k": 5})], -1),
        ([(None, {"temperature": 0}), (None, {"temperature": 0.7})], -0.3),
        ([(None, {"temperature": 0, "alpha": -0.5})], -0.5),
        ([(None, {"alpha": -0.5}), (None, {"temperature": 0})], -0.5),
        ([(None, {"temperature": 0}), (None, {"alpha": 0.3})], 0.3),
        ([("wave", {"temperature": 0})], -0.5),
        ([("article", {"temperature": 0})], 0),
    ],
)
def test_temperature_0_is_greedy_unless_look_ahead_is_asked_for(layers, alpha):
    settings = Settings()
    for preset, changes in layers:
        settings = build_settings(preset, changes, settings)
    assert (settings.alpha, settings.looks_ahead) == (alpha, alpha > -1)


@pytest.mark.parametrize(
    ("layers", "score"),
    [
        ([(None, {"top_k": 5})], "certainty"),
        ([(None, {"alpha": -0.3})], "entropy"),
        ([(None, {"wave_period": 40})], "entropy"),
        ([("default", {"alpha": 0.5})], "entropy"),
        ([(None, {"future_score": "entropy"}), (None, {"future_score": ""})], "certainty"),
        ([(None, {"future_score": "certainty"}), (None, {"alpha": 0})], "certainty"),
        ([("article", {}), ("default", {})], "certainty"),
        ([("prose", {"alpha": 0})], "entropy"),
        ([(None, {"future_score": "certainty"}), ("article", {})], "entropy"),
        ([(None, {"future_score": "certainty"}), ("wave", {})], "entropy"),
        ([(None, {"future_score": "certainty"}), ("plain", {"alpha": 0.5})], "entropy"),
    ],
)
def test_an_alpha_weighs_the_entropy_unless_a_score_is_named(layers, score, tmp_path):
    settings = Settings()
    for preset, changes in layers:
        settings = build_settings(preset, changes, settings)
    assert settings.future_score == score
    (tmp_path / "saved.toml").write_text(dump_preset(settings, ""))
    assert build_settings(tmp_path / "saved.toml", {}) == settings


def test_a_stored_alpha_without_a_score_weighs_the_entropy(tmp_path):
    (tmp_path / "old.toml").write_text("version = 2\nalpha = 0.5")
    assert build_settings(tmp_path / "old.toml", {}).future_score == "entropy"


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_preset_that_names_the_scout_opens(folder, version):
    lines = f"version = {version}\nalpha = 0.25\nuse_scout = true\nscout_veto = 0.5\n"
    (folder / "scouted.toml").write_text(lines)
    assert build_settings("scouted", {}).alpha == 0.25


def test_the_limit_on_a_phrase_is_not_one_on_their_number():
    assert len(Settings().updated({"banned_strings": ["a"] * 2000}).banned_strings) == 2000
