"""What becomes a piece, and that it computes what PyTorch does."""

import pytest

torch = pytest.importorskip("torch")
from torch.nn import functional as F  # noqa: E402

from tests.pytorch.support import assert_agree, compiled, steps, with_gradients, without_copies  # noqa: E402

pytestmark = pytest.mark.usefixtures("untuned")


def rms_by_hand(x, residual, weight):
    total = x + residual
    wide = total.float()
    return total, weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def layer_norm_by_hand(x):
    mean, variance = x.mean(-1, keepdim=True), x.var(-1, keepdim=True)
    return (x - mean) / (variance + 1e-5).sqrt()


def needed_twice(x, w):
    product = x @ w
    return product.relu(), product.logcumsumexp(0)


def needed_early(x, w):
    product = x @ w
    return product + product.logcumsumexp(0)


def attention(x, w):
    q, k, v = (each.view(2, 5, 2, 4).transpose(1, 2) for each in F.linear(x, w).split(8, -1))
    return F.scaled_dot_product_attention(q, k, v)


def rotated(x, cos, sin):
    return x * cos + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin


def views_of_one_result(x, w):
    result = F.conv2d(x, w)
    return result[1:, 2], result.view(2, -1)[:, 3:], result.as_strided((4, 4), (3, 2), 5)


IMAGE, FILTERS = (2, 4, 7, 6), (6, 4, 3, 2)
CASES = {
    "linear on three dimensions": (
        lambda x, w, b, r: F.silu(F.linear(x, w, b)) + r,
        [(2, 5, 8), (6, 8), (6,), (2, 5, 6)],
        ["gemm bias+silu+add"],
    ),
    "one row": (lambda x, w, b: F.linear(x, w, b), [(1, 8), (6, 8), (6,)], ["gemm bias"]),
    "one column": (lambda x, w, b: F.linear(x, w, b).sigmoid(), [(5, 8), (1, 8), (1,)], ["gemm bias+sigmoid"]),
    "transposed factors": (lambda a, b: a.T @ b.T, [(8, 5), (6, 8)], ["gemm"]),
    "a factor with gaps": (lambda a, b: a[::2, 1:] @ b, [(8, 5), (4, 3)], ["gemm"]),
    "one tensor thrice": (lambda a: a @ a + a, [(6, 6)], ["gemm add"]),
    "batches": (lambda a, b, c: torch.baddbmm(c, a, b.mT) / 3, [(3, 4, 5), (3, 6, 5), (3, 1, 6)], ["gemm bias+div"]),
    "a transposed epilogue": (lambda a, b, c, d: (a @ b).T * c - d, [(5, 8), (8, 6), (6, 5), (6, 1)], ["gemm mul+sub"]),
    "a scalar tensor": (lambda a, b, c: a @ b * c, [(5, 8), (8, 6), ()], ["gemm mul"]),
    "part of an axis": (lambda x, w, p: F.linear(x, w) + p, [(2, 5, 8), (6, 8), (5, 6)], ["gemm add"]),
    "a larger addend": (lambda x, w, p: x @ w + p, [(5, 8), (8, 6), (3, 5, 6)], ["gemm", "add"]),
    "a view across axes": (lambda x, w: (x @ w).view(3, 10).relu(), [(5, 8), (8, 6)], ["gemm relu"]),
    "a result that is needed twice": (needed_twice, [(5, 8), (8, 6)], ["gemm", "relu"]),
    "a result that its addend needs": (needed_early, [(5, 8), (8, 6)], ["gemm", "add"]),
    "a result and its transpose": (lambda x, w: (y := x @ w) + y.T, [(6, 8), (8, 6)], ["gemm", "add"]),
    "a diamond": (lambda x, w: (y := x @ w) * y.sigmoid(), [(5, 8), (8, 6)], ["gemm sigmoid+mul"]),
    "a gate": (
        lambda x, g, u: F.silu(F.linear(x, g)) * F.linear(x, u),
        [(2, 5, 8), (6, 8), (6, 8)],
        ["gemm silu+mm+mul"],
    ),
    "a product as a bias": (lambda x, g, u: torch.addmm(x @ g, x, u), [(5, 8), (8, 6), (8, 6)], ["gemm", "gemm bias"]),
    "alpha": (lambda c, a, b: torch.addmm(c, a, b, alpha=2), [(6,), (5, 8), (8, 6)], ["gemm bias"]),
    "nothing to sum": (lambda a, b: a @ b + 1, [(5, 0), (0, 6)], ["add"]),
    "attention": (attention, [(2, 5, 8), (24, 8)], ["gemm", "_scaled_dot_product_flash_attention_for_cpu"]),
    "convolution": (
        lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 0), (1, 2)).relu(),
        [IMAGE, FILTERS, (6,)],
        ["conv2d bias+relu"],
    ),
    "groups": (lambda x, w, s: F.conv2d(x, w, groups=2) * s, [IMAGE, (6, 2, 3, 3), (2, 6, 1, 1)], ["conv2d mul"]),
    "sequences": (lambda x, w, b: F.conv1d(x, w, b, 2, 1).tanh(), [(2, 4, 9), (6, 4, 3), (6,)], ["conv2d bias+tanh"]),
    "volumes": (F.conv3d, [(1, 2, 4, 4, 4), (3, 2, 2, 2, 2)], ["conv3d"]),
    "transposed": (
        lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, (1, 0)),
        [IMAGE, (4, 3, 3, 2)],
        ["conv2d_transpose"],
    ),
    "flattened": (lambda x, w: F.conv2d(x, w).view(2, -1).relu(), [IMAGE, FILTERS], ["conv2d", "relu"]),
    "views": (views_of_one_result, [IMAGE, FILTERS], ["conv2d"]),
    "group norm": (lambda x, w: F.group_norm(F.conv2d(x, w), 2), [IMAGE, FILTERS], ["conv2d", "native_group_norm"]),
    "pooling": (lambda x: F.avg_pool2d(F.max_pool2d(x, 3, 1, 1), 2), [IMAGE], ["max_pool2d_with_indices+avg_pool2d"]),
    "ragged pooling": (lambda x: F.max_pool2d(x, 2, ceil_mode=True), [IMAGE], ["max_pool2d_with_indices"]),
    "layer norm": (
        lambda x, r, w, b: F.layer_norm(x + r, (5, 8), w, b),
        [(2, 5, 8), (2, 5, 8), (5, 8), (5, 8)],
        ["add+native_layer_norm"],
    ),
    "layer norm of a vector": (lambda x: F.layer_norm(x, (8,)), [(8,)], ["native_layer_norm"]),
    "layer norm by hand": (layer_norm_by_hand, [(5, 8)], ["mean+var+sub+add+sqrt+div"]),
    "rms norm by hand": (rms_by_hand, [(2, 5, 8), (2, 5, 8), (8,)], ["add+pow+mean+add+rsqrt+mul+mul"]),
    "softmax": (lambda x, mask: (x / 4 + mask).softmax(-1), [(2, 5, 8), (8,)], ["div+add+_softmax"]),
    "softmax of columns": (lambda x: x.softmax(0), [(5, 8)], ["_softmax"]),
    "a long chain of norms": (
        lambda x: x.softmax(-1).softmax(-1).softmax(-1).softmax(-1).softmax(-1).softmax(-1).softmax(-1),
        [(2, 3)],
        ["+".join(["_softmax"] * 6), "_softmax"],
    ),
    "a mean alone": (lambda x: x.mean(-1, keepdim=True) + 1, [(5, 8)], ["mean+add"]),
    "elementwise calls alone": (lambda x, y: F.mish(x * y).exp(), [(5, 8), (8,)], ["mul+mish+exp"]),
    "a rotation": (rotated, [(2, 5, 8), (5, 8), (5, 8)], ["mul+neg+cat+mul+add"]),
    "an embedding and a norm": (
        lambda table, x: F.layer_norm(F.embedding(torch.arange(5) * 2, table) + x, (8,)),
        [(9, 8), (2, 5, 8)],
        ["arange+mul+embedding", "add+native_layer_norm"],
    ),
    "a constant that two pieces read": (
        lambda x, w: ((x + (steps := torch.arange(8))) @ w, x.sum(0) * steps),
        [(5, 8), (8, 6)],
        ["arange+add", "gemm", "arange+sum+mul"],
    ),
    "a costly value that is broadcast": (lambda x, y: x * y.sin(), [(5, 8), (8,)], ["sin", "mul"]),
    "a loss": (lambda x, y: F.mse_loss(x.log_softmax(1), y), [(5, 8), (5, 8)], ["_log_softmax+mse_loss"]),
    "a shortcut": (
        lambda x, w, v: ((x @ w * 2) + (x.T @ v * 3)).relu(),
        [(5, 5), (5, 6), (5, 6)],
        ["gemm mul", "gemm mul+add+relu"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_pieces_agree_with_eager(name, calls):
    function, shapes, expected = CASES[name]
    ours, reports = compiled(function)
    inputs = list(map(torch.randn, shapes))
    assert_agree(ours(*inputs), function(*inputs))
    assert steps(reports) == expected and len(without_copies(calls)) == len(expected)


WITH_GRADIENTS = {
    "linear on three dimensions": ["gemm", "gemm"],
    "convolution": ["conv2d_transpose", "conv2d_backward_weight"],
    "sequences": ["conv2d_transpose", "conv2d_backward_weight"],
    "transposed": ["conv2d", "conv2d_backward_weight"],
    "groups": ["convolution_backward", "convolution_backward"],
    "group norm": ["conv2d_transpose", "conv2d_backward_weight"],
    "layer norm": [],
    "attention": ["gemm", "gemm"],
    "pooling": [],
    "a rotation": [],
    "a loss": [],
}


@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_gradients_agree_with_eager(name):
    function, shapes, _ = CASES[name]
    ours, reports = compiled(function)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    assert_agree(with_gradients(ours, inputs, ()), with_gradients(function, inputs, ()))
    assert [each.graph for each in reports] == ["forward", "backward"]
    anchors = [step.split()[0] for step in steps(reports[1:]) if step.startswith(("gemm", "conv"))]
    assert sorted(anchors) == sorted(WITH_GRADIENTS[name])


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("name", ["linear on three dimensions", "convolution", "rms norm by hand", "layer norm"])
def test_half_precision(name, dtype, limit, calls):
    function, shapes, _ = CASES[name]
    inputs = [torch.randn(shape, dtype=dtype) for shape in shapes]
    assert_agree(compiled(function)[0](*inputs), function(*inputs), limit)
    assert len(without_copies(calls)) == 1


def test_other_dtypes_are_left_with_the_reason():
    ours, reports = compiled(lambda a: (a @ a).relu())
    assert_agree(ours(a := torch.randn(4, 4, dtype=torch.float64)), (a @ a).relu())
    assert reports[0].left == {"mm (it is float64 on cpu)": 1, "relu (it is float64 on cpu)": 1}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("filters", [(1, 4, 3, 3), (3, 4, 5, 5), (3, 4, 5, 2)])
def test_dimensions_of_one_element_have_eager_strides(filters, layout):
    """The next convolution chooses its layout by them."""
    inputs = torch.randn(2, 4, 5, 5).contiguous(memory_format=layout), torch.randn(filters)
    assert compiled(F.conv2d)[0](*inputs).stride() == F.conv2d(*inputs).stride()
