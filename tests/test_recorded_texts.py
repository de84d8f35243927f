"""Seeded F32 texts as the first release wrote them. No change to the engine may move a token."""

import json
from pathlib import Path

import pytest
from support import tiny as tiny_models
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
# name: (writer, scout, preset, settings)
CASES = {
    **{f"smol {preset}": ("smol", None, preset, {"max_tokens": 24}) for preset in PRESETS},
    **{f"tiny {preset}": ("tiny", None, preset, {}) for preset in PRESETS},
    "smol bans": ("smol", None, "default", {"banned_strings": [" the", " a "], "max_tokens": 24}),
    "tiny bans and grammar": ("tiny", None, "default", BANS | GRAMMAR),
    "tiny go back": ("tiny", None, "entropix", {"go_back": True}),
    "tiny penalties": ("tiny", None, "wave", {"dry_multiplier": 0.8, "repeat_penalty": 1.2}),
    "scout": ("tiny", "scaled", "default", {}),
    "scout with veto": ("tiny", "scaled", "default", {"scout_veto": 1}),
    "scout with bans and grammar": ("tiny", "scaled", "wave", BANS | GRAMMAR | {"scout_veto": 1}),
    "recurrent": ("mamba", None, "default", {}),
    "recurrent bans and grammar": ("mamba", None, "default", BANS | GRAMMAR),
    "recurrent scout with bans": ("gemma3", "mamba", "default", BANS | {"scout_veto": 0.5}),
    "hybrid with bans": ("jamba", "gemma3", "default", BANS),
}


@pytest.fixture(scope="module")
def models(library, smol, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    paths = {k: write_model(folder / f"{k}.gguf", k) for k in ("gemma3", "mamba", "jamba")}
    paths["scaled"] = tiny_models.rewrite_gguf(tiny.path, folder / "scaled.gguf", scale=1.2)
    return {"smol": smol, "tiny": tiny} | {name: Model(library, p) for name, p in paths.items()}


@pytest.mark.parametrize("case", CASES)
def test_a_seed_gives_the_recorded_text(models, make_engine, case):
    writer, scout, preset, changes = CASES[case]
    engine = make_engine(models[writer], scout=scout and models[scout].path)
    prompt = models[writer].vocab.tokenize("The lighthouse keeper had not spoken since")
    settings = {"seed": 7, "max_tokens": 80, "ignore_eos": True} | changes
    result = alone(engine, prompt, preset, **settings).result
    assert " ".join(map(str, result.token_ids)) == RECORDED[case]
