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
    ("own", "cpus", "is_steadied"),
    [({}, 0, True), ({}, 9, False), ({"OMP_WAIT_POLICY": "active"}, 0, False), ({"OMP_PLACES": "cores"}, 0, False)],
)
def test_threads_are_bound_and_spin_briefly_if_the_cores_are_all_ours(monkeypatch, tmp_path, own, cpus, is_steadied):
    monkeypatch.setattr("metasched.runners.device_worker.usable_cpus", lambda: set(range(CPU.cores + cpus)))
    environment = _environment(CPU, own, tmp_path)
    assert ("GOMP_SPINCOUNT" in environment, "OMP_PROC_BIND" in environment) == (is_steadied, is_steadied)
