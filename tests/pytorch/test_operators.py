import pytest

torch = pytest.importorskip("torch")
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

import metasched as ms  # noqa: E402
from metasched.pytorch import register_operator  # noqa: E402

pytestmark = pytest.mark.usefixtures("warm_workers")


def test_a_kernel_is_an_operator_that_can_be_traced(db):
    kernel = ms.tune(ms.workload("gemm", m=ms.Size("m", [8]), n=6, k=4, epilogue="relu"), "cpu", trials=0, db=db)
    operator, b = register_operator(kernel, "tests::relu_gemm"), torch.randn(4, 6)
    function = torch.compile(lambda a: torch.ops.tests.relu_gemm(a, b) + 1, backend="aot_eager", fullgraph=True)
    for rows in 8, 5, 19:
        torch.library.opcheck(operator, (a := torch.randn(rows, 4), b))
        torch.testing.assert_close(function(a), (a @ b).relu() + 1)
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, a: operator(a, b)})()
    torch.testing.assert_close(torch.export.export(module, (a,)).module()(a), (a @ b).relu())
    with pytest.raises(ms.ArgumentError, match="two identifiers"):
        register_operator(kernel, "relu gemm")


class Caller(torch.nn.Module):
    def __init__(self, operator):
        super().__init__()
        self.operator = operator

    def forward(self, a, b):
        return self.operator(a, b) + a.sum()  # a second path, by which a wrong gradient could come


def plain(workload):
    built = ms.build(workload, "cpu")
    return ms.Kernel(workload, built.target, built._binary, None, 1.0, "generated")


@pytest.fixture(scope="module")
def product():
    register_operator(ms.tune(ms.workload("gemm", m=4, n=4, k=4), "cpu", trials=0, db=None), "tests::product")
    return torch.ops.tests.product


OPTIONS = {"db": None, "report": None, "trials": 0}
TRACERS = {
    "eager": lambda module, _: module,
    "make_fx": lambda module, inputs: make_fx(module)(*inputs),
    "jit.trace": torch.jit.trace,
    "export": lambda module, inputs: torch.export.export(module, inputs).module(),
    "aot_eager": lambda module, _: torch.compile(module, backend="aot_eager"),
    "metasched": lambda module, _: torch.compile(module, backend="metasched", options=OPTIONS),
}


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("name", TRACERS)
def test_an_operator_has_its_derived_gradient(name, product):
    examples, (a, b) = (tuple(torch.randn(4, 4, requires_grad=True) for _ in "ab") for _ in range(2))
    result = TRACERS[name](Caller(product), examples)(a, b)
    torch.testing.assert_close(result, a @ b + a.sum())
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), (a, b)) for x in (result, a @ b + a.sum())))


def test_one_that_has_none_can_be_compiled_and_raises_in_the_backward_pass():
    operator = register_operator(plain(ms.workload("gemm", m=4, n=4, k=4)), "tests::opaque")
    result = torch.compile(Caller(operator), backend="aot_eager")(*torch.randn(2, 4, 4, requires_grad=True))
    with pytest.raises(ms.NoDerivative, match="has no gradient"):
        result.sum().backward()


def test_a_gradient_can_be_registered():
    x = ms.placeholder(3)
    operator = register_operator(plain(ms.Workload([x], [ms.compute(3, lambda i: x[i] * 2)])), "tests::doubled")
    operator.register_autograd(lambda _, gradient: operator(gradient) + 1)
    operator(a := torch.ones(3, requires_grad=True)).sum().backward()
    assert a.grad.tolist() == [3, 3, 3]
