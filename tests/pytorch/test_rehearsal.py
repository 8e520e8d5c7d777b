"""A search's finalists compete again within the run that they will be part of."""

import pytest
import torch
from torch import nn

import metasched as ms
from metasched.api.tuning import Result, search_all
from metasched.database import Database, Winner
from metasched.hardware.target import resolve_target
from metasched.pytorch import compiler, rehearsal, trials
from metasched.pytorch.plans import Plan
from tests.pytorch.support import assert_agree, compiled
from tests.support import CPU, valid_sample

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class Recorder(nn.Module):
    """Each call fills the next row of its history. A further call would be out of range."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(512, 512, bias=False) for _ in range(6))
        self.history, self.place = nn.Buffer(torch.zeros(3, 512)), nn.Buffer(torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        self.history.index_copy_(0, self.place, x)
        self.place.add_(1)
        return x


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def finalists(monkeypatch):
    """Each search gives three for a product, of 1, 1.1 and 1.2 µs. The launches of a run are noted in `launched`."""

    def kernel(workload, target, number):
        sketch = ms.sketches(workload, target)[0]
        traces = {(x := valid_sample(sketch, target, seed)).trace: x for seed in range(12 if number else 1)}
        trace, schedule = list(traces.items())[number]
        return ms.Kernel(workload, target, ms.build(schedule, target)._binary, trace, 1 + number / 10, "generated")

    def searched(workloads, _, request, report):
        for workload in workloads:
            count = 3 if workload.name.startswith("gemm") else 1
            winner, *rivals = (kernel(workload, request.target, number) for number in range(count))
            with Database(request.db) as database:
                database.offer_winner(workload, request.target, Winner(winner.trace, 1, winner._source))
            yield Result(winner, None, None, rivals)

    def noted(self, inputs, launch=Plan.__call__):
        launched.append([getattr(step.function, "latency_us", None) for step in self.steps])
        return launch(self, inputs)

    launched = []
    monkeypatch.setattr(compiler, "search_all", lambda *args: list(searched(*args)))
    monkeypatch.setattr(compiler, "share_of_budget", lambda *_: 1 / 2)
    monkeypatch.setattr(Plan, "__call__", noted)
    return launched


def plant_times(monkeypatch, launched, time_of):
    def timed(function, inputs, device):
        launched.clear()
        for _ in range(5):
            function(*inputs)
        return trials.Time(1, time_of(launched[-1]) if launched else 1)

    monkeypatch.setattr(trials, "timed", timed)


def product_times(report):
    return [kernel.latency_us for kernel, _ in report.taken if kernel.workload.name.startswith("gemm")]


@DEVICES
@pytest.mark.parametrize(("gain", "expected"), [(5, 1.1), (0.1, 1), (-5, 1)])
def test_the_fastest_in_the_run_is_taken_and_stored(gain, expected, device, finalists, monkeypatch, tmp_path):
    plant_times(monkeypatch, finalists, lambda latencies: 100 - gain * (1.1 in latencies))
    model, eager, x = Recorder().to(device), Recorder().to(device), torch.randn(1, 512, device=device)
    eager.load_state_dict(model.state_dict())
    fast, reports = compiled(model, db=tmp_path / "db", seconds=1000)
    for _ in range(3):
        assert_agree([fast(x), model.history, model.place], [eager(x), eager.history, eager.place], 2e-3)
    assert set(product_times(reports[0])) == {expected} and expected in finalists[-1]
    for kernel, _ in reports[0].taken:
        assert ms.load(kernel.workload, device, tmp_path / "db").trace == kernel.trace

    # Another process starts from the cache, with what was chosen.
    torch.compiler.reset()
    monkeypatch.setattr(compiler, "Rewrite", None)
    model.place.zero_()
    fast, again = compiled(model, db=tmp_path / "db", seconds=1000)
    fast(x)
    assert product_times(again[0]) == product_times(reports[0]) and not again[0].tuned


def test_the_winners_stay_if_it_fails_or_has_no_time(finalists, monkeypatch):
    def out_of_memory(latencies):
        raise torch.OutOfMemoryError

    for time_of, seconds in (out_of_memory, 1000), (lambda latencies: 100 - 5 * (1.1 in latencies), 1e-9):
        torch.compiler.reset()
        plant_times(monkeypatch, finalists, time_of)
        fast, reports = compiled(model := Recorder(), seconds=seconds)
        fast(torch.randn(1, 512))
        assert set(product_times(reports[0])) == {1} and not reports[0].left and model.place == 1


def test_zeros_stand_for_what_pytorch_makes(finalists, monkeypatch):
    def function(x):
        return model(torch.fft.irfft(x))

    plant_times(monkeypatch, finalists, lambda latencies: 100 - 5 * (1.2 in latencies))
    model, x = Recorder(), torch.randn(1, 257, dtype=torch.complex64)
    fast, reports = compiled(function, seconds=1000)
    assert_agree(fast(x), function(x))
    assert reports[0].left and set(product_times(reports[0])) == {1.2}


@pytest.mark.gpu
@pytest.mark.parametrize(("cost", "launches"), [(5, 6), (-5, 1)])
def test_bundles_are_given_up_if_they_are_slower(cost, launches, finalists, monkeypatch):
    plant_times(monkeypatch, finalists, lambda latencies: 100 + cost * (None in latencies))
    layers, x = Recorder().cuda().layers, torch.randn(1, 512).cuda()
    fast, _ = compiled(lambda x: [layer(x).tanh() for layer in layers], seconds=1000)
    for _ in range(2):
        assert_agree(fast(x), [layer(x).tanh() for layer in layers], 2e-3)
    assert len(finalists[-1]) == launches


def test_its_share_grows_with_the_time_in_brief_kernels():
    sizes = (1, 4096, 4096), (1, 8192, 40960), (4096, 256, 64)  # brief, long, and with many results
    workloads = [ms.workload("gemm", m=m, n=n, k=k, dtype="float16") for m, n, k in sizes]
    uses = [20, 0, 0], [20, 1, 0], [2, 4, 0], [0, 0, 20], [5, 0, 0]
    shares = [rehearsal.share_of_budget(resolve_target("sm_90"), workloads, counts) for counts in uses]
    assert shares == pytest.approx([0.2, 0.1, 0, 0, 0], abs=0.01)
    assert not rehearsal.share_of_budget(CPU, workloads, uses[0])


@pytest.mark.gpu
def test_a_search_gives_the_brief_finalists_that_lost():
    request = compiler.Request(resolve_target("cuda"), trials=48, db=None, origins=["generated"])
    (result,) = search_all([ms.workload("gemm", m=1, n=2048, k=2048, dtype="float16", layout="nt")], None, request)
    assert result.rivals and all(rival.latency_us >= result.kernel.latency_us for rival in result.rivals)
    assert len({kernel.trace for kernel in (result.kernel, *result.rivals)}) == 1 + len(result.rivals)
