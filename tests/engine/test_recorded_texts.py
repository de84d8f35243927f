"""Seeded F32 texts as the first release wrote them. No change to the engine may move a token."""

import json
from pathlib import Path

import pytest
from support.architectures import write_model
from support.driving import alone

from llama_capi import Model

RECORDED = json.loads(Path(__file__).with_name("recorded_texts.json").read_text("utf-8"))
PRESETS = (
    "default", "article", "plain", "wave", "min-p", "top-p", "tail-free", "top-h", "xtc",
    "mirostat", "entropix",
)  # fmt: skip
BANS = {"banned_strings": [f"{letter} " for letter in "abcdefgh"]}
GRAMMAR = {"grammar": 'root ::= ([a-m]{1,6} " "){40}'}
# name: (model, preset, settings)
CASES = {
    **{f"smol {preset}": ("smol", preset, {"max_tokens": 24}) for preset in PRESETS},
    **{f"tiny {preset}": ("tiny", preset, {}) for preset in PRESETS},
    "smol bans": ("smol", "default", {"banned_strings": [" the", " a "], "max_tokens": 24}),
    "tiny bans and grammar": ("tiny", "default", BANS | GRAMMAR),
    "tiny go back": ("tiny", "entropix", {"go_back": True}),
    "tiny penalties": ("tiny", "wave", {"dry_multiplier": 0.8, "repeat_penalty": 1.2}),
    "hybrid with bans": ("jamba", "default", BANS),
    "recurrent": ("mamba", "default", {}),
    "recurrent bans and grammar": ("mamba", "default", BANS | GRAMMAR),
}


@pytest.fixture(scope="module")
def models(library, smol, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    paths = {k: write_model(folder / f"{k}.gguf", k) for k in ("mamba", "jamba")}
    return {"smol": smol, "tiny": tiny} | {name: Model(library, p) for name, p in paths.items()}


@pytest.mark.parametrize("case", CASES)
def test_a_seed_gives_the_recorded_text(models, make_engine, case):
    writer, preset, changes = CASES[case]
    engine = make_engine(models[writer])
    prompt = models[writer].vocab.tokenize("The lighthouse keeper had not spoken since")
    settings = {"seed": 7, "max_tokens": 80, "ignore_eos": True} | changes
    if preset == "default":  # The changelog's way to the default that they were recorded under.
        settings["alpha"] = -0.5
    result = alone(engine, prompt, preset, **settings).result
    assert " ".join(map(str, result.token_ids)) == RECORDED[case]
