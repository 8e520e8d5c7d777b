import uuid

import pytest

import metasched as ms
from metasched.api.tuning import Result
from metasched.codegen import compilers


@pytest.fixture(autouse=True)
def fresh_dynamo(torch, monkeypatch):
    torch.compiler.reset()
    torch.manual_seed(0)
    # Dynamo flushes the CPU's caches to time each graph's guards, only for its log.
    monkeypatch.setattr("torch._dynamo.guards.profile_guard_manager", lambda *_: 0, raising=False)


@pytest.fixture(autouse=True)
def own_graphs(torch, monkeypatch):
    """A test that plants a fault must not find another's graph in the cache."""
    monkeypatch.setattr("metasched.pytorch.warm._own_digest", uuid.uuid4().hex.upper)


@pytest.fixture(autouse=True)
def ties(torch, monkeypatch):
    """No test may depend on the clock, so every race against PyTorch is a tie unless a test plants times."""
    from metasched.pytorch import trials

    monkeypatch.setattr(trials, "timed", lambda *_: trials.Time(1, 1))


@pytest.fixture
def calls(monkeypatch):
    """The names of the workloads whose kernels have run, other than in a piece's trial."""
    from metasched.pytorch.pieces import Piece
    from metasched.pytorch.plans import Plan

    names, call, launch = [], ms.Function._call, Plan.__call__

    def counted(self, *args, **kwargs):
        names.append(getattr(self, "_shared", self).workload.name)
        return call(self, *args, **kwargs)

    def counted_plan(self, inputs):
        if (results := launch(self, inputs)) is not None:
            names.extend(kernel.workload.name for kernel in self.kernels)
        return results

    def uncounted(*args, trial=Piece._try):
        count = len(names)
        try:
            trial(*args)
        finally:
            del names[count:]

    monkeypatch.setattr(Piece, "_try", uncounted)
    monkeypatch.setattr(ms.Function, "_call", counted)
    monkeypatch.setattr(Plan, "__call__", counted_plan)
    return names


@pytest.fixture
def untuned(monkeypatch):
    """Builds each piece with the plainest schedule, which is quicker than any search, and with no optimisation."""
    flags = compilers.c_flags()
    monkeypatch.setattr(compilers, "c_flags", lambda: [*flags, "-O0"])

    def built(workloads, _, request, report):
        binaries = (ms.build(each, request.target)._binary for each in workloads)
        return [
            Result(ms.Kernel(w, request.target, x, None, 1.0, "generated"), None, None)
            for w, x in zip(workloads, binaries)
        ]

    monkeypatch.setattr("metasched.pytorch.compiler.search_all", built)
