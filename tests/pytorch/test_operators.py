import pytest

torch = pytest.importorskip("torch")

import metasched as ms  # noqa: E402
from metasched.pytorch import register_operator  # noqa: E402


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
