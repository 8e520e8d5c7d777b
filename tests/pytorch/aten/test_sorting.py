"""Sorts give what PyTorch's stable ones do."""

import pytest

torch = pytest.importorskip("torch")

import metasched as ms  # noqa: E402
from metasched.compute import ranks  # noqa: E402
from tests.pytorch.support import assert_agree, compiled, steps, with_gradients  # noqa: E402
from tests.random_sizes import assert_right_at_many_sizes  # noqa: E402
from tests.support import HOPPER, assert_right, valid_sample  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::metasched.TuningWarning")
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
FLOATS = [torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1.5, -1.5, 1e-7]


def keys_of(dtype, *shape):
    if dtype.is_floating_point or dtype is torch.bool:
        edges = torch.tensor(FLOATS).to(dtype)
    else:
        edges = torch.tensor([torch.iinfo(dtype).min, 0, 1, 100, torch.iinfo(dtype).max], dtype=dtype)
    return edges[torch.randint(len(edges), shape)]


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=0, equal_nan=True, check_stride=True)
        assert torch.equal(ours.cpu().signbit() & (theirs == 0), theirs.signbit() & (theirs == 0))


@DEVICES
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool"])
def test_ties_and_extremes_in_short_and_long_rows(untuned, monkeypatch, device, dtype):
    def function(x):
        return *x.sort(dim=0, descending=True, stable=True), *x.sort(dim=-1, stable=True)

    monkeypatch.setattr(ranks, "_LAUNCH", 2**13)  # so that the columns are merged
    x, (ours, reports) = keys_of(getattr(torch, dtype), 300, 5), compiled(function)
    if device == "cuda":  # there, a bfloat16 NaN with a sign fails the check against PyTorch's own sort
        x = torch.where(x.isnan(), x.abs(), x) if x.is_floating_point() else x
    assert_same(ours(x.to(device)), function(x))
    assert steps(reports) == ["sort", "sort"] and not reports[0].left


@pytest.mark.gpu
@pytest.mark.parametrize("length", [128, 2000, 4096, 32768, 40001])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_a_tuned_sort_with_its_inverse(length, dtype):
    def function(x):
        values, order = x.sort(stable=True)
        return values, order, order.argsort()

    ours, reports = compiled(function, trials=2)
    for x in torch.randint(128, (length,)).to(dtype), keys_of(dtype, length), torch.zeros(length, dtype=dtype):
        assert_same(ours(x.cuda()), function(x))
    assert not reports[0].left


@pytest.mark.parametrize(
    ("shape", "dtype", "dynamic"),
    [((1,), "int64", False), ((5, 1), "bool", False), ((3, 50), "float16", True), ((1, 400), "bfloat16", False)],
)
def test_on_a_gpu_the_kernel_that_ranks_stores_all_results(untuned, monkeypatch, shape, dtype, dynamic):
    def function(x):
        values, order = x.sort()
        return values, order, x.gather(-1, order.argsort())

    monkeypatch.setattr(ranks, "_LAUNCH", 2**13)
    ours, reports = compiled(function, dynamic)
    ours(keys_of(getattr(torch, dtype), *shape))
    *_, workload = (kernel.workload for kernel, _ in reports[0].taken if "sort" in kernel.workload.name)
    schedule = valid_sample(ms.sketches(workload, HOPPER)[0], HOPPER)
    (assert_right_at_many_sizes if dynamic else assert_right)(schedule, HOPPER)
    assert shape[-1] == 1 or len(schedule.kernels()) == 1 + (shape[-1] > 64)


def test_keys_that_lie_in_any_order(untuned):
    def function(x):
        halves = (x * 1.001).half()  # whose ties are those after rounding
        return *x.sort(1), x[:, ::2, 1:].argsort(0, True), *x[:, :1].sort(1), halves.argsort(stable=True, dim=0)

    x, (ours, reports) = torch.randn(6, 40, 5).permute(1, 2, 0) / 100 + 1, compiled(function)
    assert_agree(ours(x), function(x), 0)
    assert not reports[0].left


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3), (4096, 1024)])
def test_scalars_empty_tensors_and_large_ones_are_left(untuned, shape):
    def function(x):
        return (order := x.argsort(stable=True)), order.argsort()

    x, (ours, reports) = torch.randn(shape), compiled(function)
    assert_same(ours(x), function(x))
    assert not any("sort" in name for name in steps(reports))


def test_a_gradient_goes_back_through_it(untuned):
    def function(x):
        return x.sort(0, descending=True).values * 2

    inputs, (ours, reports) = [torch.randn(7, 3, requires_grad=True)], compiled(function)
    assert_agree(with_gradients(ours, inputs, ()), with_gradients(function, inputs, ()))
    assert "sort" in steps(reports)


def test_dynamic_rows_are_counted_only_while_they_are_short(untuned, calls):
    def function(x):
        return x.sort(stable=True)

    ours, reports = compiled(function, dynamic=True, samples=[10**6])
    for length, is_ours in (50, True), (3, True), (700, True), (10**5, False):
        calls.clear()
        assert_same(ours(x := torch.randint(9, (length,))), function(x))
        assert len(reports) == 1 and bool(calls) == is_ours
    assert not any("1000000" in kernel.workload.name for kernel, _ in reports[0].taken)
