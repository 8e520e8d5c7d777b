from itertools import chain, repeat
from types import SimpleNamespace

import pytest

import metasched as ms
from metasched.codegen import generate
from metasched.codegen.compilers import compile_source
from metasched.runners import cpu
from metasched.runners.device import Contender, Expected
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


@pytest.mark.parametrize("own", [{}, {"OMP_WAIT_POLICY": "active"}, {"OPENBLAS_THREAD_TIMEOUT": "30"}])
def test_blas_stops_spinning_soon_after_a_reference(tmp_path, own):
    assert 2 ** int(_environment(CPU, own, tmp_path)["OPENBLAS_THREAD_TIMEOUT"]) <= 5e6  # cycles


@pytest.mark.parametrize("order", ["ours numpy ours ours", "numpy numpy ours"])
def test_whoever_follows_a_pause_gets_a_turn_to_wake_up(monkeypatch, order):
    events = []

    def turn():
        events.append("turn")
        return 300 if events[-2:] == ["pause", "turn"] else 100

    monkeypatch.setattr(cpu, "_wait_until_idle", lambda: events.append("pause"))
    monkeypatch.setattr(cpu, "_contender", lambda call: Contender(turn, lambda _: turn))
    workload = ms.workload("gemm", m=4, n=8, k=8)
    device, program = cpu.Cpu(workload, Expected.of(workload)), ms.sketches(workload, CPU)[0].sample(0).program()
    contenders = {"ours": device.load(compile_source(generate(program, CPU))), "numpy": device.baseline()}
    assert {contenders[name].sampler(100)() for name in order.split()} == {100}
    assert events.count("turn") == 6  # and nobody else does
