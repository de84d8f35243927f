import os
import signal
import socket
from functools import partial

import pytest
from hypothesis import settings

from entropy_sampler.config.options import LoadOptions
from entropy_sampler.provision.checkpoint import Checkpoint
from entropy_sampler.provision.convert import write_gguf
from entropy_sampler.provision.libraries import open_library
from entropy_sampler.provision.models import resolve_model
from entropy_sampler.runtime import engines as engine_builder
from entropy_sampler.runtime.calibration import LINEAR_COSTS
from entropy_sampler.runtime.sizes import Capacity
from llama_capi import Model

pytest.register_assert_rewrite("support.driving", "support.serving")
from support import tiny as tiny_models  # noqa: E402
from support.browser import PROGRAMS, launched  # noqa: E402
from support.driving import SMOL, assert_nothing_held, given_costs  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only tests that need no model")


def pytest_collection_modifyitems(config, items):
    if config.option.quick:
        slow = [item for item in items if "library" in item.fixturenames]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if "library" not in item.fixturenames]


def pytest_xdist_setupnodes(config):
    if not config.option.quick:
        open_library()  # A first run builds it here, on every core and with its progress in view.


def pytest_configure(config):
    """Each worker gets cores of its own: ggml's threads spin, and would starve the other's."""
    # A suite that is started in the background ignores SIGINT, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if (worker := getattr(config, "workerinput", None)) and hasattr(os, "sched_setaffinity"):
        cores, number = sorted(os.sched_getaffinity(0)), int(worker["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[number :: worker["workercount"]] or cores)


@pytest.fixture(scope="session", autouse=True)
def _no_presets_of_the_users(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENTROPY_SAMPLER_CONFIG", str(tmp_path_factory.mktemp("config")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(scope="session")
def library(request):
    # A first run builds for minutes, so let its progress show.
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        return open_library()


@pytest.fixture(scope="session")
def smol(library):
    with Model(library, resolve_model(SMOL)) as model:
        yield model


@pytest.fixture(scope="session")
def make_tiny(tmp_path_factory):
    def make(quant="F32", **options):
        folder = tiny_models.write_checkpoint(tmp_path_factory.mktemp("tiny"), **options)
        write_gguf(Checkpoint(folder, "tiny"), folder / "tiny.gguf", quant)
        return folder / "tiny.gguf"

    return make


@pytest.fixture(scope="session")
def tiny(library, make_tiny):
    with Model(library, make_tiny()) as model:
        yield model


@pytest.fixture
def make_engine():
    """Every test that uses it also checks that no cell or sequence id leaked.

    The decode costs are given, so that no count of rows depends on a timing.
    """
    engines = []

    def make(model, n_ctx=512, draft=None, costs=LINEAR_COSTS, drafts=None, **capacity):
        options = LoadOptions(n_ctx=n_ctx, draft_model=draft and str(draft)).updated(drafts or {})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(engine_builder, "StoredCosts", partial(given_costs, model, costs))
            engines.append(engine_builder.open_engine(model, options, Capacity(**capacity)))
        return engines[-1]

    yield make
    for engine in engines:
        assert_nothing_held(engine)
        engine.context.close()


@pytest.fixture
def dead_url():
    """A loopback port of ours that refuses connections."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.fixture(scope="module")
def browser():
    with launched("chromium") as started:
        yield started


@pytest.fixture(scope="module", params=PROGRAMS)
def each_browser(request):
    with launched(request.param) as started:
        yield started
