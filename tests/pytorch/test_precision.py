"""Kernels use TF32 exactly while PyTorch's own would."""

import pytest

torch = pytest.importorskip("torch")
from torch.nn import functional as F  # noqa: E402

import metasched as ms  # noqa: E402
from metasched.pytorch import compiler, precision, rewrite, trials  # noqa: E402
from tests.pytorch.support import compiled  # noqa: E402

backends = torch.backends
CONVOLUTION = (lambda x, w: F.conv2d(x, w), (2, 2, 4, 4), (3, 2, 2, 2))
PRODUCT = (lambda x, w: x @ w, (4, 5), (5, 3))


def flag(owner, name, allowed=True, forbidden=False):
    return lambda allows: setattr(owner, name, allowed if allows else forbidden)


def inherited(allows):
    backends.cudnn.conv.fp32_precision, backends.fp32_precision = "none", "tf32" if allows else "ieee"


SWITCHES = {
    "cudnn.allow_tf32": (CONVOLUTION, flag(backends.cudnn, "allow_tf32")),
    "cudnn.conv.fp32_precision": (CONVOLUTION, flag(backends.cudnn.conv, "fp32_precision", "tf32", "ieee")),
    "cudnn.enabled": (CONVOLUTION, flag(backends.cudnn, "enabled")),
    "matmul.allow_tf32": (PRODUCT, flag(backends.cuda.matmul, "allow_tf32")),
    "matmul.fp32_precision": (PRODUCT, flag(backends.cuda.matmul, "fp32_precision", "tf32", "ieee")),
    "matmul precision": (PRODUCT, lambda allows: torch.set_float32_matmul_precision("high" if allows else "highest")),
    "fp32_precision": (CONVOLUTION, inherited),
}


@pytest.fixture(autouse=True)
def default_settings():
    def reset():
        torch.set_float32_matmul_precision("highest")
        backends.fp32_precision = backends.cuda.matmul.fp32_precision = backends.mkldnn.matmul.fp32_precision = "none"
        backends.cudnn.enabled = backends.cudnn.allow_tf32 = True

    reset()
    yield
    reset()


@pytest.fixture
def rounded(monkeypatch):
    """Whether each kernel that has run may use TF32, on a CPU that stands for a GPU."""
    found = []

    def run(kernel, arrays, out):
        found.extend(["tf32" in kernel.workload.math] * kernel.workload.name.startswith(("gemm", "conv")))
        out[0].copy_(torch.tensor(ms.reference(kernel.workload, *(x.detach().numpy() for x in arrays))))

    def searched(workloads, _, request, report):
        code = ms.build(ms.workload("gemm", m=1, n=1, k=1), "cpu")._binary
        return [
            compiler.Result(ms.Kernel(x, request.target, code, None, 1.0, "generated"), None, None) for x in workloads
        ]

    monkeypatch.setattr(precision, "_has_tf32", lambda _: True)
    monkeypatch.setattr(compiler, "search_all", searched)
    monkeypatch.setattr(trials.Trial, "checked", lambda *_: True)
    monkeypatch.setattr(rewrite, "join_runs", lambda *_: None)
    monkeypatch.setattr(ms.Kernel, "_call", run)
    return found


@pytest.mark.parametrize("name", SWITCHES)
def test_each_pass_follows_the_setting_of_its_own_time(name, rounded):
    (function, *shapes), switch = SWITCHES[name]
    (ours, reports), inputs = compiled(function), [torch.randn(shape, requires_grad=True) for shape in shapes]
    for forward, backward in (True, False), (False, True), (True, True), (False, False):
        rounded.clear()
        switch(forward)
        result = ours(*inputs)
        switch(backward)
        result.sum().backward()
        assert rounded == [forward, backward, backward]
    assert [each.graph for each in reports].count("forward") == 2


def test_a_graph_that_no_setting_concerns_is_compiled_once(untuned):
    function, *shapes = CONVOLUTION
    ours, reports = compiled(function)
    for backends.cudnn.allow_tf32 in True, False:
        ours(*map(torch.randn, shapes))
    assert len(reports) == 1


@pytest.mark.gpu
def test_convolutions_on_a_gpu_are_exact_once_tf32_is_forbidden(db):
    def with_gradient(function, x, w, forward, backward):
        backends.cudnn.allow_tf32 = forward
        result = function(x, w)
        backends.cudnn.allow_tf32 = backward
        return result.detach(), *torch.autograd.grad(result, x, gradient.to(x.dtype))

    function = CONVOLUTION[0]
    x, w = torch.randn(4, 32, 17, 17, device="cuda", requires_grad=True), torch.randn(32, 32, 2, 2, device="cuda")
    gradient = torch.randn(4, 32, 16, 16, device="cuda")
    exact = with_gradient(function, x.double(), w.double(), False, False)
    ours, reports = compiled(function, db=db, trials=0, origins=["generated"])
    for allowed in (True, True), (False, True), (True, False), (False, False):
        for allows, found, expected in zip(allowed, with_gradient(ours, x, w, *allowed), exact, strict=True):
            assert (found - expected).norm() < (2e-3 if allows else 2e-5) * expected.norm()
    used = [(report.graph, any("tf32" in kernel.workload.math for kernel, _ in report.taken)) for report in reports]
    assert used == [("forward", True), ("backward", True), ("forward", False), ("backward", False)]
