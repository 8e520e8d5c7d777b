"""A product of few rows takes the norm before it, and the rotation and the cache's update after it."""

import pytest

torch = pytest.importorskip("torch")
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn import functional as F  # noqa: E402

import metasched as ms  # noqa: E402
from metasched.pytorch.rewrite import Rewrite  # noqa: E402
from tests.pytorch.support import assert_agree, compiled, steps  # noqa: E402
from tests.support import HOPPER, assert_right  # noqa: E402

pytestmark = pytest.mark.usefixtures("untuned")
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
WIDTH, HEAD, PLACES = 256, 32, 6


def by_halves(x):
    return torch.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1)


def by_pairs(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def projections(x, gain, weights, angles, places, keys, values, turned=by_halves):
    normed = gain * (x.float() * (x.float().square().mean(-1, True) + 1e-5).rsqrt()).to(x.dtype)
    q, k, v = (F.linear(normed, each).unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in weights)
    q, k = (each * angles[0] + turned(each) * angles[1] for each in (q, k))
    keys.index_copy_(2, places, k)
    values.index_copy_(2, places, v)
    return q


def arguments(batch, tokens, device="cpu", dtype=torch.float32):
    def drawn(*shape):
        return torch.randn(shape).to(device, dtype)

    weights, caches = [drawn(n, WIDTH) for n in (128, 64, 64)], [drawn(batch, 2, PLACES, HEAD) for _ in "kv"]
    places = torch.tensor([4, 1, 2][:tokens], device=device)
    return drawn(batch, tokens, WIDTH), drawn(WIDTH), weights, [drawn(tokens, HEAD) for _ in "cs"], places, *caches


@DEVICES
@pytest.mark.parametrize(("batch", "tokens", "turned"), [(1, 1, by_halves), (3, 1, by_pairs), (2, 3, by_halves)])
def test_q_k_and_v_are_a_piece_each(batch, tokens, turned, device):
    *given, keys, values = arguments(batch, tokens, device, torch.float16)
    ours, reports = compiled(lambda *tensors: projections(*tensors, turned))
    caches = [keys.clone(), values.clone()]
    for _ in range(3):
        assert_agree([ours(*given, *caches), *caches], [projections(*given, keys, values, turned), keys, values], 2e-3)
        given[1].add_(1), given[2][1].neg_(), given[4].add_(1).remainder_(PLACES)
    names = [name for name in steps(reports) if name != "indices in range"]
    assert len(names) == 3 and all(name.startswith("gemm") and " after " in name for name in names)
    assert not reports[0].left


def test_on_a_gpu_each_can_be_one_kernel():
    function = torch.func.functionalize(lambda *tensors: [projections(*tensors)])
    pieces = Rewrite(make_fx(function, tracing_mode="fake")(*arguments(1, 1, dtype=torch.bfloat16)), ()).pieces
    assert len(pieces) == 3
    for piece in pieces:
        fused = [x for x in ms.sketches(piece.workloads[0], HOPPER) if "prologue" in x.name]
        launches = [len(assert_right(sketch.sample(0), HOPPER).launches) for sketch in fused[:2]]
        assert launches == [1, 1]


def test_a_place_out_of_range_is_an_error_and_writes_nothing():
    *given, keys, values = arguments(1, 1)
    ours, _ = compiled(projections)
    for _ in range(2):
        ours(*given, keys, values)
    before = [keys.clone(), values.clone()]
    with pytest.raises(IndexError):
        ours(*given[:-1], torch.tensor([PLACES]), keys, values)
    assert_agree([keys, values], before, 0)


def test_a_repeated_norm_reads_its_input_as_it_was():
    def function(x, w, v):
        normed = F.layer_norm(x, (WIDTH,))
        first = F.linear(normed, w)
        x.index_copy_(1, torch.arange(64), first)
        return F.linear(normed, v) + x[:, :64]

    (ours, _), x, weights = compiled(function), torch.randn(2, WIDTH), torch.randn(2, 64, WIDTH)
    for own in [x.clone()] * 3:
        assert_agree([ours(own, *weights), own], [function(x, *weights), x], 1e-4)


@pytest.mark.parametrize(("rows", "is_returned"), [(1, True), (16, False)])
def test_a_norm_stays_apart_if_others_read_it_or_rows_are_many(rows, is_returned):
    def function(x, w):
        normed = F.layer_norm(x, (WIDTH,))
        return [F.linear(normed, w), *[normed] * is_returned]

    (ours, reports), inputs = compiled(function), (torch.randn(rows, WIDTH), torch.randn(64, WIDTH))
    assert_agree(ours(*inputs), function(*inputs))
    assert sorted(steps(reports)) == ["gemm", "native_layer_norm"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.linear(x[-1:], w),
        lambda x, w: F.linear(F.rms_norm(x, (WIDTH,))[-1], w),
        lambda x, w: F.linear(w[:2], x[:3]).relu(),
        lambda x, w: F.linear(w[:2], w) + x[:2, :64],
    ],
)
def test_a_few_rows_may_be_cut_from_a_dynamic_number(function):
    (ours, reports), weight = compiled(function), torch.randn(64, WIDTH)
    for rows in 5, 9:
        torch._dynamo.mark_dynamic(x := torch.randn(rows, WIDTH), 0)
        assert_agree(ours(x, weight), function(x, weight))
    assert [report.left for report in reports] == [{}]


def test_the_halves_of_one_product_meet_in_its_piece():
    def function(x, w):
        gate, up = (x @ w).chunk(2, -1)  # weights that lie the other way would make two products
        return F.silu(gate) * up

    (ours, reports), inputs = compiled(function), (torch.randn(2, WIDTH), torch.randn(WIDTH, 128))
    assert_agree(ours(*inputs), function(*inputs))
    assert steps(reports) == ["gemm silu+mul"]
