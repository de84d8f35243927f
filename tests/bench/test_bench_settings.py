"""Benchmarks with settings and sizes other than the usual ones."""

import json

from support.driving import assert_refused, cli


def test_a_method_that_ends_early_is_refused(tiny):
    flags = ("--top-k", 4, "-n", 8, "--repeats", 1, "--no-memory")
    outcome = cli("bench", "-m", tiny.path, *flags, "--method", 'plain:grammar=root ::= "abc"')
    assert_refused(outcome, "ended early")


def test_choices_are_written_with_their_style(tiny):
    flags = ("-n", 10, "--repeats", 1, "--method", "style=", "--method", "style=Be brief.")
    outcome = cli("bench", "choices", "-m", tiny.path, *flags, "--json")
    plain, styled = json.loads(outcome.stdout)["results"]
    assert plain["coherence"] != styled["coherence"]
    assert "style is not used" not in outcome.stderr


def test_the_served_chat_fits_a_small_context(tiny):
    flags = ("-c", 1400, "-t", 1, "--clients", 2, "-n", 400, "--repeats", 1, "--json")
    cached, cold = json.loads(cli("bench", "serve", "-m", tiny.path, *flags).stdout)["chat"]
    assert 700 < cached["cached_tokens"] < cold["tokens"] < 1400


def test_the_report_benchmark_names_the_install_command(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['matplotlib'] = None")
    outcome = cli("bench", "report", "--samples", 1, env={"PYTHONPATH": tmp_path})
    assert_refused(outcome, "-m pip install 'matplotlib>=")


def test_a_sampling_flag_is_used_or_warned_of(tiny):
    flags = ("-m", tiny.path, "-n", 2, "--profile-strength", 1)
    used, unused = (cli("bench", mode, *flags).stderr for mode in ("memory", "cache"))
    assert ("There is no profile" in used, "no effect" in used) == (True, False)
    assert "the sampling flags have no effect" in unused
