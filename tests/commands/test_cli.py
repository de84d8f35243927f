"""The command, run as a user would."""

import json
import os
import re
import signal
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
from support import tiny as tiny_models
from support.driving import ROOT, assert_refused, cli, posix_only, start_cli

from entropy_sampler.bench import methods
from entropy_sampler.commands.flags import read_chat_template
from entropy_sampler.commands.help import COMMON_OPTIONS
from entropy_sampler.config.options import LoadOptions
from llama_capi.chat import built_in_templates

ENDLESS = ("--ignore-eos", "-c", "0")


@pytest.fixture
def generate(tiny):
    return lambda *arguments, **options: cli("generate", "-m", tiny.path, *arguments, **options)


def test_text_goes_to_stdout_and_json_agrees(generate):
    arguments = ("Hi", "--seed", 5, "-n", 12, "--preset", "wave", "--top-n-future", 9)
    plain, report = generate(*arguments), json.loads(generate(*arguments, "--json").stdout)
    assert plain.stdout == report["text"].removesuffix("\n") + "\n"
    assert "12 tokens" in plain.stderr
    assert "seed 5" in plain.stderr
    assert (report["finish_reason"], report["seed"]) == ("length", 5)
    assert report["settings"]["top_n_future"] == 9
    assert report["prompt_token_ids"][0] == tiny_models.IM_START
    assert report["stats"]["rows"] >= report["stats"]["decodes"] > 0 < report["stats"]["seconds"]
    assert [step["token_id"] for step in report["steps"]] == report["token_ids"]
    assert report["steps"][0]["alpha"] == -0.5 < report["steps"][1]["alpha"]
    assert list(report["steps"][0]["candidates"][0]) == [
        "id",
        "text",
        "p",
        "future_entropy",
        "post_sampling_p",
    ]


def test_a_stop_string_ends_the_text_before_it(generate):
    arguments = ("Hi", "--logit-bias", "97=40", "--stop", "b", "--stop", "aaa", "--json")
    report = json.loads(generate(*arguments).stdout)
    assert (report["text"], report["token_ids"], report["finish_reason"]) == ("", [97] * 3, "stop")


def test_every_source_of_a_prompt_gives_the_same_tokens(generate, tmp_path):
    def tokens(*arguments, **options):
        outcome = generate("--raw", "--json", "-n", 0, *arguments, **options)
        return bytes(json.loads(outcome.stdout)["prompt_token_ids"]).decode()

    (tmp_path / "prompt.txt").write_bytes("Café\r\nB\r\n".encode("utf-16"))
    assert tokens("Café\nB") == "Café\nB"
    assert tokens("--prompt-file", tmp_path / "prompt.txt") == "Café\nB"
    assert tokens(stdin="Café\r\nB\r\n".encode("utf-8-sig")) == "Café\nB"


def test_a_template_from_a_file_gets_the_system_prompt(generate, tmp_path):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    outcome = generate(
        "U", "--system", "S", "--chat-template", tmp_path / "t.jinja", "--json", "-n0"
    )
    assert bytes(json.loads(outcome.stdout)["prompt_token_ids"]) == b"[S][U]"


@pytest.mark.parametrize("ending", [pytest.param("interrupt", marks=posix_only), "closed pipe"])
def test_it_ends_quietly(smol, ending):
    untimed = ("--fork-width", 1)  # On a busy machine, timing the rounds would show its progress.
    with start_cli("generate", "-m", smol.path, "Hi", *ENDLESS, *untimed) as process:
        assert process.stdout.read(1)
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.stderr.read().strip() == b""
        assert process.wait() == (130 if ending == "interrupt" else 141)


@posix_only
def test_a_models_escape_sequences_do_not_reach_a_terminal(generate):
    controller, terminal = os.openpty()
    generate("Hi", "-n", 2, "--logit-bias", "27=40", stdout=terminal)
    assert os.read(controller, 100) == b"\\x1b\\x1b\r\n"
    os.close(controller)
    os.close(terminal)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_to_a_full_disk(generate):
    with Path("/dev/full").open("wb") as full:
        outcome = generate("Hi", "-n", 3, stdout=full)
    assert_refused(outcome, "disk is full")
    assert len(outcome.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        (["Hi", "--alpha", "2"], ["alpha", "-1 to 1", "2.0"]),
        (["Hi", "--temperature", "nan"], ["temperature", "nan"]),
        (["Hi", "--ctx-size", "-5"], ["n_ctx", "-5"]),
        (["Hi", "--logit-bias", "5"], ["ID=VALUE"]),
        (["", "--raw"], ["empty"]),
        ([], ["empty", "stdin"]),
        (["X" * 300, "--raw", "-c", "100"], ["300 tokens", "100", "--ctx-size"]),
        (["X" * 5000, "--raw", "-c", "9000"], ["5000 tokens", "4096"]),
        (["a\udcff"], ["UTF-8"]),
        (["--prompt-file", "absent.txt"], ["absent.txt", "No such file"]),
        (["Hi", "-m", "absent.gguf"], ["no model at absent.gguf"]),
        (["Hi", "-m", "models/absent.gguf"], ["no model at"]),
        (["Hi", "-m", ROOT / "README.md"], ["not a GGUF"]),
        (["Hi", "--lib", ROOT / "README.md"], ["not a usable libllama", "--lib"]),
        (["Hi", "--lib", "~no-such-user/lib"], ["no libllama"]),
        (["Hi", "--lib", ROOT / "docs"], ["no libllama"]),
    ],
)
def test_bad_input(generate, arguments, phrases):
    assert_refused(generate(*arguments), *phrases)


def test_unusable_models(generate, tiny, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(tiny.path.read_bytes()[:100_000])
    assert_refused(generate("Hi", "-m", tmp_path / "cut.gguf"), "truncated", "download it again")
    encoder = tiny_models.write_encoder_only(tmp_path / "bert.gguf")
    assert_refused(generate("Hi", "-m", encoder), "encoder-only", "decoder-only")


def test_a_foreign_or_truncated_library(generate, library, tmp_path):
    import numpy._core._multiarray_umath as foreign

    assert_refused(generate("Hi", "--lib", foreign.__file__), "lacks llama_")
    (tmp_path / "libllama.so").write_bytes(library.path.read_bytes()[:20_000])
    assert_refused(generate("Hi", "--lib", tmp_path), "libllama.so", "--lib")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", ROOT / "cli.py", "--help"]
    outcome = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in outcome.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "pydantic", "rich", "jinja2", "huggingface_hub", "llama_capi"}


def test_bench_counts_what_each_method_decodes(tiny):
    sizes = ("--top-k", 6, "-n", 10, "--repeats", 2, "--context", 100, "--fork-width", 1)
    outcome = cli("bench", "-m", tiny.path, *sizes, "--json")
    results = {result["method"]: result for result in json.loads(outcome.stdout)["results"]}
    counts = {name: (r["rows_per_token"], r["decodes_per_token"]) for name, r in results.items()}
    assert [counts[name] for name in ("greedy", "plain", "two-pass", "exhaustive")] == [
        (1, 1),
        (1, 1),
        (7, 2),
        (6, 1),
    ]
    assert 1 < counts["lazy"][0] < 6
    assert results["greedy"]["overhead"] == 1
    assert "two-pass" in cli("bench", "-m", tiny.path, "--top-k", 2, "--method", "two-pass").stdout


def test_bench_times_a_draft_and_another_library(tiny):
    flags = ["bench", "-m", tiny.path, "--top-k", 6, "-n", 6, "--repeats", 2, "--context", 50]
    flags += ["--method", "draft", "--method", "prose", "--no-memory", "--json"]
    assert_refused(cli(*flags), "--draft-model")
    assert_refused(cli(*flags, "--draft-lookup", "--baseline-lib", "absent"), "absent")
    report = json.loads(cli(*flags, "-md", tiny.path, "--baseline-lib", tiny.library.path).stdout)
    baseline, greedy, _, prose = report["results"]
    assert (baseline["method"], baseline["over_baseline"]) == ("baseline", 1)
    assert baseline["overhead"] == pytest.approx(1 / greedy["over_baseline"])
    assert baseline["rows_per_token"] == 1 < prose["rows_per_token"]
    assert report["setup"]["baseline"] == report["setup"]["library"]


def test_the_benchmarks_look_ahead_methods_write_the_same_text(tiny):
    def text(name):
        settings = methods.settings_for(name, 8, 1, {})
        workload = methods.Workload([72, 105], settings)
        stream = methods.start(name, tiny, LoadOptions(n_ctx=256), workload)
        return [totals.token for totals in islice(stream, 25)]

    assert text("two-pass") == text("exhaustive") == text("lazy") != text("greedy")


def test_the_other_benchmarks_run(tiny):
    def results(*arguments):
        return json.loads(cli("bench", *arguments, "-m", tiny.path, "--json").stdout)["results"]

    assert [row["tokens"] for row in results("memory", "-n", 10)] == [1, 2, 4, 6, 8, 10]
    assert [row["milliseconds"] > 0 for row in results("chain", "-n", 5)] == [True] * 7
    assert [row["gain"] > 0 for row in results("resume", "-n", 30, "--repeats", 1)] == [True] * 3
    host = results("host", "--context", 64, "-n", 4, "--repeats", 1, "--clients", 2)
    assert [(row["requests"], row["rows_per_token"] > 1) for row in host] == [(1, 1), (2, 1)] * 2
    assert [row["measure"] for row in results("startup", "--repeats", 1)][-1] == "generate"


@posix_only
def test_a_closed_stream_is_no_fault(generate):
    assert generate("Hi", "-n", 2, preexec_fn=lambda: os.close(1)).returncode == 0
    assert json.loads(generate("Hi", "-n", 2, "--json", preexec_fn=lambda: os.close(2)).stdout)


def test_the_benchmarks_of_long_texts_run(tiny, tmp_path):
    def results(*arguments):
        outcome = cli("bench", *arguments, "-m", tiny.path, "--json")
        return json.loads(outcome.stdout)["results"]

    assert len(results("manuscript", "-c", 256, "--repeats", 1)) == 2
    assert [row["tokens"] for row in results("rolling", "-c", 256)] == [256, 512, 768, 1024, 1280]
    plain, reusing = results("trimmed", "-c", 2048)
    assert plain["reused"] < 0.5 < reusing["reused"]
    (text := tmp_path / "text").write_text("".join(f"Day {n} was calm. " for n in range(200)))
    assert len(results("joins", "--text", text)) == 4
    assert_refused(cli("bench", "joins"), "--text")
    assert [row["texts"] for row in results("loops", "-n", 20, "--repeats", 2)] == [2, 2]
    same, apart = results("choices", "-n", 10, "--repeats", 1)
    assert same["coherence"] != apart["coherence"]


def test_a_manuscript_is_cut_and_the_text_goes_on(generate, tmp_path):
    (novel := tmp_path / "novel.txt").write_text("It was late. She slept.\r\n\r\n" * 50_000)
    flags = ("--raw", "-f", novel, "-c", 128, "--ignore-eos")
    assert_refused(generate(*flags), "--context-shift")
    outcome = generate(*flags, "--context-shift", "-n", 500)
    assert "cut at --max-tokens 500" in outcome.stderr
    assert "tokens left the window" in outcome.stderr
    assert "context's end" in generate("Hi", "-c", 128, "--ignore-eos").stderr


def test_a_suffix_comes_from_a_flag_or_a_file(generate, tmp_path):
    (after := tmp_path / "after.txt").write_text("The end.\r\n", "utf-8-sig")
    flags = ("Once", "--seed", 1, "-n", 40, "--grammar", 'root ::= ([a-z]{2,5} ".")+')
    text = generate(*flags, "--suffix", "The end.\n").stdout
    assert text.endswith(".\n")
    assert generate(*flags, "--suffix-file", after).stdout == text


def test_several_prompt_files_are_read_in_order_and_a_bare_name_gets_a_hint(tiny, tmp_path):
    (first := tmp_path / "a.txt").write_text("One\n")
    (second := tmp_path / "b.txt").write_text("Two\n\n")
    flags = ("generate", "-m", tiny.path, "--raw", "-n", 0, "--json")
    outcome = cli(*flags, "-f", first, "-f", second)
    assert bytes(json.loads(outcome.stdout)["prompt_token_ids"]) == b"One\n\nTwo\n\n"
    assert f"give -f {first}" in cli(*flags, first).stderr


def test_what_cannot_apply_is_named(tiny):
    flags = ("generate", "Hi", "-m", tiny.path, "-n", 2, "--preset", "prose")
    assert "style is not used" not in cli(*flags, "--raw").stderr
    assert "depth is not used" in cli(*flags, "--depth", 2).stderr
    log = cli(*flags, "--draft-model", tiny.path).stderr
    assert ("drafting is off" in log, "style" in log) == (False, False)
    assert "drafting is off" in cli(*flags, "--draft-model", tiny.path, "--suffix", "End").stderr


def test_help_shows_the_common_options_and_help_all_every_one():
    def options(*arguments):
        return re.findall(r"^  (?:-\w+, )?(--[\w-]+)", cli(*arguments).stdout, re.MULTILINE)

    common, every = options("generate", "--help"), options("generate", "--help-all")
    assert {"--model", "--preset", "--raw"} <= set(common) < set(every)
    assert len(common) == 20
    assert {"--dry-base", "--yarn-beta-slow"} <= set(every)
    assert "soak" not in cli("bench", "--help").stdout
    assert "soak  " in cli("bench", "--help-all").stdout
    for command, names in COMMON_OPTIONS.items():
        assert len(options(command, "-h")) == len(names.split()), command


def test_every_template_of_libllama_is_taken_by_its_name(library):
    names = list(built_in_templates(library))
    assert "chatml" in names
    assert [read_chat_template(Path(name)) for name in names] == names


def test_a_template_may_be_in_a_fence_but_not_in_json(tmp_path):
    (path := tmp_path / "template.txt").write_text("```jinja\n{{ messages }}\n```\n")
    assert read_chat_template(path) == "{{ messages }}"
    path.write_text('{\n "chat_template": "{{ messages }}"}')
    assert_refused(cli("generate", "--chat-template", path, "Hi"), "is JSON")


def test_tune_names_the_install_command_before_it_starts(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['matplotlib'] = None")
    outcome = cli("tune", "--out", tmp_path / "run", env={"PYTHONPATH": tmp_path})
    assert_refused(outcome, "-m pip install 'matplotlib>=", "pyspellchecker>=")
    assert not (tmp_path / "run").exists()
