"""Quantised weights are decoded inside the product that reads them."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn import functional as F  # noqa: E402

import metasched as ms  # noqa: E402
from metasched.codegen import generate  # noqa: E402
from metasched.pytorch.rewrite import Rewrite  # noqa: E402
from tests.pytorch.support import assert_agree, compiled, steps  # noqa: E402
from tests.support import HOPPER, assert_planned_right, categorical, sketch_named  # noqa: E402

pytestmark = pytest.mark.usefixtures("untuned")
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
N, K, GROUP, HALF = 32, 512, 128, torch.bfloat16


def in_groups(values, scales):
    return (values.view(N, -1, GROUP) * scales[..., None]).view(N, K)


def from_words(x, words, scales):
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)
    return F.linear(x, in_groups(((words[..., None] >> shifts & 15) - 8).to(HALF), scales))


def from_bytes(x, pairs, scales):
    return F.linear(x, in_groups(torch.stack([pairs & 15, pairs >> 4], -1).to(HALF) - 8, scales))


def integers(dtype, *shape):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)


def weights_of(name):
    rows, groups = torch.rand(N, dtype=HALF), torch.rand(N, K // GROUP, dtype=HALF)
    return {
        "int8": (lambda x, w, s: F.linear(x, w.to(HALF)) * s, integers(torch.int8, N, K), rows),
        "int8pack": (torch._weight_int8pack_mm, integers(torch.int8, N, K), rows),
        "float8": (lambda x, w, s: x @ (w.to(HALF) * s), torch.randn(K, N).to(torch.float8_e4m3fn), rows),
        "words": (from_words, integers(torch.int32, N, K // 8), groups),
        "bytes": (from_bytes, integers(torch.uint8, N, K // 2), groups),
    }[name]


def workload_of(function, *inputs):
    rewrite = Rewrite(make_fx(lambda *arrays: [function(*arrays)], tracing_mode="fake")(*inputs), ())
    ((workload,),) = (piece.workloads for piece in rewrite.pieces)
    return workload


@DEVICES
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("name", ["int8", "int8pack", "float8", "words", "bytes"])
def test_one_kernel_decodes_and_multiplies(name, rows, device):
    function, *weights = weights_of(name)
    inputs = [x.to(device) for x in (torch.randn(rows, K, dtype=HALF), *weights)]
    ours, reports = compiled(lambda *tensors: function(*tensors))
    assert_agree(ours(*inputs), function(*inputs), 1e-2)
    assert len(reports[0].taken) == 1 and not reports[0].left


@pytest.mark.parametrize("name", ["words", "bytes"])
def test_nibbles_come_in_whole_vectors_and_are_decoded_in_pairs(name):
    function, *weights = weights_of(name)
    workload = workload_of(function, torch.randn(3, K, dtype=HALF), *weights)
    schedule = sketch_named(workload, HOPPER, "streamed mma").replay(categorical(0, 1, 0, 0, 2))
    kernel = assert_planned_right(schedule, HOPPER).text.partition("__global__")[2]
    assert "ms::scaled_field" in kernel and any(f"ms::load<{n}" in kernel for n in (4, 16))


def test_a_decoded_weight_that_others_read_is_stored():
    def function(x, w):
        decoded = w.to(HALF) * 2
        return F.linear(x, decoded), decoded

    ours, reports = compiled(function)
    inputs = torch.randn(2, K, dtype=HALF), integers(torch.int8, N, K)
    assert_agree(ours(*inputs), function(*inputs), 1e-2)
    assert sorted(steps(reports)) == ["_to_copy+mul", "gemm"]


def tile_packed(values, inner_tiles):
    """By the layout of the B operand of `mma.sync.m16n8k16`: a word has a lane's share of two tiles."""
    n, k = values.shape
    digits = values.reshape(n // 8, 8, -1, inner_tiles // 2, 4, 4, 2)  # the last three: eighth, lane, neighbour
    nibbles = digits.transpose(0, 2, 1, 5, 3, 6, 4).reshape(n // 8, k // 16 // inner_tiles, 32, inner_tiles // 2, 8)
    return (nibbles.astype(np.uint32) << np.arange(0, 32, 4, dtype=np.uint32)).sum(-1, dtype=np.uint32).view(np.int32)


@pytest.mark.parametrize(("inner_tiles", "group"), [(8, 128), (8, 32), (2, 64), (4, 256)])
def test_int4_in_the_tiles_of_a_gpu(inner_tiles, group):
    values, x = np.random.default_rng(0).integers(16, size=(N, K)), torch.randn(3, K, dtype=HALF)
    packed, both = torch.from_numpy(tile_packed(values, inner_tiles)), torch.rand(K // group, N, 2, dtype=HALF)
    scales, zeros = both.float().repeat_interleave(group, 0).unbind(2)
    workload = workload_of(lambda x, w, s: torch._weight_int4pack_mm(x, w, group, s), x, packed, both)
    expected = x.float() @ ((torch.from_numpy(values).T - 8) * scales + zeros).to(HALF).float()
    assert_agree(ms.build(workload, "cpu")(x, packed, both), expected.to(HALF), 2e-3)
    for name in "streamed mma", "streamed mma, half shared", "wgmma":
        assert_planned_right(schedule := sketch_named(workload, HOPPER, name).sample(0), HOPPER)
        assert "ms::scaled_field" in generate(schedule.program(), HOPPER).text.partition("__global__")[2]


@pytest.mark.gpu
@pytest.mark.parametrize("inner_tiles", [2, 4, 8])
def test_int4_as_pytorch_packs_it(inner_tiles):
    packed = torch._convert_weight_to_int4pack(integers(torch.uint8, N, K // 2).cuda(), inner_tiles)
    inputs = torch.randn(3, K).to("cuda", HALF), packed, 64, torch.rand(K // 64, N, 2).to("cuda", HALF)
    ours, reports = compiled(lambda *arguments: torch._weight_int4pack_mm(*arguments))
    assert_agree(ours(*inputs), torch._weight_int4pack_mm(*inputs), 5e-3)
    assert len(reports[0].taken) == 1 and not reports[0].left


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_shifts_by_any_count_are_eagers(dtype):
    def function(x, counts):
        return x >> counts, x << counts, x >> 3, x << 5, x >> 70, 5 << counts

    inputs = integers(dtype, 7, 1), torch.arange(-3, 70).to(dtype)
    ours, reports = compiled(function)
    assert all(map(torch.equal, ours(*inputs), function(*inputs))) and not reports[0].left
