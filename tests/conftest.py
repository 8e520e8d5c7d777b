import gc
import importlib.util
import os
import signal
from contextlib import closing
from functools import partial

import pytest
from hypothesis import HealthCheck, Phase, settings

import metasched as ms
from metasched.hardware.target import resolve_target
from tests.workers import KeptWorkers, LendingPool

# Tests share the cores, and threads that spin while they wait would take them from each other.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1")
# Each full collection walks all that PyTorch and earlier tests have left, and they would take a seventh of the time.
gc.set_threshold(50_000)

# Seeded, so that a failure repeats; not shrunk, since each example runs a compiler.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """Tests that share a fixture of their module run in one process, or each process would make it again."""
    for item in items:
        scopes = {definitions[-1].scope for definitions in item._fixtureinfo.name2fixturedefs.values()}
        if "module" in scopes and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))


def pytest_collection_finish():
    gc.freeze()  # what the tests have imported stays to the end


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            resolve_target("cuda", present=True)
        except ms.TargetError as error:
            pytest.skip(f"needs a GPU: {error}")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Tests leave the user's cache alone, unless one is named. All processes of a run share one."""
    own = tmp_path_factory.getbasetemp()
    os.environ.setdefault(
        "METASCHED_CACHE", str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache")
    )


@pytest.fixture(scope="module")
def kept_workers():
    with closing(KeptWorkers()) as workers:
        yield workers


@pytest.fixture
def warm_workers(kept_workers, monkeypatch, request):
    """The searches of a module share their workers, which keep the environment that they started with.

    They also race only briefly, so this is for tests to which any right kernel will do.
    """
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("metasched.runners.local.Pool", partial(LendingPool, kept_workers.builders))
        monkeypatch.setattr("metasched.search.tuner._MOST_RACE_SECONDS", 0.05)


@pytest.fixture
def db(tmp_path):
    return tmp_path / "tuning.db"


@pytest.fixture
def ctrl_c():
    """Lets SIGINT through, here and in children: a job that a shell starts in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def torch():
    if importlib.util.find_spec("torch") is None:
        pytest.skip("needs PyTorch")
    return importlib.import_module("torch")
