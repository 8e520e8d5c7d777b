"""How this machine's GPUs are shared out. The driver and the devices are simulated."""

import os
import threading
import time
from collections import Counter
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import metasched as ms
from metasched.codegen.source import Binary, Source
from metasched.hardware import target as targets
from metasched.runners import Equipment, LocalFarm, LocalRunner, device_worker
from metasched.runners.device import Expected
from metasched.search.interfaces import Failure, FailureKind
from tests.simulation import CARD, WORKLOAD, EchoBuilder, SimulatedRunner, make_task, run
from tests.support import CPU, descendants, is_running, stored

MODELS = {"0": b"Big card", "1": b"Big card", "2": b"Small card"}
ATTRIBUTES = {75: 8, 76: 6, 16: 2, 97: 99 * 1024, 39: 1536, 87: 64}


def visible():
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(MODELS)).split(",")


def answer(pointer, value):
    pointer._obj.value = value


@pytest.fixture(autouse=True)
def three_gpus(monkeypatch):
    driver = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGetCount=lambda out: answer(out, len(visible())),
        cuDriverGetVersion=lambda out: answer(out, 13000),
        cuDeviceGet=answer,
        cuDeviceGetAttribute=lambda out, number, device: answer(out, ATTRIBUTES[number]),
        cuDeviceGetName=lambda name, size, device: setattr(name, "value", MODELS[visible()[device.value]]),
        cuDeviceTotalMem_v2=lambda out, device: answer(out, 2**36),
    )
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(targets, "cuda_driver", lambda: driver)
    monkeypatch.setattr(targets, "_has_cupy", lambda: True)
    targets.local_gpus.cache_clear()
    yield
    targets.local_gpus.cache_clear()


def test_each_gpu_measures_one_thing_at_a_time_and_records_name_it(db):
    busy, most, both_busy = Counter(), Counter(), threading.Event()

    class Counting(SimulatedRunner):
        def measure(self, *args):
            busy[gpu := self.target.selector] += 1
            most[gpu] = max(most[gpu], busy[gpu])
            if len(+busy) == 2:
                both_busy.set()
            assert both_busy.wait(60)
            time.sleep(0.005)
            busy[gpu] -= 1
            return super().measure(*args)

    with pytest.warns(ms.TuningWarning, match="Only Big card"):
        farm = LocalFarm("cuda", equipment=Equipment(Counting, EchoBuilder))
    run([make_task(workload, farm.target) for workload in (WORKLOAD, ms.workload("GMM:0"))], 16, db=db, farm=farm)
    assert most == {"0": 1, "1": 1} and {station[-5:] for station in stored(db, "station")} == {"GPU 0", "GPU 1"}


@pytest.mark.parametrize(("variable", "device", "gpu"), [("1", None, "GPU 1"), ("2,0", "small", "GPU 2")])
def test_only_the_chosen_gpus_are_used(db, monkeypatch, variable, device, gpu):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    farm = LocalFarm("auto", device, Equipment(SimulatedRunner, EchoBuilder))
    run([make_task(target=farm.target)], 6, db=db, farm=farm)
    assert {station[-5:] for station in stored(db, "station")} == {gpu}


def test_an_unknown_model_is_refused_with_those_there_are():
    with pytest.raises(ms.TargetError, match=r"is called 'Huge'; it has 2 × Big card .*; 1 × Small card"):
        ms.tune(WORKLOAD, db=None, device="Huge")


class Measurers:
    """In the place of a GPU's. A measurement gives what the worker knows, or crashes it."""

    def __init__(self, target):
        self.shapes, self.is_lenient = {}, False

    def open(self, number, workload, expected, others):
        self.shapes = {key: self.shapes[key] for key in others}
        checker = Expected.read(expected).ordinary
        self.shapes[number], self.is_lenient = checker.inputs[0].shape, checker.windows[0].doubt is not None

    def call(self, number, method, binary, best_us):
        if binary.image == b"crash":
            os.abort()
        if binary.image == b"wrong" or (binary.image == b"rounded" and not self.is_lenient):
            return Failure(FailureKind.WRONG)
        return SimpleNamespace(
            is_lenient=self.is_lenient,
            pid=os.getpid(),
            gpu=os.environ["CUDA_VISIBLE_DEVICES"],
            shape=self.shapes[number],
            held=len(self.shapes),
        )


def measured(runner, image=b""):
    return runner.measure(Binary(Source("sm_86", "", (), ()), image), None)


def small_runner(rows, gpu=0):
    return closing(LocalRunner(ms.workload("softmax", m=rows, n=8), targets.local_gpus()[gpu]))


def test_after_one_faulty_kernel_a_spare_process_is_kept_ready(monkeypatch):
    monkeypatch.setattr(device_worker, "Measurers", Measurers)
    before = set(descendants(os.getpid()))
    with small_runner(1) as runner:
        assert measured(runner, b"crash").kind == "crash"
        second, started = measured(runner).pid, set(descendants(os.getpid())) - before
        assert measured(runner, b"crash").kind == "crash"
        assert measured(runner).pid in started - {second}
    assert not any(map(is_running, set(descendants(os.getpid())) - before))


def test_a_large_reference_allows_for_rounding_only_once_a_kernel_needs_that(monkeypatch):
    monkeypatch.setattr(device_worker, "Measurers", Measurers)
    monkeypatch.setattr(device_worker, "_STRICT_BYTES", 256)
    with small_runner(1) as small, small_runner(16) as large:
        assert measured(small).is_lenient and not measured(large).is_lenient
        assert measured(large, b"rounded").is_lenient and measured(large, b"wrong").kind == "wrong result"


def test_each_gpu_has_one_process_for_all_workloads_with_references_from_others(monkeypatch):
    monkeypatch.setattr(device_worker, "Measurers", Measurers)
    with small_runner(1) as first, small_runner(2, gpu=1) as elsewhere:
        with small_runner(3) as second:
            one, two, other = map(measured, (first, second, elsewhere))
        assert one.pid == two.pid != other.pid and (one.gpu, other.gpu) == ("0", "1")
        assert [each.shape[0] for each in (one, two, other)] == [1, 3, 2]
        with small_runner(4) as third:
            assert measured(third).held == two.held == 2


@pytest.mark.parametrize(("target", "trials", "warmed"), [(CARD, None, [24]), (CARD, 0, [1]), (CPU, None, [])])
def test_a_gpu_has_builders_started_ahead_but_no_more_than_it_can_use(monkeypatch, target, trials, warmed):
    monkeypatch.setattr("metasched.runners.farm.usable_cores", lambda: 224)
    monkeypatch.setattr("metasched.runners.local.LocalBuilder.warm_up", (calls := Mock()))
    with closing(LocalFarm(target)) as farm:
        farm.warm_up(trials)
    assert [call.args[0] for call in calls.call_args_list] == warmed
