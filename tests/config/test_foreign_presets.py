"""Other programs' presets, and clients that send every field."""

import json

import pytest
from support.serving import serving

from entropy_sampler import Settings, SettingsError
from entropy_sampler.config.presets import build_settings

TAVERN = {
    "temp": 1.25,
    "temperature_last": False,
    "top_k": 0,
    "top_a": 0.2,
    "tfs": 0.9,
    "min_p": 0.1,
    "rep_pen": 1.1,
    "rep_pen_range": 0,
    "rep_pen_slope": 1,
    "freq_pen": 0.2,
    "presence_pen": 0.3,
    "nsigma": 1.5,
    "do_sample": True,
    "dynatemp": False,
    "min_temp": 0.5,
    "max_temp": 2,
    "dry_multiplier": 0.8,
    "dry_sequence_breakers": '["\\n", "*"]',
    "dry_penalty_last_n": 0,
    "mirostat_mode": 0,
    "guidance_scale": 1,
    "negative_prompt": "Dull",
    "grammar_string": "",
    "json_schema": {},
    "banned_tokens": '"a testament to"\n[5, 6]\ntapestry',
    "samplers": ["top_k", "typ_p", "tfs_z", "typical_p", "temperature", "top_p", "min_p"],
    "sampler_order": [6, 0, 1],
    "logit_bias": [{"id": "1", "text": "x", "value": -5}],
}
WEBUI = """\
temperature: 0.7
repetition_penalty: 1.15
eta_cutoff: 3
temperature_last: true
dry_sequence_breakers: '"\\n", ":"'
"""


def read(tmp_path, name, text, encoding="utf-8"):
    (tmp_path / name).write_text(text, encoding)
    return build_settings(tmp_path / name, {})


@pytest.mark.parametrize("table", [TAVERN, {"instruct": {"name": "x"}, "preset": TAVERN}])
def test_sillytaverns_preset(tmp_path, capsys, table):
    order = "penalties;dry;top_n_sigma;top_k;typ_p;tfs_z;temperature;top_p;min_p;xtc"
    expected = {"temperature": 1.25, "top_k": 0, "tfs_z": 0.9, "min_p": 0.1, "samplers": order}
    expected |= {"repeat_penalty": 1.1, "repeat_last_n": -1, "top_n_sigma": 1.5}
    expected |= {"frequency_penalty": 0.2, "presence_penalty": 0.3, "dry_multiplier": 0.8}
    expected |= {"dry_sequence_breakers": ["\n", "*"], "logit_bias": {5: -100, 6: -100}}
    expected |= {"banned_strings": ["a testament to", "tapestry"]}
    for _ in range(2):
        assert read(tmp_path, "P.JSON", json.dumps(table), "utf-16") == Settings().updated(expected)
    on, off, overruled = capsys.readouterr().err.splitlines()
    assert on.endswith("no match here: top_a, negative_prompt, logit_bias.")
    assert off.endswith("rep_pen_slope, guidance_scale.")
    assert overruled.endswith("overrules: sampler_order.")


def test_text_generation_webuis_preset(tmp_path, capsys):
    chosen = read(tmp_path, "p.yaml", WEBUI)
    assert (chosen.temperature, chosen.top_k, chosen.min_p) == (0.7, 0, 0)
    assert (chosen.repeat_penalty, chosen.repeat_last_n) == (1.15, 1024)
    assert (chosen.samplers[-1], chosen.dry_sequence_breakers) == ("temperature", ("\n", ":"))
    assert "no match here: eta_cutoff." in capsys.readouterr().err
    assert read(tmp_path, "p.yml", "min_p: 0.1").samplers[3:5] == ("temperature", "top_k")
    assert read(tmp_path, "p.yml", "do_sample: false").top_k == 1
    ordered = read(tmp_path, "p.yml", 'top_k: 5\nsampler_priority: "min_p\\ntop_a\\ntemperature"')
    assert ordered.samplers[3:6] == ("min_p", "temperature", "top_k")


def test_dynamic_temperature_in_both_spellings(tmp_path):
    tavern = read(tmp_path, "p.json", json.dumps(TAVERN | {"dynatemp": True, "temp": 9}))
    webui = read(
        tmp_path, "p.yaml", "{dynamic_temperature: true, dynatemp_low: .5, dynatemp_high: 2}"
    )
    assert {(each.temperature, each.dynatemp_range) for each in (tavern, webui)} == {(1.25, 0.75)}


def test_numbers_and_switches_may_be_in_quotes(tmp_path):
    table = TAVERN | {"adaptive_target": 0, "do_sample": False, "samplers": None}
    quoted = {key: str(value) for key, value in table.items() if isinstance(value, int | float)}
    expected = read(tmp_path, "p.json", json.dumps(table))
    assert read(tmp_path, "p.json", json.dumps(table | quoted)) == expected
    with pytest.raises(SettingsError, match="wrong kind: dynamic_temperature is 'maybe'"):
        read(tmp_path, "p.json", json.dumps(table | {"dynatemp": "maybe"}))


def test_they_are_found_by_name_and_ours_wins(tmp_path, monkeypatch):
    monkeypatch.setenv("ENTROPY_SAMPLER_CONFIG", str(tmp_path))
    (tmp_path / "presets").mkdir()
    (tmp_path / "presets/Big O.yaml").write_text(WEBUI)
    assert build_settings("Big O", {}).temperature == 0.7
    (tmp_path / "presets/Big O.toml").write_text("temperature = 2")
    assert build_settings("Big O", {}).temperature == 2


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.json", '{\n"temp": }', "not valid JSON.*line 2"),
        ("p.json", "[" * 99_999, "not valid JSON"),
        ("p.json", '["a"]', "not a preset"),
        ("p.json", '{"input_sequence": "<|user|>"}', "no sampling settings"),
        ("p.json", '{"temp": "hot"}', r"p\.json.*temperature"),
        ("p.json", '{"temp": 1, "samplers": 5}', "wrong kind"),
        ("p.yaml", "top_k: [1", "not valid YAML"),
        ("p.yaml", "top_k: !!bool maybe", "not valid YAML"),
        ("p.yaml", "top_k: !!python/name:os.getcwd", "not valid YAML"),
        ("p.yaml", "a: &a [1]\nstop: [*a, *a]", "alias"),
        ("p.yaml", "", "not a preset"),
        ("p.json", '{"temp": 1,}', "no comma before }"),
        ("p.json", '{"temp":\xa01}', "no-break space"),
        ("p.json", '{"temp": NaN, "top_k": 1}', "temperature"),
        ("p.yaml", "top_k: 1\ntemperature:\xa02", "no-break space.*line 2"),
        ("p.yaml", "top_k: " + "[" * 99_000, "nested deeper than 50"),
        ("p.yaml", "- " * 9999, "nested deeper than 50"),
        ("p.yaml", "top_k: 0x" + "f" * 9999, "not valid YAML"),
        ("p.yaml", "? 0x" + "f" * 9999, "not valid YAML"),
        ("p.yaml", "top_k: 1\n" * 20_000, "limit of 100,000 characters"),
    ],
    ids=range(20),
)
def test_a_faulty_one_names_the_cause(tmp_path, name, text, message):
    with pytest.raises(SettingsError, match=message):
        read(tmp_path, name, text)


EVERY_FIELD = {"temperature": 0.3, "top_k": 0, "mirostat": 2, "banned_strings": [], "seed": 4}
EVERY_FIELD |= {"stop": ["\nUser:"], "logit_bias": [[7, False]], "grammar": "", "max_tokens": 0}
FOREIGN_NAMES = """top_a min_tokens min_length num_predict num_ctx max_tokens_second nsigma skew
    temperature_last dynatemp_low dynatemp_high dynamic_temperature smoothing_factor sampler_seed
    sampler_order sampler_priority repetition_penalty_range rep_pen_range rep_pen_slope api_type
    grammar_string ban_eos_token add_bos_token custom_token_bans truncation_length logprobs user
    include_reasoning guidance_scale id_slot stream_options metadata store"""


def used(server, **fields):
    return server.post("/completion", prompt="a", **EVERY_FIELD | fields)["generation_settings"]


def test_a_preset_whole_and_what_the_server_logs(tiny):
    with serving(tiny.path, "--banned-strings", "tapestry", "--stop", "END") as server:
        foreign = dict.fromkeys(FOREIGN_NAMES.split(), 0)
        whole = used(server, model="wave:whole", banned_strings=["delve"], **foreign)
        names = ["wave_period", "temperature", "top_k", "mirostat", "seed", "max_tokens"]
        assert [whole[name] for name in names] == [40, 1, 20, 0, 4, 0]
        assert (whole["banned_strings"], whole["stop"]) == (
            ["tapestry", "delve"],
            ["END", "\nUser:"],
        )
        assert whole["logit_bias"] == {"7": -100}
        assert used(server, model="gpt-4o:whole")["banned_strings"] == ["tapestry"]
        for _ in range(2):
            assert used(server, model="wave")["mirostat"] == 2
            assert used(server, model="wvae:whole", alpah=1, banned_words=["a"])["wave_period"] == 0
        assert used(server, banned_tokens="8,9")["logit_bias"].keys() == {"7", "8", "9"}
        assert used(server, banned_tokens='"a b"\n"c"')["banned_strings"] == [
            "tapestry",
            "a b",
            "c",
        ]
        assert used(server, banned_strings=[])["banned_strings"] == ["tapestry"]
    warnings = [line for line in server.log.splitlines() if " warning: " in line]
    expected = [
        "temperature, top_k, mirostat won over the preset wave. To prevent that, ask for the "
        "model wave:whole",
        "'wvae', so a request got the server's defaults. Did you mean wave?",
        "'alpah'. Did you mean alpha?",
        "'banned_words'. Did you mean banned_strings?",
    ]
    assert len(warnings) == len(expected), warnings
    assert all(part in line for part, line in zip(expected, warnings, strict=True)), warnings


def test_a_server_can_keep_every_preset_whole(tiny):
    with serving(tiny.path, "--preset", "wave", "--whole-presets") as server:
        assert (used(server)["wave_period"], used(server)["mirostat"]) == (40, 0)
        assert used(server, model="min-p", min_p=0.5)["min_p"] == 0.1


@pytest.mark.parametrize("others", [{}, {"temperature_last": True}])
def test_koboldcpps_order_is_applied(tmp_path, capsys, others):
    path = tmp_path / "kobold.json"
    path.write_text(json.dumps({"temp": 2, "sampler_order": [5, 6, 0, 1, 2, 3, 4], **others}))
    order = "dry top_n_sigma temperature penalties top_k top_p min_p tfs_z typ_p xtc"
    assert build_settings(path, {}).samplers == tuple(order.split())
    assert "sampler_order" not in capsys.readouterr().err
