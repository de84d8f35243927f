"""Sweeps on the real library: stored, killed, widened, refused, and spread over a cluster."""

import json
import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.driving import ROOT, alone, assert_refused, cli, feed, posix_only, start_cli
from support.tiny import write_adapter

from entropy_sampler.config.options import LoadOptions
from entropy_sampler.config.presets import migrate_settings
from entropy_sampler.config.settings import Settings
from entropy_sampler.engine.request import Request
from entropy_sampler.errors import EntropySamplerError, TuningError
from entropy_sampler.files.prompts import Prompt
from entropy_sampler.prompt.encoder import PromptEncoder
from entropy_sampler.prompt.inputs import ChatPrompt, RawPrompt
from entropy_sampler.provision.identity import model_fingerprint
from entropy_sampler.tuning import cluster
from entropy_sampler.tuning.batches import run_tasks
from entropy_sampler.tuning.grid import parse_axes
from entropy_sampler.tuning.options import TuneOptions
from entropy_sampler.tuning.plan import load_plan
from entropy_sampler.tuning.reporting import report
from entropy_sampler.tuning.store import Key, open_store
from entropy_sampler.tuning.sweep import Sweep
from llama_capi import Context, Model

PROMPTS = [Prompt("A tale."), Prompt("Once", raw=True), Prompt("2 + 2?", answers=("4",))]


def sweep(model, folder, grid="alpha=0,1", prompts=PROMPTS, tokens=12, preset=None, **tuning):
    with open_store(folder) as store:
        Sweep(
            options=LoadOptions(model=model and str(model), n_ctx=256, threads=1),
            tuning=TuneOptions().updated(tuning),
            prompts=prompts,
            preset=preset,
            changes={"max_tokens": tokens, "fork_width": 1},  # So that rows can be compared.
            axes=parse_axes([grid]),
            rivals=["xtc"],
        ).run(store)
        plan = load_plan(store)
        return plan, store.samples(), store.scores(plan.scorer_fingerprint)


def test_each_sample_is_what_its_settings_write_alone_and_its_score_is_the_scorers(
    tiny, make_tiny, make_engine, tmp_path
):
    scorer_path = make_tiny(rope_theta=50.0)
    plan, samples, scores = sweep(tiny.path, tmp_path, scorer=str(scorer_path))
    assert (len(samples), len(scores)) == (5 * 3 * 2, 5 * 2 * 2)
    assert len({sample.seed for sample in samples.values()}) == 3 * 2
    engine, encoder = make_engine(tiny), PromptEncoder(tiny, 512)
    prompts = [
        encoder.tokenize(RawPrompt([p.text]))
        if p.raw
        else encoder.tokenize(ChatPrompt([{"role": "user", "content": p.text}]))
        for p in PROMPTS
    ]
    for key, sample in samples.items():
        settings = plan.configurations[plan.settings_ids.index(key.settings)].settings
        run = alone(engine, prompts[key.prompt], **vars(replace(settings, seed=sample.seed)))
        gate = settings.confidence_threshold
        gated = sum(gate < 1 and step.candidates[0].p >= gate for step in run.steps)
        assert (sample.text, sample.rows) == (run.result.text, run.result.stats.rows)
        assert sample.gated_steps == gated

    with Model(tiny.library, scorer_path) as scorer:
        context = Context(scorer, n_ctx=256, flash_attn=False, cache_type="f32")
        for key, score in scores.items():
            context.remove_sequence(0)
            row, total = feed(context, prompts[key.prompt]), 0.0
            tokens = scorer.vocab.tokenize(samples[key].text)
            for token in tokens:
                total += row[token] - np.logaddexp.reduce(row)
                row = feed(context, [token])
            assert score == (pytest.approx(total, abs=0.01), len(tokens))


def test_batches_stay_full_and_a_prompt_is_read_once(tiny, make_engine, monkeypatch):
    engine, sizes = make_engine(tiny, parallel=4, cached_prefixes=4), []
    decode = engine.context.decode
    monkeypatch.setattr(engine.context, "decode", lambda b: (sizes.append(len(b)), decode(b)))
    settings = Settings(ignore_eos=True, max_tokens=11, confidence_threshold=0)
    tasks = [(Key(0, 0, n), Request(list(range(50)), settings)) for n in range(12)]
    outcomes = list(run_tasks(engine, tasks))
    assert sorted(outcome.sample.key for outcome in outcomes) == [key for key, _ in tasks]
    assert sizes == [50] + [4] * 30
    assert {outcome.sample.gated_steps for outcome in outcomes} == {11}


def test_scoring_reads_a_prompt_once(tiny, make_engine, monkeypatch):
    engine, sizes = make_engine(tiny, parallel=4, cached_prefixes=4), []
    decode = engine.context.decode
    monkeypatch.setattr(engine.context, "decode", lambda b: (sizes.append(len(b)), decode(b)))
    texts = [[*range(50), *[60 + n] * 10] for n in range(5)]
    requests = [Request(text, Settings(max_tokens=0), scores_from=50) for text in texts]
    outcomes = run_tasks(engine, [(Key(0, 0, n), each) for n, each in enumerate(requests)])
    assert [outcome.score.tokens for outcome in outcomes] == [10] * 5
    assert sizes == [60, 4 * 11]


def test_a_wider_grid_and_more_seeds_reuse_what_is_there(tiny, tmp_path):
    _, before, _ = sweep(tiny.path, tmp_path / "run")
    moved = shutil.copy(tiny.path, tmp_path / "moved.gguf")
    plan, after, scores = sweep(moved, tmp_path / "run", "alpha=1,0.5,0", PROMPTS[::-1], seeds=3)
    assert len(after) == 7 * 3 * 3
    assert before.items() <= after.items()  # With their timings, so none was written again.
    assert (plan.prompts, set(scores)) == (PROMPTS, set(plan.keys_to_score()))


def test_a_folder_is_never_mixed_or_overwritten(tiny, make_tiny, tmp_path):
    run = tmp_path / "run"
    with pytest.raises(EntropySamplerError, match="needs 500 more"):
        sweep(tiny.path, run, prompts=PROMPTS[:2], tokens=500)
    plan, _, _ = sweep(tiny.path, run)
    with pytest.raises(EntropySamplerError, match="logit_bias"):
        sweep(tiny.path, run, 'logit_bias=[{"9999": 1}]')
    with open_store(run) as store:
        assert load_plan(store) == plan
    with pytest.raises(TuningError, match="another model"):
        sweep(make_tiny(rope_theta=50.0), run)
    with pytest.raises(TuningError, match=r"other prompts: '2 \+ 2\?'"):
        sweep(tiny.path, run, prompts=PROMPTS[:2])
    with pytest.raises(TuningError, match="holds other files"):
        sweep(tiny.path, tmp_path)
    with open_store(run), pytest.raises(TuningError, match="another process"):
        sweep(tiny.path, run)
    with closing(sqlite3.connect(run / "run.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(TuningError, match="format version 2"):
        sweep(tiny.path, run)
    (run / "run.sqlite").write_text("My novel. " * 99)
    with pytest.raises(TuningError, match="not a database"):
        sweep(tiny.path, run)
    assert (run / "run.sqlite").read_text() == "My novel. " * 99


def test_a_run_of_format_1_opens_whole(tmp_path):
    with closing(sqlite3.connect(tmp_path / "run.sqlite")) as database:
        database.executescript((ROOT / "tests/fixtures/tuning-run-1.sql").read_text("utf-8"))
    with open_store(tmp_path) as store:
        findings, *_ = report(store, 0.3, None)
        settings = [row.configuration.settings for row in findings.rows]
        assert store.settings_ids(settings) == [1, 2, 3]
    assert (len(findings.samples), len(findings.scores), findings.unfinished_prompts) == (9, 6, 0)
    assert (settings[1].alpha, findings.plan.prompts) == (0.5, PROMPTS)


def test_a_run_of_the_first_release_resumes_on_its_model_and_settings(tiny, tmp_path, monkeypatch):
    _, before, _ = sweep(tiny.path, tmp_path)
    with closing(sqlite3.connect(tmp_path / "run.sqlite")) as database, database:
        for name in migrate_settings({}, 1):
            database.execute(f"UPDATE settings SET json = json_remove(json, '$.{name}')")
        database.execute("DELETE FROM facts WHERE name IN ('date', 'reasoning')")
    monkeypatch.delenv("ENTROPY_SAMPLER_MODEL", raising=False)
    monkeypatch.setattr("entropy_sampler.tuning.store._FIRST_DEFAULT_MODEL", str(tiny.path))
    monkeypatch.setattr("entropy_sampler.tuning.store._FIRST_DEFAULT_FILE", tiny.path.name)
    monkeypatch.setattr("entropy_sampler.provision.models.DEFAULT_MODEL", "absent.gguf")
    plan, after, _ = sweep(None, tmp_path, preset="default")
    assert after == before
    assert not any(each.settings.loop_guard for each in plan.configurations)


def test_a_run_from_before_future_scores_resumes_with_the_default_that_it_had(tiny, tmp_path):
    (tmp_path / "p.txt").write_text("A tale.\nA poem.\n")
    command = ["tune", "-m", tiny.path, "--prompts", tmp_path / "p.txt", "--out", tmp_path / "run"]
    command += ["--rivals", "none", "--grid", "top_k=5", "-n", 8, "--seeds", 1]
    assert cli(*command, "--alpha", -0.5).returncode == 0
    with closing(sqlite3.connect(tmp_path / "run/run.sqlite")) as database, database:
        database.execute("UPDATE settings SET json = json_remove(json, '$.future_score')")
    assert "4 samples, 4 stored" in cli(*command).stderr


def test_a_run_whose_settings_name_the_scout_resumes_or_at_least_reports(tiny, tmp_path):
    _, before, _ = sweep(tiny.path, tmp_path)
    with closing(sqlite3.connect(tmp_path / "run.sqlite")) as database, database:
        named = "json_set(json, '$.use_scout', json('true'), '$.scout_veto', 0.0)"
        database.execute(f"UPDATE settings SET json = {named}")
    assert sweep(tiny.path, tmp_path)[1] == before
    with open_store(tmp_path) as store:
        store.set_fact("scout", {"name": "small.gguf", "fingerprint": "1"})
        assert report(store, None, None)[0].samples == before
    assert "with small.gguf as scout" in (tmp_path / "report.html").read_text()
    with pytest.raises(TuningError, match="--report-only"):
        sweep(tiny.path, tmp_path)


def test_a_run_keeps_to_its_date_and_reasoning(tiny, tmp_path):
    (tmp_path / "p.txt").write_text("A tale.\nA poem.\n")
    command = ["tune", "-m", tiny.path, "--prompts", tmp_path / "p.txt", "--out", tmp_path / "run"]
    command += ["--rivals", "asked", "--grid", "negative_prompt=Dull", "-n", 20, "--seeds", 1]
    assert cli(*command, "--date", "2001-02-03").returncode == 0
    assert len({row[4] for row in stored(tmp_path / "run")}) == 6
    assert "6 stored" in cli(*command).stderr
    assert_refused(cli(*command, "--date", "2001-02-04"), "another --date")
    assert_refused(cli(*command, "--divergence", 1), "bench choices")
    assert_refused(cli(*command, "--reasoning", "on"), "another --reasoning")


def stored(folder):
    try:
        with closing(sqlite3.connect(f"file:{folder}/run.sqlite?mode=rw", uri=True)) as database:
            return database.execute("SELECT * FROM samples").fetchall()
    except sqlite3.OperationalError:
        return []


def test_after_a_kill_the_same_command_carries_on(tiny, tmp_path):
    (tmp_path / "p.txt").write_text("A tale.\nA poem.\n")
    run = tmp_path / "run"
    command = ["tune", "-m", tiny.path, "--prompts", tmp_path / "p.txt", "--out", run, "-n", 30]
    command += ["--rivals", "min-p", "--seeds", 4, "-t", 1, "-np", 2, "--json"]
    with start_cli(*command) as process:
        while len(stored(run)) < 3 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    survivors = stored(run)
    assert 3 <= len(survivors) < 136
    outcome = cli(*command)
    assert f"136 samples, {len(survivors)} stored" in outcome.stderr
    assert len(stored(run)) == 136
    assert set(survivors) < set(stored(run))
    results = json.loads(outcome.stdout)
    assert results == json.loads((run / "results.json").read_text())
    assert len(results["configurations"]) == 17
    assert_refused(cli("tune", "--report-only", "--out", tmp_path / "none"), "there is no run")


@posix_only
def test_on_a_cluster_every_sample_arrives_once_though_a_worker_is_killed(tiny, make_engine):
    from distributed import LocalCluster

    settings = Settings(ignore_eos=True, max_tokens=40)
    tasks = [(Key(0, 0, n), Request([1, 2, 3], replace(settings, seed=n))) for n in range(64)]
    options = LoadOptions(model=str(tiny.path), n_ctx=256, threads=1)
    assignment = cluster.Assignment(options, model_fingerprint(tiny.path), parallel=2)
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as local,
        cluster.connect(local.scheduler_address) as client,
    ):
        workers, outcomes = client.run(os.getpid), []
        for outcome in cluster.run_on_cluster(client, assignment, tasks):
            outcomes.append(outcome)
            if len(outcomes) == 3:
                busy = next(worker for worker, keys in client.processing().items() if keys)
                os.kill(workers[busy], signal.SIGKILL)
        assert busy not in client.nthreads()
        with pytest.raises(TuningError, match=r"on a worker: .* is not the model"):
            list(cluster.run_on_cluster(client, replace(assignment, fingerprint=""), tasks[:1]))
    here = run_tasks(make_engine(tiny, parallel=8), tasks)
    assert sorted((o.sample.key, o.sample.text) for o in outcomes) == sorted(
        (o.sample.key, o.sample.text) for o in here
    )


def test_a_worker_in_another_folder_finds_the_draft_model_and_the_adapter(
    tiny, tmp_path, monkeypatch
):
    from distributed import LocalCluster

    (here := tmp_path / "here").mkdir()
    shutil.copy(tiny.path, here / "draft.gguf")
    write_adapter(here / "lora.gguf")
    options = LoadOptions(model=str(tiny.path), n_ctx=256, threads=1, draft_model="draft.gguf")
    options = replace(options, lora=("lora.gguf",), lora_scaled=("lora.gguf:0.00001",))
    settings = Settings(ignore_eos=True, max_tokens=8, seed=1)
    tasks = [(Key(0, 0, 0), Request([1, 2, 3], settings))]
    with (
        LocalCluster(
            n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as local,
        cluster.connect(local.scheduler_address) as client,
    ):
        monkeypatch.chdir(here)
        assignment = cluster.assign(options, tiny.path, parallel=1)
        (outcome,) = cluster.run_on_cluster(client, assignment, tasks)
    assert outcome.sample.tokens == 8


def test_the_sweep_benchmark_runs(tiny):
    flags = ("-m", tiny.path, "-t", 1, "--clients", 2, "-n", 150, "--repeats", 1, "--json")
    speeds = json.loads(cli("bench", "sweep", *flags).stdout)["results"]
    assert [row["tokens_per_second"] > 0 for row in speeds] == [True, True]


def test_a_scheduler_that_is_killed_is_one_error(tiny, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("dask"), "scheduler", "--host", "127.0.0.1"]
    command += ["--port", str(port), "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    flags = ("-m", tiny.path, "--out", tmp_path / "run", "--scheduler", f"tcp://127.0.0.1:{port}")
    with subprocess.Popen(command) as scheduler, start_cli("tune", *flags) as process:
        try:
            assert any(b"Waiting for a worker" in line for line in process.stderr)
            scheduler.kill()
            lines = process.stderr.read().decode().splitlines()
        finally:
            scheduler.kill()
            process.kill()
    assert len(lines) == 1, lines
    assert re.match("error: the cluster.*Repeat the command to resume", lines[0])
