"""Whatever eager runs, the backend runs, and the report says what was left to PyTorch and why."""

import pytest

torch = pytest.importorskip("torch")
from torch.autograd import forward_ad  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import metasched as ms  # noqa: E402
from metasched.pytorch import compiler, pieces, regions, rewrite  # noqa: E402
from metasched.runtime import cpu  # noqa: E402
from tests.pytorch.support import assert_agree, compiled, steps, with_gradients  # noqa: E402


def network(a, b):
    return (a @ b).softmax(-1)


def factors(**keywords):
    return torch.randn(4, 5, **keywords), torch.randn(5, 3, **keywords)


def broken(*_, **__):
    raise KeyError("planted")


def left_by(function, *inputs, **options):
    ours, reports = compiled(function, **options)
    for _ in range(2):
        assert_agree(ours(*inputs), function(*inputs))
    (report,) = reports
    return report.left


@pytest.mark.filterwarnings("ignore::metasched.TuningWarning")
@pytest.mark.parametrize(
    ("owner", "name", "calls"),
    [
        (compiler, "drop_plain_masks", ["the whole graph"]),
        (rewrite, "prepare", ["the whole graph"]),
        (regions, "traits_of", ["mm", "_softmax"]),
        (pieces, "Translation", ["mm", "_softmax"]),
        (compiler, "resolve_target", ["mm", "_softmax"]),
        (compiler, "search_all", ["mm", "_softmax"]),
        (rewrite, "update_in_place", ["the whole graph"]),
        (cpu.CpuExecutable, "__init__", ["mm", "_softmax"]),
    ],
)
def test_a_failure_at_any_step_leaves_the_original_calls(owner, name, calls, untuned, monkeypatch):
    monkeypatch.setattr(owner, name, broken)
    assert left_by(network, *factors()) == {f"{call} (KeyError: 'planted')": 1 for call in calls}


@pytest.mark.filterwarnings("ignore::metasched.TuningWarning")
@pytest.mark.parametrize("failing", ["pieces", "the backward graph"])
def test_pytorchs_calls_get_the_strides_that_they_were_traced_with(failing, untuned, monkeypatch):
    """The gradient of a group norm is wrong, with no error, if its tensors lie in different orders."""

    def function(image, w):
        return F.group_norm(F.conv2d(image, w), 2)

    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 4, 7, 6), (6, 4, 3, 2))]
    result = compiled(function)[0](*inputs)
    monkeypatch.setattr(*((pieces.Piece, "_try") if failing == "pieces" else (rewrite, "prepare")), broken)
    gradient = torch.randn(result.shape)
    assert_agree(*(torch.autograd.grad(y, inputs, gradient) for y in (result, function(*inputs))), 1e-4)


def test_a_workload_that_stops_the_search_spoils_no_other(untuned, monkeypatch):
    search, budgets = compiler.search_all, []

    def fragile(workloads, counts, request, report):
        budgets.append(request.seconds)
        chosen = broken if any("softmax" in each.name for each in workloads) else search
        return chosen(workloads, counts, request, report)

    monkeypatch.setattr(compiler, "search_all", fragile)
    with pytest.warns(ms.TuningWarning, match="planted"):
        assert left_by(network, *factors(), seconds=8) == {"_softmax (KeyError: 'planted')": 1}
    assert budgets == [8, 4, 4]


def test_without_a_compiler_neither_stored_nor_new_kernels_are_used(db, monkeypatch):
    assert not left_by(lambda a, b: a @ b, *factors(), db=db, trials=0)
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.warns(ms.TuningWarning, match="no-such-compiler"):
        left = left_by(network, *factors(), db=db)
    assert len(left) == 2 and all("no-such-compiler" in call for call in left)


def test_a_working_folder_that_takes_no_database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "metasched.db").mkdir()  # permissions would not stop root
    reports, inputs = [], factors()
    with pytest.warns(ms.TuningWarning, match="metasched.db"):
        found = torch.compile(network, backend="metasched", options={"report": reports.append})(*inputs)
    assert_agree(found, network(*inputs))
    assert not reports[0].taken and all("metasched.db" in call for call in reports[0].left)


def test_a_graph_that_aot_autograd_refuses():
    def function(bits, x):
        bits.bitwise_and_(-256)
        return x @ x.T

    copy = (x := torch.randn(4, 4)).clone()
    ours, reports = compiled(function)
    with pytest.warns(ms.TuningWarning, match="left to PyTorch"):
        assert_agree(ours(x.view(torch.int32), x[1:]), function(copy.view(torch.int32), copy[1:]))
    assert torch.equal(x, copy) and "the whole graph" in reports[0].summary


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.randn(4, 4, dtype=torch.float64), "it is float64 on cpu"),
        (lambda: torch.randn(4, 4, device="meta"), "it is float32 on meta"),
        (lambda: torch.randn(0, 0), "is empty"),
    ],
)
def test_products_and_norms_are_left_with_the_reason(make, reason):
    ours, reports = compiled(network)
    found = ours(x := make(), x)
    assert (found.shape, found.dtype, found.device) == (x.shape, x.dtype, x.device)
    assert len(reports[0].left) == 2 and all(reason in call for call in reports[0].left)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_casts_to_integers_stay_with_pytorch(dtype, untuned):
    def function(x, w):
        return (x @ w * 2).to(dtype), (x * 2 - x.amax(-1, keepdim=True)).to(dtype)

    x = torch.tensor([0.75, 100, -100, 4e4, -4e4, 3e9, -3e9, 1e30, torch.inf, -torch.inf, torch.nan])[:, None]
    inputs, (ours, reports) = (x.repeat(1, 2), torch.ones(2, 3)), compiled(function)
    assert all(map(torch.equal, ours(*inputs), function(*inputs)))
    assert reports[0].left == {"_to_copy (it casts to integers)": 2} and steps(reports) == ["gemm mul", "mul+amax+sub"]


def forward_mode(function, a, b):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(a.detach(), a.detach().cos()), b.detach())).tangent


def twice_through_one_graph(function, a, b):
    torch.autograd.grad(function(a, b).square().sum(), a)
    loss = function(a, b).square().sum()
    return [torch.autograd.grad(loss, x, retain_graph=True)[0] for x in (a, b)]


USES = {
    "forward mode": forward_mode,
    "a retained graph": twice_through_one_graph,
    "a gradient with no memory": lambda f, a, b: torch.autograd.grad(f(a, b).sgn().sum(), (a, b)),
    "batched gradients": lambda f, a, b: torch.autograd.grad(f(a, b), a, torch.ones(2, 4, 5), is_grads_batched=True),
}


def two_layers(a, b):
    return (a @ b).tanh() @ b.T


@pytest.mark.filterwarnings("error::metasched.TuningWarning")
@pytest.mark.parametrize("name", USES)
def test_other_uses_of_autograd(name, untuned):
    inputs = factors(requires_grad=True)
    assert_agree(USES[name](compiled(two_layers)[0], *inputs), USES[name](two_layers, *inputs))


def test_a_backward_pass_under_autocast_keeps_its_dtypes(untuned):
    inputs, (ours, _) = factors(requires_grad=True), compiled(two_layers)
    torch._dynamo.mark_dynamic(larger := torch.randn(64, 5, requires_grad=True), 0)
    ours(larger, inputs[1])  # so that PyTorch's own calls serve the smaller size
    loss, expected = ours(*inputs).sum(), torch.autograd.grad(two_layers(*inputs).sum(), inputs)
    with torch.autocast("cpu"):
        assert_agree(torch.autograd.grad(loss, inputs), expected)


GRAPHS = {
    "a result that overlaps itself": lambda a, b: (a @ b).unfold(0, 2, 1),
    "a checkpoint": lambda a, b: checkpoint(lambda a: F.layer_norm(a @ b, (3,)), a, use_reentrant=False).sin(),
    "a condition": lambda a, b: torch.cond((y := a @ b).sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (y,)),
    "a negative bit": lambda a, b: torch.complex(a, a.cos()).conj().imag @ b,
}


@pytest.mark.parametrize("name", GRAPHS)
def test_gradients_of_unusual_graphs(name, untuned):
    inputs, (ours, reports) = factors(requires_grad=True), compiled(GRAPHS[name])
    assert_agree(with_gradients(ours, inputs, ()), with_gradients(GRAPHS[name], inputs, ()))
    assert all(report.taken for report in reports)
