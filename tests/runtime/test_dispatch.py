"""Direct calls under PyTorch's tracers, transforms and autograd."""

import numpy as np
import pytest

import metasched as ms
from tests.support import CPU

torch = pytest.importorskip("torch")
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

pytestmark = pytest.mark.usefixtures("warm_workers")


def scaled(rows):
    x, s = ms.placeholder((rows, 3)), ms.placeholder(())
    return ms.Workload([x, s], [ms.compute(x.shape, lambda i, j: x[i, j] * s[()])])


@pytest.fixture(scope="module", params=["fixed", "dynamic"])
def kernel(request):
    if request.param == "fixed":
        return ms.build(scaled(4), CPU)
    workload = scaled(ms.Size("m", [3]))
    return ms.tune(workload, CPU, trials=0, db=None)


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
def test_gradients_pass_through(kernel, out):
    x, s = torch.ones(4, 3, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    result = kernel(x, s, out=out())
    assert (result == 2).all()
    (result + x).sum().backward()
    assert (x.grad == 3).all() and s.grad == 12
    with torch.no_grad():
        assert not kernel(x, torch.tensor(2.0), out=out()).requires_grad
    with torch.inference_mode():
        assert (kernel(x, np.float32(3), out=out()) == 3).all()


def test_only_what_a_gradient_reads_is_saved(kernel):
    x, s = torch.ones(4, 3, requires_grad=True), torch.tensor(2.0)
    result = kernel(given := x * 1, s)
    given += 1
    result += 1
    assert (torch.autograd.grad(result.sum(), x, retain_graph=True)[0] == 2).all()
    s += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_second_derivatives():
    x = ms.placeholder(5)
    function = ms.build(ms.Workload([x], [ms.compute(5, lambda i: ms.tanh(x[i] * x[4 - i]))]), CPU)

    def curvature(function):
        at = torch.linspace(-1, 2, 5, requires_grad=True)
        (slope,) = torch.autograd.grad(function(at).square().sum(), at, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), at)

    torch.testing.assert_close(curvature(function), curvature(lambda x: (x * x.flip(0)).tanh()))


def test_an_update_in_place_has_the_gradient_of_its_old_values():
    x = ms.placeholder(3)
    squared = ms.compute(3, lambda i: x[i] * x[i])
    start = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    ms.build(ms.Workload([x], [squared], updates={squared: x}), CPU)(changed := start * 1)
    changed.sum().backward()
    assert changed.tolist() == [1, 4, 9] and start.grad.tolist() == [2, 4, 6]


def test_outputs_that_are_integers_or_unused_add_nothing():
    x, r = ms.placeholder((2, 3)), ms.reduce_axis(3)
    outputs = [ms.compute(2, lambda i, f=f: f(x[i, r], r)) for f in (ms.argmax, ms.sum, ms.max)]
    given = torch.tensor([[1.0, 5, 2], [7, 0, 3]], requires_grad=True)
    ms.build(ms.Workload([x], outputs), CPU)(given)[2].sum().backward()
    assert given.grad.tolist() == [[0, 1, 0], [1, 0, 0]]


def test_what_has_no_gradient_raises_in_the_backward_pass():
    x = ms.placeholder((4, 3))
    rounded = ms.compute((4, 3), lambda i, j: ms.cast(x[i, j], "float8_e4m3fn"))
    given = torch.ones(4, 3, requires_grad=True)
    results = {
        "not made from a definition": ms.build(ms.Schedule(scaled(4)).program(), CPU)(given, torch.tensor(2.0)),
        "rounds to float8_e4m3fn": ms.build(ms.Workload([x], [rounded]), CPU)(given),
    }
    for reason, result in results.items():
        with pytest.raises(ms.NoDerivative, match=reason):
            (result.float() + given).sum().backward()


def test_a_tuned_kernel_stores_its_gradient_and_a_loaded_one_stores_nothing(db, tmp_path, monkeypatch):
    def slope(kernel):
        return torch.autograd.grad(kernel(x := torch.ones(4, 3, requires_grad=True), 2.0).sum(), x)[0]

    workload = scaled(4)
    monkeypatch.chdir(db.parent)
    tuned = ms.tune(workload, CPU, trials=0, db=db.name)
    tuned.save(tmp_path / "saved")
    monkeypatch.chdir("/")
    for loaded in ms.load(workload, CPU, db), ms.load(tmp_path / "saved"):
        assert (slope(loaded) == 2).all() and len(ms.load_workloads(db)[0]) == 1
    assert (slope(tuned) == 2).all()
    assert ms.load(ms.gradient(workload, workload.inputs[:1]), CPU, db)


@pytest.mark.filterwarnings("ignore")
def test_a_tangent_is_refused(kernel):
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
