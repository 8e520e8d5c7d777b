"""Direct calls under PyTorch's tracers, transforms and autograd."""

import numpy as np
import pytest

import metasched as ms
from metasched.runtime.dynamic import DynamicKernel
from tests.runtime.test_kernel import kernel_of
from tests.support import CPU

torch = pytest.importorskip("torch")
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402


def scaled(rows):
    x, s = ms.placeholder((rows, 3)), ms.placeholder(())
    return ms.Workload([x, s], [ms.compute(x.shape, lambda i, j: x[i, j] * s[()])])


@pytest.fixture(scope="module", params=["fixed", "dynamic"])
def kernel(request):
    if request.param == "fixed":
        return ms.build(scaled(4), CPU)
    workload = scaled(ms.Size("m", [3]))
    return DynamicKernel(workload, list(map(kernel_of, workload.instances)))


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, s):
        return self.function(x, s)


TRACERS = {
    "make_fx": lambda f, args: make_fx(f)(*args),
    "make_fx, fake": lambda f, args: make_fx(f, tracing_mode="fake")(*args),
    "make_fx, before dispatch": lambda f, args: make_fx(f, pre_dispatch=True)(*args),
    "jit.trace": lambda f, args: torch.jit.trace(f, args),
    "export": lambda f, args: torch.export.export(Module(f), args).module(),
    "compile": lambda f, args: torch.compile(f, backend="aot_eager", fullgraph=True),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_graph_calls_the_kernel(kernel, tracer):
    def twice(x, s):
        out = torch.empty_like(x)
        kernel(kernel(x, s) + 1, s, out=out)
        return out

    graph = TRACERS[tracer](twice, (torch.zeros(4, 3), torch.tensor(1.0)))
    x = torch.arange(12.0).reshape(4, 3)
    assert torch.equal(graph(x, torch.tensor(2.0)), (x * 2 + 1) * 2)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T.contiguous().T], ids=["dense", "strided"])
def test_autograd_notices_that_out_overwrote_what_it_saved(kernel, view):
    weight, saved = torch.ones(4, 3, requires_grad=True), view(torch.ones(4, 3))
    loss = (weight * saved).sum()
    kernel(torch.ones(4, 3), torch.tensor(5.0), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("out", [lambda: None, lambda: torch.empty(4, 3)], ids=["returned", "out"])
def test_a_gradient_is_not_dropped(kernel, out):
    x = torch.ones(4, 3, requires_grad=True)
    result = kernel(x, torch.tensor(2.0), out=out())
    assert (result == 2).all()
    with pytest.raises(ms.Error, match="has no gradient"):
        (result + x).sum().backward()
    with torch.no_grad():
        assert not kernel(x, torch.tensor(2.0), out=out()).requires_grad
    with torch.inference_mode():
        assert (kernel(x, np.float32(3), out=out()) == 3).all()


@pytest.mark.filterwarnings("ignore")
def test_nor_is_a_tangent(kernel):
    x = torch.ones(4, 3)
    with pytest.raises(ms.Error, match="has no derivative"):
        torch.func.jvp(lambda x: kernel(x, torch.tensor(2.0)), (x,), (x,))


def test_a_program_that_updates_its_output_is_traced_with_it():
    sch = ms.Schedule(scaled(4))
    function = ms.build(ms.parse(str(sch.program()).replace("grid(4, 3)", "grid(4, 2)")), CPU)
    arguments = lambda: (torch.ones(4, 3), torch.tensor(2.0), torch.full((4, 3), 7.0))  # noqa: E731
    graph = make_fx(lambda x, s, out: function(x, s, out=out))(*arguments())
    assert graph(*arguments()).tolist() == [[2, 2, 7]] * 4


def test_wrong_arguments_are_named_there_too(kernel):
    x = torch.ones(4, 3, requires_grad=True)
    with pytest.raises(ms.ArgumentError, match="must have the shape"):
        kernel(x[:, :2], torch.tensor(2.0))
    with pytest.raises(ms.ArgumentError, match=r"output compute must have the shape \(4, 3\)"):
        kernel(x, torch.tensor(2.0), out=torch.empty(2, 4, 3))
