"""What becomes a piece, and that it computes what PyTorch does."""

import pytest

torch = pytest.importorskip("torch")
from torch.nn import functional as F  # noqa: E402

from metasched.pytorch.pointwise import POINTWISE  # noqa: E402
from tests.pytorch.support import assert_agree, compiled, steps, with_gradients  # noqa: E402

pytestmark = pytest.mark.usefixtures("untuned")
aten = torch.ops.aten


def rms_by_hand(x, residual, weight):
    total = x + residual
    wide = total.float()
    return total, weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def layer_norm_by_hand(x):
    mean, variance = x.mean(-1, keepdim=True), x.var(-1, keepdim=True)
    return (x - mean) / (variance + 1e-5).sqrt()


def needed_twice(x, w):
    product = x @ w
    return product.relu(), product.cumsum(0)


def needed_early(x, w):
    product = x @ w
    return product + product.cumsum(0)


def attention(x, w):
    q, k, v = (each.view(2, 5, 2, 4).transpose(1, 2) for each in F.linear(x, w).split(8, -1))
    return F.scaled_dot_product_attention(q, k, v)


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
    "part of an axis": (lambda x, w, p: F.linear(x, w) + p, [(2, 5, 8), (6, 8), (5, 6)], ["gemm"]),
    "a larger addend": (lambda x, w, p: x @ w + p, [(5, 8), (8, 6), (3, 5, 6)], ["gemm"]),
    "a view across axes": (lambda x, w: (x @ w).view(3, 10).relu(), [(5, 8), (8, 6)], ["gemm"]),
    "a result that is needed twice": (needed_twice, [(5, 8), (8, 6)], ["gemm"]),
    "a result that its addend needs": (needed_early, [(5, 8), (8, 6)], ["gemm"]),
    "a result and its transpose": (lambda x, w: (y := x @ w) + y.T, [(6, 8), (8, 6)], ["gemm"]),
    "a diamond": (lambda x, w: (y := x @ w) * y.sigmoid(), [(5, 8), (8, 6)], ["gemm sigmoid+mul"]),
    "a gate": (
        lambda x, g, u: F.silu(F.linear(x, g)) * F.linear(x, u),
        [(2, 5, 8), (6, 8), (6, 8)],
        ["gemm silu+mm+mul"],
    ),
    "a product as a bias": (lambda x, g, u: torch.addmm(x @ g, x, u), [(5, 8), (8, 6), (8, 6)], ["gemm", "gemm bias"]),
    "alpha": (lambda c, a, b: torch.addmm(c, a, b, alpha=2), [(6,), (5, 8), (8, 6)], []),
    "nothing to sum": (lambda a, b: a @ b + 1, [(5, 0), (0, 6)], []),
    "attention": (attention, [(2, 5, 8), (24, 8)], ["gemm"]),
    "convolution": (
        lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 0), (1, 2)).relu(),
        [IMAGE, FILTERS, (6,)],
        ["conv2d bias+relu"],
    ),
    "groups": (lambda x, w, s: F.conv2d(x, w, groups=2) * s, [IMAGE, (6, 2, 3, 3), (2, 6, 1, 1)], ["conv2d mul"]),
    "sequences": (lambda x, w, b: F.conv1d(x, w, b, 2, 1).tanh(), [(2, 4, 9), (6, 4, 3), (6,)], ["conv2d bias+tanh"]),
    "volumes": (F.conv3d, [(1, 2, 4, 4, 4), (3, 2, 2, 2, 2)], []),
    "transposed": (
        lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, (1, 0)),
        [IMAGE, (4, 3, 3, 2)],
        ["conv2d_transpose"],
    ),
    "flattened": (lambda x, w: F.conv2d(x, w).view(2, -1).relu(), [IMAGE, FILTERS], ["conv2d"]),
    "views": (views_of_one_result, [IMAGE, FILTERS], ["conv2d"]),
    "group norm": (lambda x, w: F.group_norm(F.conv2d(x, w), 2), [IMAGE, FILTERS], ["conv2d"]),
    "pooling": (lambda x: F.avg_pool2d(F.max_pool2d(x, 3, 1, 1), 2), [IMAGE], ["max_pool2d", "avg_pool2d"]),
    "ragged pooling": (lambda x: F.max_pool2d(x, 2, ceil_mode=True), [IMAGE], []),
    "layer norm": (
        lambda x, r, w, b: F.layer_norm(x + r, (5, 8), w, b),
        [(2, 5, 8), (2, 5, 8), (5, 8), (5, 8)],
        ["add+native_layer_norm"],
    ),
    "layer norm of a vector": (lambda x: F.layer_norm(x, (8,)), [(8,)], ["native_layer_norm"]),
    "layer norm by hand": (layer_norm_by_hand, [(5, 8)], ["mean+var+sub+add+sqrt+div"]),
    "rms norm by hand": (rms_by_hand, [(2, 5, 8), (2, 5, 8), (8,)], ["add+pow+mean+add+rsqrt+mul+mul"]),
    "softmax": (lambda x, mask: (x / 4 + mask).softmax(-1), [(2, 5, 8), (8,)], ["div+add+_softmax"]),
    "softmax of columns": (lambda x: x.softmax(0), [(5, 8)], []),
    "a long chain of norms": (
        lambda x: x.softmax(-1).softmax(-1).softmax(-1).softmax(-1).softmax(-1).softmax(-1).softmax(-1),
        [(2, 3)],
        ["+".join(["_softmax"] * 6), "_softmax"],
    ),
    "a mean alone": (lambda x: x.mean(-1, keepdim=True) + 1, [(5, 8)], []),
}


@pytest.mark.parametrize("name", CASES)
def test_pieces_agree_with_eager(name, calls):
    function, shapes, expected = CASES[name]
    ours, reports = compiled(function)
    inputs = list(map(torch.randn, shapes))
    assert_agree(ours(*inputs), function(*inputs))
    assert steps(reports) == expected and len(calls) == len(expected)


WITH_GRADIENTS = {
    "linear on three dimensions": ["gemm", "gemm"],
    "convolution": ["conv2d_transpose", "conv2d_backward_weight"],
    "sequences": ["conv2d_transpose", "conv2d_backward_weight"],
    "transposed": ["conv2d", "conv2d_backward_weight"],
    "groups": [],
    "group norm": ["conv2d_transpose", "conv2d_backward_weight"],
    "layer norm": [],
    "attention": ["gemm", "gemm"],
    "pooling": [],
}


@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_gradients_agree_with_eager(name):
    function, shapes, _ = CASES[name]
    ours, reports = compiled(function)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    assert_agree(with_gradients(ours, inputs, ()), with_gradients(function, inputs, ()))
    assert [each.graph for each in reports] == ["forward", "backward"]
    assert sorted(steps(reports[1:])) == sorted(WITH_GRADIENTS[name])


def elementwise_calls(x, y):
    positive = x.abs() + 0.5
    yield from (op(x) for op in (aten.neg, aten.relu, aten.sigmoid, aten.silu, aten.hardswish, aten.hardsigmoid))
    yield from (op(x) for op in (aten.erf, aten.exp, aten.tanh, aten.gelu, aten.clone, aten.hardtanh, aten.leaky_relu))
    yield from (op(positive) for op in (aten.sqrt, aten.rsqrt, aten.reciprocal))
    yield from (op(x, y) for op in (aten.mul, aten.maximum, aten.minimum, aten.gelu_backward, aten.silu_backward))
    yield from (op(x, y) for op in (aten.sigmoid_backward, aten.tanh_backward))
    yield from (op.Tensor(x, y, alpha=3) for op in (aten.add, aten.sub, aten.rsub))
    yield from (op.Scalar(x, 2, 3) for op in (aten.add, aten.sub, aten.rsub))
    yield from (
        op(x, 0.25) for op in (aten.mul.Scalar, aten.div.Scalar, aten.clamp_min, aten.clamp_max, aten.leaky_relu)
    )
    yield from (positive**exponent for exponent in (2, 3.0, 0.5, -0.5, 1.7, -1, 0))
    yield from (y / positive, aten.addcmul(x, y, x, value=-2), x.clamp(None, 0.3), aten.hardtanh(x, 0, 6), x.half())
    yield from (aten.gelu(x, approximate="tanh"), aten.gelu_backward(x, y, approximate="tanh"))
    yield aten.threshold_backward(x, y, 0.1)


def test_each_elementwise_call_means_what_it_does_in_pytorch():
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.node import map_arg

    import metasched as ms
    from metasched.pytorch.terms import Term, mapped

    arrays = torch.linspace(-7, 7, 57), torch.randn(57)
    module, inputs = make_fx(lambda x, y: list(elementwise_calls(x, y)))(*arrays), [ms.placeholder(57) for _ in "xy"]
    terms = {node: Term(tensor, (0,)) for node, tensor in zip(module.graph.nodes, inputs)}
    for node in list(module.graph.nodes)[2:-1]:
        terms[node] = mapped("step", POINTWISE[node.target], *map_arg(node.args, terms.get), **node.kwargs)
    for node, expected in zip(module.graph.output_node().args[0], module(*arrays)):
        found = ms.reference(ms.Workload(inputs, [terms[node].tensor]), *(each.numpy() for each in arrays))
        torch.testing.assert_close(torch.tensor(found).to(expected.dtype), expected, msg=node.format_node())
    assert {node.target for node in terms} >= {call for call in POINTWISE if hasattr(call, "namespace")}


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("name", ["linear on three dimensions", "convolution", "rms norm by hand", "layer norm"])
def test_half_precision(name, dtype, limit, calls):
    function, shapes, _ = CASES[name]
    inputs = [torch.randn(shape, dtype=dtype) for shape in shapes]
    assert_agree(compiled(function)[0](*inputs), function(*inputs), limit)
    assert len(calls) == 1


def test_other_dtypes_are_left_with_the_reason():
    ours, reports = compiled(lambda a: (a @ a).relu())
    assert_agree(ours(a := torch.randn(4, 4, dtype=torch.float64)), (a @ a).relu())
    assert reports[0].left == {"mm (it is float64 on cpu)": 1, "relu": 1}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("filters", [(1, 4, 3, 3), (3, 4, 5, 5), (3, 4, 5, 2)])
def test_dimensions_of_one_element_have_eager_strides(filters, layout):
    """The next convolution chooses its layout by them."""
    inputs = torch.randn(2, 4, 5, 5).contiguous(memory_format=layout), torch.randn(filters)
    assert compiled(F.conv2d)[0](*inputs).stride() == F.conv2d(*inputs).stride()
