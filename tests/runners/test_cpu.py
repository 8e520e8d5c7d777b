from itertools import chain, repeat
from types import SimpleNamespace

import pytest

from metasched.runners import cpu
from metasched.runners.device_worker import _environment
from tests.support import CPU


@pytest.mark.parametrize(
    ("microseconds", "steady"), [([7500, 4000, 200, 90, 60], 30), ([7500, 4000, 1100, 800, 600], 350), ([], 9000)]
)
def test_a_sample_is_of_the_steady_state_whatever_the_first_calls_took(monkeypatch, microseconds, steady):
    clock, durations = SimpleNamespace(now=0.0), chain(microseconds, repeat(steady))
    monkeypatch.setattr(cpu, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def call():
        clock.now += next(durations) * 1e-6

    contender = cpu._contender(call)
    assert contender.sampler(min(contender.once(), contender.once()))() == pytest.approx(steady)


@pytest.mark.parametrize(
    ("own", "spins"), [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, None)]
)
def test_waiting_threads_soon_give_up_their_cores_unless_the_user_says_otherwise(tmp_path, own, spins):
    assert _environment(CPU, own, tmp_path).get("GOMP_SPINCOUNT") == spins
