import gc
import importlib.util
import os
import signal

import pytest
from hypothesis import HealthCheck, Phase, settings

import metasched as ms
from metasched.hardware.target import resolve_target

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


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            resolve_target("cuda", present=True)
        except ms.TargetError as error:
            pytest.skip(f"needs a GPU: {error}")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Tests leave the user's cache alone, unless one is named."""
    os.environ.setdefault("METASCHED_CACHE", str(tmp_path_factory.mktemp("cache")))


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
