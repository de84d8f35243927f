"""Getting a library: the order of search, the choice of kind, and the cache's guarantees."""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import pytest
from support.driving import assert_refused, cli
from support.fake_hub import FakeHub

from entropy_sampler import LibraryError
from entropy_sampler.provision import builds, libraries, machine, native
from entropy_sampler.provision.builds import Build
from entropy_sampler.provision.cache import make_once


@pytest.fixture
def home(library, tmp_path, monkeypatch, dead_url):
    monkeypatch.setenv("GITHUB_API_URL", dead_url)
    monkeypatch.setenv("ENTROPY_SAMPLER_HOME", str(tmp_path))
    monkeypatch.delenv("LLAMA_CPP_LIB", raising=False)
    monkeypatch.setattr(builds, "gpu_backends", list)
    return tmp_path


def link_prefix(prefix, library):
    prefix.mkdir(parents=True)
    (prefix / "lib").symlink_to(library.path.parent)
    return prefix


def doctor(*arguments, **options):
    return json.loads(cli("doctor", "--json", *arguments, **options).stdout)["library"]


def test_the_flag_wins_then_the_variable_then_the_cache_then_the_system(home, library):
    flag, variable, conda = (link_prefix(home / name, library) for name in ("f", "v", "c"))
    env = {"CONDA_PREFIX": conda, "LD_LIBRARY_PATH": None}
    assert doctor(env=env)["path"].startswith(str(conda))
    cached = link_prefix(home / "libraries/prebuilt", library)
    assert doctor(env=env)["path"].startswith(str(cached))
    env["LLAMA_CPP_LIB"] = variable
    assert doctor(env=env)["path"].startswith(str(variable))
    assert doctor("--lib", flag, env=env)["path"].startswith(str(flag))


def test_setup_chooses_among_cached_libraries(home, library):
    for name in ("prebuilt", native.folder_name()):
        link_prefix(home / "libraries" / name, library)
    assert doctor()["source"] == "native"
    assert cli("setup", "prebuilt").stdout.strip() == doctor()["path"]
    assert doctor()["source"] == "prebuilt"


@pytest.mark.skipif(not native.can_patch(), reason="the patch is for x86-64")
def test_an_unpatched_build_is_used_and_doctor_names_the_faster_one(home, library):
    old = link_prefix(home / "libraries" / native.folder_name(patched=False), library)
    assert doctor()["path"].startswith(f"{old}/")
    assert "setup native" in cli("doctor").stdout
    new = link_prefix(home / "libraries" / native.folder_name(), library)
    assert doctor()["path"].startswith(f"{new}/")
    assert cli("setup", "native", "--no-patch").stdout.startswith(f"{old}/")
    assert doctor()["path"].startswith(f"{old}/")
    assert cli("setup", "native").stdout.strip() == doctor()["path"] != str(old)


@pytest.mark.skipif(not native.can_patch(), reason="the patch is for x86-64")
def test_a_compiler_that_fails_on_the_patch_builds_without_it(home, library, monkeypatch):
    def build(draft, _scratch, *, patched, **_):
        if patched:
            raise LibraryError("the compiler is too old")
        link_prefix(draft, library)

    monkeypatch.setattr(native, "build", build)
    assert builds.install_best_build().lacks_patch


def test_other_processors_get_no_patch(monkeypatch):
    monkeypatch.setattr(native.platform, "machine", lambda: "aarch64")
    assert native.folder_name() == native.folder_name(patched=False)


def test_an_unusable_system_library_is_skipped(home, library, monkeypatch, capsys):
    (home / "libllama.so").write_text("old")
    good = link_prefix(home / "good", library)
    monkeypatch.setattr(libraries, "_system_folders", lambda: [home, good])
    assert libraries.find_library().path.is_relative_to(good)
    assert "Skipping" in capsys.readouterr().err


CPU_WITHOUT_COMPILER = [Build("release"), Build("conda-forge")]


@pytest.mark.parametrize(
    ("platform", "processor", "compiler", "nvidia", "tried"),
    [
        ("linux", "x64", None, False, []),
        ("win32", "x64", "g++", False, []),
        ("win32", "x64", None, True, [Build("release", "cuda"), Build("conda-forge", "cuda")]),
        ("darwin", "x64", None, False, []),
        (
            "darwin",
            "arm64",
            None,
            False,
            [Build("release", "metal"), Build("conda-forge", "metal")],
        ),
        ("linux", "x64", "c++", False, [Build("native", patched=True), Build("release")]),
        ("linux", "arm64", "c++", False, [Build("release"), Build("native")]),
    ],
)
def test_what_a_first_run_tries(monkeypatch, platform, processor, compiler, nvidia, tried):
    def fail(build, **_):
        calls.append(build)
        raise LibraryError("no")

    calls = []
    monkeypatch.setattr(Build, "install", fail)
    monkeypatch.setattr(machine, "find_compiler", lambda: compiler)
    monkeypatch.setattr(machine, "has_nvidia_gpu", lambda: nvidia)
    monkeypatch.setattr(machine, "gpu_vendors", set)
    monkeypatch.setattr(machine, "architecture", lambda: processor)
    monkeypatch.setattr(native, "can_patch", lambda: processor == "x64")
    monkeypatch.setattr("ctypes.util.find_library", lambda _: None)
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    monkeypatch.setattr(sys, "platform", platform)
    with pytest.raises(LibraryError):
        builds.install_best_build()
    if compiler == "c++":
        assert (calls[:2], calls[-1]) == (tried, Build("conda-forge"))
    else:
        assert calls == [*tried, *CPU_WITHOUT_COMPILER]


def test_a_failed_build_falls_back_and_a_failed_rebuild_keeps_the_old_one(
    home, library, monkeypatch
):
    def fail(draft, _scratch, **_):
        link_prefix(draft, library)
        raise LibraryError("the compiler is too old")

    monkeypatch.setattr(native, "build", fail)
    link_prefix(home / "libraries/prebuilt", library)
    assert builds.install_best_build().kind == libraries.find_library().source == "prebuilt"
    link_prefix(home / "libraries" / native.folder_name(), library)
    with pytest.raises(LibraryError):
        builds.native_build().install(force=True)
    assert libraries.find_library().source == "native"


def test_a_native_build_without_a_compiler_or_a_network(home, dead_url):
    assert_refused(cli("setup", "native", env={"CXX": "absent"}), "compiler", "setup prebuilt")
    env = {"CXX": sys.executable, "PIP_INDEX_URL": dead_url}
    assert_refused(cli("setup", "native", env=env), "network", "--lib")


def test_a_source_with_the_wrong_checksum_is_not_unpacked(home):
    class Index(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(f'<a href="/file">{native._ARCHIVE}</a>'.encode())

    server = FakeHub()
    server.RequestHandlerClass = Index
    outcome = cli("setup", "native", env={"CXX": sys.executable, "PIP_INDEX_URL": server.url})
    server.stop()
    assert_refused(outcome, "checksum")
    assert not list(home.rglob("*.tar.gz"))


def test_a_killed_maker_leaves_no_target_and_the_next_starts_clean(tmp_path):
    code = (
        "import os, pathlib, sys; from entropy_sampler.provision.cache import make_once\n"
        "make_once(pathlib.Path(sys.argv[1]), lambda draft, _: (draft.mkdir(), os._exit(9)))"
    )
    target = tmp_path / "target"
    assert subprocess.run([sys.executable, "-c", code, target], check=False).returncode == 9
    assert not target.exists()
    make_once(target, lambda draft, _: draft.write_text("whole"))
    assert target.read_text() == "whole"
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.skipif(sys.platform != "linux", reason="affinity masks are Linux's")
def test_threads_follow_the_affinity_mask():
    one_core = {min(os.sched_getaffinity(0))}
    outcome = cli("doctor", "--json", preexec_fn=lambda: os.sched_setaffinity(0, one_core))
    assert json.loads(outcome.stdout)["threads"] == 1
