"""The default thread count, on simulated processors."""

import os
import sys

import pytest

from entropy_sampler.provision import machine

count_cores = machine.performance_cores.__wrapped__


@pytest.mark.parametrize(
    ("listed", "allowed", "usable", "expected"),
    [
        ("0-11", range(20), 14, 6),
        ("0-3,6", range(20), 14, 3),
        ("0-11", range(10, 20), 9, 1),
        ("0-11", range(12, 20), 8, 8),
        ("0-11", range(20), 2, 2),
        (None, range(20), 14, 14),
    ],
)
def test_linux_leaves_out_efficiency_cores(
    tmp_path, monkeypatch, listed, allowed, usable, expected
):
    for cpu in range(12):
        (folder := tmp_path / f"system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu & ~1}-{cpu | 1}\n")
    if listed:
        (tmp_path / "cpu_core").mkdir()
        (tmp_path / "cpu_core/cpus").write_text(f"{listed}\n")
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    monkeypatch.setattr(machine, "_DEVICES", tmp_path)
    monkeypatch.setattr(machine, "usable_cores", lambda: usable)
    assert count_cores() == expected


@pytest.mark.parametrize(("answer", "expected"), [("6", 6), ("", 10)])
def test_a_mac_leaves_out_efficiency_cores(monkeypatch, answer, expected):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(machine, "command_output", lambda *_: answer)
    monkeypatch.setattr(machine, "usable_cores", lambda: 10)
    assert count_cores() == expected
