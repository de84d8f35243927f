"""Getting a model: the converter, the Hub and the cache."""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import httpx2
import huggingface_hub
import numpy as np
import pytest
from support import tiny as tiny_models
from support.driving import SMOL, assert_refused, cli, feed, nmse, start_cli
from support.fake_hub import FakeHub

from entropy_sampler import ModelError
from entropy_sampler.provision.checkpoint import _LLAMA3_PATTERN
from entropy_sampler.provision.filenames import choose_model, list_models
from entropy_sampler.provision.hub import Repository
from entropy_sampler.provision.hub_names import parse_hub_name
from entropy_sampler.provision.models import portable_name, resolve_model
from entropy_sampler.provision.quantise import quantise
from llama_capi import Context, Model

TOKENS = list(b"A somewhat longer prompt, so that positions matter.")
FREQUENCIES = 10_000 ** -(np.arange(8) / 8)
LLAMA3 = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 32}
# Wavelengths 6.3 (kept), 19.9 (blended) and 63 and up (slowed).
BLEND = (32 * FREQUENCIES[1] / (2 * np.pi) - 1) / 3
LLAMA3_FREQUENCIES = FREQUENCIES * [1, BLEND + (1 - BLEND) / 8, *[1 / 8] * 6]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("ENTROPY_SAMPLER_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def hub(library, home, tmp_path, monkeypatch):
    server = FakeHub()
    for name in ("HF_TOKEN", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setenv("LLAMA_CPP_LIB", str(library.path))
    yield server
    server.stop()


@pytest.fixture
def checkpoint(tmp_path):
    return tiny_models.write_checkpoint(tmp_path / "checkpoint")


def files_in(folder):
    return {path.name: path for path in folder.iterdir()}


def pull(*arguments, **options):
    outcome = cli("pull", *arguments, **options)
    assert outcome.returncode == 0, outcome.stderr
    return Path(outcome.stdout.strip())


@pytest.mark.parametrize(
    ("options", "frequencies", "tolerance"),
    [
        ({"shards": 3}, FREQUENCIES, 1e-9),
        ({"tie_word_embeddings": True}, FREQUENCIES, 1e-9),
        ({"rope_scaling": LLAMA3}, LLAMA3_FREQUENCIES, 1e-9),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, FREQUENCIES / 4, 1e-9),
        ({"rope_parameters": {"rope_theta": 100}}, np.sqrt(FREQUENCIES), 1e-9),
        ({"dtype": "F16"}, FREQUENCIES, 1e-5),
        ({"quant": "F16"}, FREQUENCIES, 1e-5),
        ({"quant": "Q8_0"}, FREQUENCIES, 3e-3),
    ],
)
def test_a_conversion_computes_what_the_checkpoint_does(
    library, make_tiny, options, frequencies, tolerance
):
    expected = tiny_models.forward(TOKENS, frequencies, tied="tie_word_embeddings" in options)
    with Model(library, make_tiny(**options)) as model:
        context = Context(model, n_ctx=256, n_threads=1, flash_attn=False, cache_type="f32")
        assert nmse(feed(context, TOKENS), expected) < tolerance


def test_smollm3_has_no_rope_in_every_fourth_layer(library, make_tiny):
    expected = tiny_models.forward(TOKENS, FREQUENCIES, tied=True, layers=4, without_rope=[3])
    with Model(library, make_tiny(model_type="smollm3", num_hidden_layers=4)) as model:
        context = Context(model, n_ctx=256, n_threads=1, flash_attn=False, cache_type="f32")
        assert nmse(feed(context, TOKENS), expected) < 1e-9
    for odd in (
        {"no_rope_layers": [1, 0]},
        {"no_rope_layer_interval": 2},
        {"use_sliding_window": 1},
    ):
        with pytest.raises(ModelError, match="use a GGUF"):
            make_tiny(model_type="smollm3", **odd)


def test_a_llama_3_tokenizer_gets_no_bos_unless_it_asks_for_one(library, home, checkpoint):
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_text())
    split = {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": _LLAMA3_PATTERN}}
    tokenizer["pre_tokenizer"] = {
        "pretokenizers": [split, tokenizer["pre_tokenizer"] | {"use_regex": False}]
    }
    tokenizer["model"]["ignore_merges"] = True
    (checkpoint / "tokenizer.json").write_text(json.dumps(tokenizer))
    for config in ({}, {"add_bos_token": True}):
        (checkpoint / "tokenizer_config.json").write_text(json.dumps(config))
        with Model(library, resolve_model(checkpoint)) as model:
            assert model.metadata("tokenizer.ggml.pre") == "llama-bpe"
            assert model.vocab.adds_bos == bool(config)


@pytest.mark.parametrize(("quant", "file_type"), [("q4_k_m", "15"), ("Q5_0", "8")])
def test_libllama_quantises_a_checkpoint(library, home, checkpoint, quant, file_type):
    path = resolve_model(f"{checkpoint}:{quant}", str(library.path))
    assert [each.name for each in path.parent.iterdir() if each.suffix != ".lock"] == [path.name]
    with Model(library, path) as model:
        assert model.metadata("general.file_type") == file_type
        row = feed(Context(model, n_ctx=256, n_threads=1), TOKENS)
    assert 1e-4 < nmse(row, tiny_models.forward(TOKENS, FREQUENCIES)) < 0.1


def test_a_failed_quantisation_names_its_cause(library, tmp_path):
    (source := tmp_path / "f16.gguf").write_bytes(b"GGUF")
    with pytest.raises(ModelError, match=r"cannot quantise it: .*(read|load)"):
        quantise(library.path, source, tmp_path / "out.gguf", "Q4_0", "it")


def test_the_converted_tokenizer_is_the_original(smol):
    from tokenizers import Tokenizer

    from entropy_sampler.provision.hub import Repository

    folder = Repository(SMOL.partition(":")[0]).fetch(["tokenizer.json"])
    text = "It's 1987,  “café”\n\n\tdon't 한국어 灯台 🙂 привет!! <|im_end|> x=3.14"
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).compile().encode(text).ids
    assert smol.vocab.tokenize(text, parse_special=True) == expected


def test_a_folder_is_converted_once_and_again_when_it_changes(home, checkpoint):
    first = resolve_model(checkpoint)
    stamp = first.stat().st_mtime_ns
    assert gguf.GGUFReader(first).tensors[0].tensor_type.name == "Q8_0"
    assert resolve_model(checkpoint).stat().st_mtime_ns == stamp
    assert gguf.GGUFReader(resolve_model(f"{checkpoint}:f16")).tensors[0].tensor_type.name == "F16"
    tiny_models.write_checkpoint(checkpoint, rope_theta=5)
    assert resolve_model(checkpoint) != first


def one_tensor(**changes):
    entry = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]} | changes
    header = json.dumps({"model.embed_tokens.weight": entry}).encode()
    return len(header).to_bytes(8, "little") + header


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"model_type": "gemma"}, "architecture is gemma.*use a GGUF"),
        ("config.json", {"rope_scaling": {"type": "yarn"}}, "yarn.*use a GGUF"),
        ("config.json", {"attention_bias": True}, "attention_bias"),
        ("config.json", {"hidden_size": 128}, "shape"),
        ("config.json", {"hidden_size": None}, "hidden_size"),
        ("config.json", {"num_hidden_layers": 3}, "layers.2.* is missing"),
        ("config.json", b"[]", "not laid out"),
        ("config.json", b"{", "not valid JSON"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Metaspace"}}, "tokenizer.*use a GGUF"),
        ("tokenizer.json", {"added_tokens": [{"id": 300, "content": "a"}]}, "same text"),
        ("tokenizer.json", {"added_tokens": [{"id": 999, "content": "x"}]}, "outside"),
        ("model.safetensors", slice(100_000), "truncated"),
        ("model.safetensors", b"version 1 of a pointer file", "no safetensors"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../b"}}', "own folder"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": ""}}', "own folder"),
        ("config.json", {"rope_theta": 1e39}, "rope_theta"),
        ("tokenizer_config.json", {"chat_template": "\ud800"}, "malformed"),
        ("model.safetensors", one_tensor(dtype=[]), "weights are"),
        ("model.safetensors", one_tensor(data_offsets=[0.0, 0]), "no safetensors"),
    ],
)
def test_what_cannot_be_converted(home, checkpoint, file, change, message):
    path = checkpoint / file
    if isinstance(change, dict):
        change = json.dumps(json.loads(path.read_text()) | change).encode()
    path.write_bytes(path.read_bytes()[change] if isinstance(change, slice) else change)
    with pytest.raises(ModelError, match=message):
        resolve_model(checkpoint)
    assert not list(home.rglob("*.gguf"))


def test_json_files_with_a_byte_order_mark_convert_alike(home, checkpoint):
    expected = resolve_model(checkpoint).read_bytes()
    for path in checkpoint.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig")
    assert resolve_model(checkpoint).read_bytes() == expected


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        (None, "m.Q4_K_M.gguf"),
        ("q4_k", "m-Q4_K.gguf"),
        ("F16", "m_f16.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("m-BF16.gguf", "m-BF16.gguf"),
        ("Q4", None),
        ("K_M", None),
    ],
)
def test_choosing_a_quantisation(quant, expected):
    names = ["m.Q4_K_M.gguf", "m-Q4_K.gguf", "m-BF16.gguf", "m_f16.gguf", "mmproj-F16.gguf"]
    names += [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (2, 1)]
    assert choose_model(list_models(names), quant, "a/b") == expected


@pytest.mark.parametrize(
    "companion",
    ["eagle3-m-Q4_K_M", "mtp-m-Q4_K_M", "m-dflash-Q4_K_M", "dspark-m-Q4_K_M", "m-Q4_K_M.imatrix"],
)
def test_what_only_goes_with_a_model_is_not_chosen(home, checkpoint, companion):
    (other := checkpoint / f"{companion}.gguf").touch()
    assert home in resolve_model(checkpoint).parents  # Converted.
    (model := checkpoint / "m-MTP-Q5_0.gguf").touch()
    assert resolve_model(checkpoint) == model
    assert resolve_model(f"{checkpoint}:{other.name}") == other


def test_a_model_may_have_imatrix_in_its_name():
    names = ["imatrix.gguf", "mtp-m-Q8_0.gguf", "m-imatrix-IQ4_XS.gguf"]
    assert list_models(names) == ["m-imatrix-IQ4_XS.gguf"]


def test_a_whole_file_name_wins_over_those_that_end_alike():
    assert choose_model(["big-m.gguf", "m.gguf", "old/m.gguf"], "m.gguf", "a/b") == "m.gguf"


@pytest.mark.parametrize(
    ("pasted", "quant", "revision"),
    [
        (" a/b/\n", None, None),
        ("hf.co/a/b:Q4_K_M", "Q4_K_M", None),
        ("hf.co/a/b:latest", None, None),
        ("huggingface.co/a/b:m.gguf", "m.gguf", None),
        ("hf:a/b:Q8_0", "Q8_0", None),
        ("a/b/m.gguf", "m.gguf", None),
        ("hf://a/b/m.gguf", "m.gguf", None),
        ("https://www.huggingface.co/a/b/", None, None),
        ("https://huggingface.co/a/b:Q8_0", "Q8_0", None),
        ("https://huggingface.co/a/b/tree/main/Q8_0", "Q8_0", None),
        ("https://huggingface.co/a/b?show_file_info=m.gguf", "m.gguf", None),
        ("https://huggingface.co/a/b/blob/main/model.safetensors", None, None),
        ("https://huggingface.co/a/b/blob/v2/x/m%201.gguf", "x/m 1.gguf", "v2"),
        ("https://huggingface.co/a/b/resolve/main/m.gguf?download=true", "m.gguf", None),
    ],
)
def test_a_name_as_people_paste_it(pasted, quant, revision):
    assert parse_hub_name(pasted) == ("a/b", quant, revision)
    assert portable_name(pasted) == pasted


@pytest.mark.parametrize(
    "pasted", ["https://models.invalid/a/m.gguf", "hf.co/datasets/a/b", "hf.co/a", "http://["]
)
def test_an_address_that_is_no_model_on_the_hub(pasted):
    with pytest.raises(ModelError, match="not the address of a model"):
        parse_hub_name(pasted)


@pytest.mark.parametrize(
    "name", ["a/b:\udc94", "a/b/\udc94.gguf", "hf://a/b@\udc94", "hf://a/b/%00"]
)
def test_a_name_with_stray_bytes_is_not_looked_for_on_the_hub(name):
    assert parse_hub_name(name) is None


def test_a_mistyped_path_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert parse_hub_name("models/b/m.gguf") is parse_hub_name("other/m.gguf") is None


def test_a_link_gives_its_own_file_of_its_own_branch(hub, tiny, checkpoint):
    other = checkpoint / "config.json"
    hub.add("a/b", {"m-Q8_0.gguf": other, "m-F32.gguf": tiny.path})
    hub.add("a/b", {"m-F32.gguf": other}, branch="old")
    link = f"{hub.url}/a/b/resolve/{{}}/m-F32.gguf?download=true".format
    assert pull(link("old")).read_bytes() == other.read_bytes()
    assert pull(link("main")).read_bytes() == tiny.path.read_bytes()
    assert pull("hf.co/a/b:Q8_0").name == "m-Q8_0.gguf"
    assert_refused(cli("pull", link("new")), "no branch or commit new")


def test_a_busy_hub_is_asked_again_and_then_the_cache_stands_in(hub, tiny):
    hub.add("a/b", {"m-Q2_K.gguf": tiny.path, "m-Q8_0.gguf": tiny.path})
    hub.faults = {"listing": [429, 502], "file": [503]}
    cached = pull("a/b:Q2_K")
    assert hub.faults == {"listing": [], "file": []}

    hub.faults["listing"] = [503] * 9
    outcome = cli("pull", "a/b")
    assert (outcome.stdout, "HTTP 503" in outcome.stderr) == (f"{cached}\n", True)
    assert_refused(cli("pull", "a/b:Q8_0"), "HTTP 503", "m-Q2_K.gguf")
    assert_refused(cli("pull", "a/b:Q2_K", "--update"), "HTTP 503")
    assert pull("a/b").name == "m-Q8_0.gguf"  # What stood in was not remembered.


@pytest.mark.parametrize(
    ("asked", "waits"), [("3", [3, 3]), ("3600", [10, 10]), ("Fri, 1 Jan 2100", [1, 2])]
)
def test_a_busy_hub_gets_the_time_that_it_asks_for_up_to_a_bound(home, monkeypatch, asked, waits):
    def busy(*_, **__):
        request = httpx2.Request("GET", "http://127.0.0.1/")
        response = httpx2.Response(429, headers={"Retry-After": asked}, request=request)
        raise huggingface_hub.errors.HfHubHTTPError("busy", response=response)

    slept = []
    monkeypatch.setattr(huggingface_hub, "model_info", busy)
    monkeypatch.setattr("time.sleep", slept.append)
    with pytest.raises(ModelError, match="HTTP 429"):
        Repository("a/b")
    assert slept == waits


def test_update_fetches_a_gguf_that_changed(hub, tiny, checkpoint, dead_url):
    hub.add("a/b", {"m.gguf": checkpoint / "config.json"})
    old = pull("a/b")
    hub.add("a/b", {"m.gguf": tiny.path})
    assert_refused(cli("pull", "a/b", "--update", env={"HF_ENDPOINT": dead_url}), "updating")
    assert pull("a/b") == old
    assert pull("a/b", "--update").read_bytes() == tiny.path.read_bytes()
    assert pull("a/b") == pull("a/b", "--update") != old
    assert hub.downloads == ["m.gguf"] * 2


def test_update_converts_again_only_if_the_checkpoint_changed(hub, checkpoint):
    hub.add("a/b", files_in(checkpoint))
    path = pull("a/b")
    old, stamp = path.read_bytes(), path.stat().st_mtime_ns
    hub.add("a/b", files_in(checkpoint) | {"README.md": checkpoint / "config.json"})
    assert pull("a/b", "--update").stat().st_mtime_ns == stamp
    hub.add("a/b", files_in(tiny_models.write_checkpoint(checkpoint, rope_theta=5)))
    assert pull("a/b", "--update").read_bytes() != old


def test_a_split_gguf_is_fetched_whole_and_then_works_offline(hub, tiny, tmp_path, dead_url):
    (tmp_path / "split").mkdir()
    tiny_models.rewrite_gguf(tiny.path, tmp_path / "split/m-F32.gguf", split_max_tensors=8)
    parts = files_in(tmp_path / "split")
    hub.add(
        "a/b", {f"F32/{name}": path for name, path in parts.items()} | {"m-Q8_0.gguf": tiny.path}
    )
    assert pull("a/b:f32").name == "m-F32-00001-of-00003.gguf"
    assert len(hub.downloads) == 3

    def text(model):
        outcome = cli(
            "generate", "Hi", "-n8", "--seed", 1, "-m", model, env={"HF_ENDPOINT": dead_url}
        )
        assert outcome.returncode == 0, outcome.stderr
        return outcome.stdout

    assert text("a/b:F32") == text(tiny.path)
    last = parts["m-F32-00003-of-00003.gguf"]
    assert resolve_model(last) == resolve_model(last.parent) == parts["m-F32-00001-of-00003.gguf"]
    last.unlink()
    with pytest.raises(ModelError, match=r"00003-of-00003\.gguf is missing"):
        resolve_model(last.parent)


def test_a_private_repository_needs_hf_token(hub, tiny):
    hub.add("a/b", {"m.gguf": tiny.path})
    hub.token = "hf_test"
    assert_refused(cli("pull", "a/b"), "a/b", "HF_TOKEN")
    assert pull("a/b", env={"HF_TOKEN": "hf_test"}).read_bytes() == tiny.path.read_bytes()


def test_an_absent_quantisation_lists_what_there_is(hub, tiny, checkpoint):
    hub.add("a/gguf", {"m-Q2_K.gguf": tiny.path})
    hub.add("a/weights", files_in(checkpoint))
    assert_refused(cli("pull", "a/gguf:Q8_0"), "m-Q2_K.gguf")
    assert_refused(cli("pull", "a/weights:IQ2_XS"), "Q8_0, F16, F32", "use a GGUF")


def test_weights_that_cannot_be_converted_are_not_downloaded(hub, tmp_path):
    hub.add("a/b", files_in(tiny_models.write_checkpoint(tmp_path / "c", model_type="gpt2")))
    assert_refused(cli("pull", "a/b"), "gpt2", "use a GGUF")
    assert "model.safetensors" not in hub.downloads


def test_no_network_and_no_cache(hub, dead_url):
    assert_refused(cli("pull", "a/b", env={"HF_ENDPOINT": dead_url}), "not in the cache", "network")


def test_a_killed_download_leaves_nothing_that_looks_finished(hub, home, tiny, dead_url):
    hub.add("a/b", {"m.gguf": tiny.path})
    hub.stall = True
    with start_cli("pull", "a/b") as process:
        assert hub.stalled.wait(60)
        process.kill()
    assert not list(home.rglob("*.gguf"))
    assert_refused(cli("pull", "a/b", env={"HF_ENDPOINT": dead_url}), "not in the cache")
    hub.stall = False
    assert pull("a/b").read_bytes() == tiny.path.read_bytes()


def test_two_pulls_at_once_convert_once_and_another_quant_needs_no_network(
    hub, checkpoint, dead_url
):
    hub.add("a/b", files_in(checkpoint))
    outputs = [p.communicate() for p in [start_cli("pull", "a/b") for _ in range(2)]]
    assert outputs[0][0] == outputs[1][0] != b""
    assert sum(b"Converting" in errors for _, errors in outputs) == 1
    assert pull("a/b:F32", env={"HF_ENDPOINT": dead_url}).name == "b-F32.gguf"


@pytest.mark.parametrize("source", ["download", "conversion"])
def test_a_disk_that_fills_up(hub, home, tiny, checkpoint, source):
    resource = pytest.importorskip("resource")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    hub.add("a/b", {"m.gguf": tiny.path})
    model = "a/b" if source == "download" else checkpoint
    outcome = cli("pull", model, preexec_fn=limit_file_size)
    assert_refused(outcome, "disk space", "ENTROPY_SAMPLER_HOME")
    assert not list(home.rglob("*.gguf"))
    assert pull(model).exists()


def test_pruning_hugging_faces_cache_leaves_our_downloads(hub, home, tiny):
    hub.add("owner/story", {"story-Q8_0.gguf": tiny.path})
    path = pull("owner/story")
    prune = [Path(sys.executable).with_name("hf"), "cache", "prune", "--yes"]
    subprocess.run(prune, check=True)
    assert path.exists()
    for ref in home.glob("hub/*/refs/*"):  # As an earlier release left it.
        ref.unlink()
    assert pull("owner/story") == path
    subprocess.run(prune, check=True)
    assert path.exists()
