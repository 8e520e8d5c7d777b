"""Each call means what it does in PyTorch, at the edges too."""

from functools import partial

import pytest

torch = pytest.importorskip("torch")
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from metasched.pytorch.aten import interpreter  # noqa: E402
from metasched.pytorch.rewrite import Rewrite  # noqa: E402
from tests.pytorch.support import assert_agree, compiled, used, with_gradients  # noqa: E402
from tests.support import HOPPER, assert_right, sketch_named, valid_sample  # noqa: E402

pytestmark = [pytest.mark.usefixtures("untuned"), pytest.mark.filterwarnings("error::metasched.TuningWarning")]
EDGES = [0.0, -0.0, 1e-8, -1e-8, 1e-3, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 30, -30, 100, torch.inf, -torch.inf, torch.nan]


def assert_taken_and_equal(function, *inputs, limit=2e-6):
    """Element by element, so that a small result is held to its own size."""
    ours, reports = compiled(function)
    for found, expected in zip(ours(*inputs), function(*inputs), strict=True):
        tolerances = {"rtol": limit, "atol": 1e-30} if expected.is_floating_point() else {}
        torch.testing.assert_close(found, expected, equal_nan=True, **tolerances)
    assert not reports[0].left


def test_functions_of_floats():
    def function(x):
        smooth = torch.exp, torch.expm1, torch.log1p, torch.log2, torch.exp2, torch.sqrt, torch.rsqrt, torch.erf
        steps = torch.floor, torch.ceil, torch.round, torch.trunc, torch.sign, torch.isinf, torch.isnan, torch.relu
        powers = [x**exponent for exponent in (2, 3.0, 0.5, -0.5, 1.7, -1, 0)]
        return [torch.stack([f(x).float() for f in smooth]), torch.stack([f(x).float() for f in steps]), *powers]

    assert_taken_and_equal(function, torch.tensor(EDGES), limit=1e-5)


def test_choices_pass_on_nan():
    def function(x, y):
        return x.maximum(y), x.clamp(-1, 2), x.clamp(y), x.masked_fill(y > 0, -torch.inf), x.nan_to_num(), x != y

    assert_taken_and_equal(function, torch.tensor(EDGES)[:, None], torch.tensor(EDGES))


def test_a_log_sum_exp_of_infinities():
    pairs = torch.cartesian_prod(*[torch.tensor([1.5, 100, -30, torch.inf, -torch.inf, torch.nan])] * 2)
    assert_taken_and_equal(lambda x, y: (x.logsumexp(1), y.logsumexp(0, keepdim=True)), pairs, pairs.T.contiguous())


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integers_wrap_and_floor(dtype):
    def function(x, mask):
        return (x * x + 100) // 7, x % 5, ~x & 29, x.sum(), x / 4, mask + (2**31 - 1), mask ^ (x > 3), x.amax()

    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min, limits.min + 1, 0, 3, 17, 100, limits.max], dtype=dtype)
    assert_taken_and_equal(function, x, x % 2 == 0)


def test_a_comparison_sees_rounded_values():
    x = torch.tensor([0.1, 0.3, 1000, 1001]).half()
    assert_taken_and_equal(lambda x: (x == 0.1, x + 0.01 > x, (x + 0.8).floor(), (x + 3000).argmax()), x)


@pytest.mark.parametrize("fill", [None, -torch.inf])
def test_pooling_at_borders_and_ties(fill):
    def function(x):
        return (
            *F.max_pool2d(x, 3, 2, 1, 2, ceil_mode=True, return_indices=True),
            *F.adaptive_max_pool2d(x, (3, 4), return_indices=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, (2, 3), 3, 1, count_include_pad=False),
            F.adaptive_avg_pool3d(x, (2, 3, 5)),
        )

    x = torch.randint(3, (2, 3, 8, 7)).float()
    assert_taken_and_equal(function, x if fill is None else x.fill_(fill))


def test_moves_of_a_tensor_that_lies_in_any_order():
    def function(x, rows, columns):
        joined = torch.cat([x.flip(1), x.roll((2, -1), (0, 2)), x[:, ::2]], 1)
        return joined, F.pad(x, (2, -1, 0, 1), value=3), x.repeat(2, 1, 2), x[rows, :, columns], x[:, rows, columns]

    x, rows, columns = torch.randn(6, 4, 5).permute(1, 2, 0), torch.tensor([[3], [-4]]), torch.tensor([5, 0, -1]).int()
    assert_taken_and_equal(function, x, rows, columns)


def test_norms_of_equal_values_are_zero():
    x, bias = torch.full((2, 4, 9), 1000.1), torch.arange(4.0)
    found = compiled(lambda x: F.layer_norm(x, (9,)) + F.instance_norm(x) + bias[:, None])[0](x)
    assert torch.equal(found, bias[:, None].expand_as(x))


@pytest.mark.parametrize(("length", "left"), [(3, {}), (100, {"logcumsumexp": 1})])
def test_a_decomposition_that_does_far_more_work_is_not_taken(monkeypatch, length, left):
    def by_all_pairs(x, dim):
        places = torch.arange(len(x))
        return (x.exp() * (places <= places[:, None])).sum(1).log()

    monkeypatch.setitem(interpreter._DECOMPOSITIONS, torch.ops.aten.logcumsumexp.default, by_all_pairs)
    ours, reports = compiled(lambda x: x.logcumsumexp(0))
    ours(torch.ones(length))
    assert reports[0].left == left


def test_a_divisor_wraps_to_the_dtype_as_in_eager():
    ours, _ = compiled(lambda x: torch.stack([x // 300, x % 300]))
    for x in torch.tensor([[1, 2], [100, 255]], dtype=torch.uint8):
        assert torch.equal(ours(x), torch.stack([x // 300, x % 300]))


def test_a_copy_by_strides_reads_memory_as_it_lies():
    def function(x):
        return torch.as_strided_copy(x.t() * 2, (3, 3), (1, 2)) + 1

    assert torch.equal(compiled(function)[0](x := torch.randn(5, 4)), function(x))


def test_an_empty_part_of_a_join_is_passed_over():
    def function(x, nothing):
        return [torch.cat([nothing, x, x[:0], x.split([0, 4])[0], x], -2) * 2]

    assert_taken_and_equal(function, torch.randn(4, 3), torch.empty(0))


def test_resizing_computes_its_own_indices():
    assert_taken_and_equal(lambda x: [F.interpolate(x, size) for size in (8, (7, 3))], torch.randn(2, 3, 4, 5))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("classes", [[3, 1, 0, 3, -100], 2])
def test_the_gradient_of_a_loss_over_classes(classes, reduction):
    def function(x):
        weighted = F.nll_loss(x, target.abs() % 4, weight, ignore_index=1, reduction=reduction)
        return F.cross_entropy(x, target, reduction=reduction) + weighted

    target, weight, (ours, reports) = torch.tensor(classes), torch.rand(4), compiled(function)
    inputs = [torch.randn(*target.shape, 4, requires_grad=True)]
    assert_agree(with_gradients(ours, inputs, ()), with_gradients(function, inputs, ()))
    assert not any("nll_loss" in call for call in reports[1].left)


def test_a_batch_norm_with_fixed_statistics_trains():
    norm, inputs = used(torch.nn.BatchNorm2d(3)).eval(), [torch.randn(2, 3, 4, 5, requires_grad=True)]
    ours, reports = compiled(norm)
    assert_agree(*(with_gradients(each, inputs, norm.parameters()) for each in (ours, norm)))
    assert {call for report in reports for call in report.left} <= {"empty"}


def test_an_assignment_to_part_of_a_tensor_is_taken():
    def function(x):
        shifted = torch.zeros_like(x)
        shifted[1:, 1:] = x[:-1, :-1]
        shifted[:, 0] = x[:, 2]
        return [shifted * 2]

    assert_taken_and_equal(function, torch.randn(4, 5))


def test_a_result_keeps_its_gaps_though_an_equal_call_has_none():
    def function(x, dense, wide):
        return torch.ops.aten.copy(dense, x) + 1, torch.ops.aten.copy(wide[:, :3], x)

    inputs = torch.randn(4, 3), torch.randn(4, 3), torch.randn(4, 6)
    found = compiled(function)[0](*inputs)
    assert_agree(found, torch.compile(function, backend="aot_eager")(*inputs))
    assert found[1].stride() == (6, 1)


def with_outlier(x):
    x[0, :, 0] = 1e4
    return x


@pytest.mark.parametrize(
    "change", [lambda x: x, lambda x: x + 1e4, lambda x: x * 0 + 0.1, with_outlier, lambda x: x.cumsum(2)]
)
@pytest.mark.parametrize(("dims", "shape"), [((0, 2), (7, 3, 901)), ((2,), (1, 2, 70001))])
def test_a_variance_that_would_be_read_twice_takes_one_pass_and_loses_no_digits(dims, shape, change, untuned):
    fast, reports = compiled(lambda x: torch.var_mean(x, dims))
    (variance, mean), (exact_variance, exact_mean) = (
        fast(x := change(torch.randn(shape))),
        torch.var_mean(x.double(), dims),
    )
    assert ((variance - exact_variance).abs() <= 2e-5 * exact_variance + 1e-20).all()
    assert ((mean - exact_mean).abs() <= 1e-7 * exact_mean.abs() + 1e-5 * exact_variance.sqrt()).all()
    ((kernel, _),) = reports[0].taken
    assert sum(stage.points == x.numel() for stage in kernel.workload.stages if stage.reducer) == 1


def test_a_layer_norm_adds_its_rows_up_once_for_the_mean_and_once_for_the_variance(untuned):
    fast, reports = compiled(lambda x: torch.nn.functional.layer_norm(x, [64]))
    fast(torch.randn(4, 64))
    assert sum(bool(stage.reducer) for stage in reports[0].taken[0][0].workload.stages) == 2


def test_the_kernel_that_applies_a_batch_norms_statistics_finds_them_finished():
    x, nothing = torch.randn(9, 24, 16, 16).contiguous(memory_format=torch.channels_last), (None,) * 2
    norm = partial(torch.ops.aten._native_batch_norm_legit, training=True, momentum=0.1, eps=1e-5)
    (piece,) = Rewrite(make_fx(lambda x: [norm(x, *nothing)[0]], tracing_mode="fake")(x), ()).pieces
    sketch = sketch_named(*piece.workloads, HOPPER, "plain, split columns, plain")
    *_, statistics, applying = assert_right(valid_sample(sketch, HOPPER), HOPPER).text.split("__global__")
    assert "sqrt" in statistics and "sqrt" not in applying
