import weakref

import pytest

torch = pytest.importorskip("torch")

from metasched.pytorch.runs import Run  # noqa: E402
from metasched.pytorch.training import memory  # noqa: E402
from tests.pytorch.support import assert_agree, compiled  # noqa: E402


def test_the_forward_pass_takes_its_memory_in_ever_shorter_runs(untuned, monkeypatch):
    def function(x):
        for _ in range(8):
            x = (x @ weight).tanh()
        return x

    monkeypatch.setattr(memory, "_LEAST_BYTES", 1)
    monkeypatch.setattr(Run, "__call__", lambda *x, call=Run.__call__: runs.append(call(*x)) or runs[-1])
    weight, x, runs = torch.randn(8, 8, requires_grad=True), torch.randn(30, 8), []
    ours = compiled(function)[0]
    ours(x)
    assert_agree(ours(x), function(x))
    assert [len({each.data_ptr() for each in run if len(each) == 30}) for run in runs] == [1, 3, 2, 1, 1]


def test_what_was_saved_is_freed_during_the_backward_pass(untuned, monkeypatch):
    def function(x):
        for weight in weights:
            x = (x @ weight).tanh()
        return x.sum()

    def counting(run, *inputs, call=Run.__call__):
        alive.append(sum(each() is not None for each in saved))
        return call(run, *inputs)

    def noted(tensor):
        saved.extend([weakref.ref(tensor.untyped_storage())] if len(tensor) == 30 else [])
        return tensor

    monkeypatch.setattr(memory, "_LEAST_BYTES", 1)
    monkeypatch.setattr(Run, "__call__", counting)
    weights, x, saved, alive = [torch.randn(8, 8, requires_grad=True) for _ in range(6)], torch.randn(30, 8), [], []
    ours, expected = compiled(function)[0], torch.autograd.grad(function(x), weights)
    torch.autograd.grad(ours(x), weights)
    with torch.autograd.graph.saved_tensors_hooks(noted, lambda x: x):
        loss = ours(x)
    alive.clear()
    assert_agree(torch.autograd.grad(loss, weights), expected)
    assert alive == sorted(alive, reverse=True) and alive[-1] < alive[0] - 1
    kept = ours(x)
    for _ in range(2):
        assert_agree(torch.autograd.grad(kept, weights, retain_graph=True), expected)
