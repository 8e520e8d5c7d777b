"""Reductions along a product's rows join its piece, where a tile can do them."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import metasched as ms
from metasched.pytorch.rewrite import Rewrite
from tests.pytorch.support import assert_agree, compiled, steps
from tests.support import HOPPER, assert_right, valid_sample

pytestmark = pytest.mark.usefixtures("warm_workers")

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
ROWS, IMAGES, FILTERS = (2048, 16), (2, 8, 34, 34), (24, 8, 3, 3)
JOINED = {
    "softmax": (lambda x, w: F.linear(x, w).softmax(1), ROWS, (40, 16)),
    "norm": (lambda x, w: F.layer_norm(F.linear(x.view(4, -1, 16), w).relu(), [40]), ROWS, (40, 16)),
    "long rows": (lambda x, w: F.linear(x, w).logsumexp(1) * 2, ROWS, (600, 16)),
    "channels": (lambda x, w: F.conv2d(x, w).amin(1).tanh(), IMAGES, FILTERS),
}
APART = {
    "columns of a square": (lambda x, w: F.linear(x, w).amax(0), ROWS, (2048, 16)),
    "pixels": (lambda x, w: F.conv2d(x, w).amax(3), (4, 8, 26, 26), FILTERS),
    "long rows that are stored": (lambda x, w: F.linear(x, w).softmax(1), ROWS, (600, 16)),
    "few rows": (lambda x, w: F.linear(x, w).softmax(1), (64, 16), (40, 16)),
    "another reader": (lambda x, w: [(y := F.linear(x, w)).amax(1), y], ROWS, (40, 16)),
}


def inputs_of(shapes, device="cpu"):
    return [torch.randn(shape, device=device).half() / 2 for shape in shapes]


@DEVICES
@pytest.mark.parametrize("name", [*JOINED, *APART])
def test_what_joins(name, device, untuned):
    function, *shapes = (JOINED | APART)[name]
    fast, reports = compiled(function)
    assert_agree(fast(*(inputs := inputs_of(shapes, device))), function(*inputs), 3e-3)
    assert len(steps(reports)) == (1 if name in JOINED else 2) and not reports[0].left


@DEVICES
@pytest.mark.parametrize("name", JOINED)
def test_a_search_accepts_its_kernels(name, device):
    function, *shapes = JOINED[name]
    fast, reports = compiled(function, trials=0)
    assert_agree(fast(*(inputs := inputs_of(shapes, device))), function(*inputs), 3e-3)
    assert not reports[0].left


@pytest.mark.parametrize("name", JOINED)
def test_the_product_need_not_be_stored_and_is_else_stored_in_halves(name):
    function, *shapes = JOINED[name]
    graph = make_fx(lambda *arrays: [function(*arrays)], tracing_mode="fake")(*inputs_of(shapes))
    (piece,) = Rewrite(graph, ()).pieces
    (workload,) = (each for each in piece.workloads if not each.name.startswith("copy"))
    sketches = ms.sketches(workload, HOPPER)
    fused = valid_sample(next(each for each in sketches if "chained wgmma" in each.name), HOPPER)
    assert len(assert_right(fused, HOPPER).launches) == 1 + (name == "long rows")
    apart = valid_sample(next(each for each in sketches if each.name.startswith("wgmma")), HOPPER)
    assert [buffer.dtype.value for buffer in apart.kernels()[0].results] == ["float16"]
