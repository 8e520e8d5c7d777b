"""A product whose halves gate each other becomes two that share an epilogue."""

import pytest
import torch
from torch.nn import functional as F

from tests.pytorch.support import assert_agree, compiled, steps, with_gradients

pytestmark = pytest.mark.usefixtures("untuned")


def by_chunks(x):
    values, gates = x.chunk(2, -1)
    return values * F.gelu(gates)


def three_parts(x):
    first, second, third = x.chunk(3, -1)
    return first * second + third


def half_is_returned(x):
    values, gates = x.chunk(2, -1)
    return values * gates.relu(), gates


GATED = {"glu": F.glu, "chunks": by_chunks, "slices": lambda x: F.silu(x[..., :12]) * x[..., 12:]}
OTHERS = {
    "along rows": lambda x: F.glu(x, 0),
    "three parts": three_parts,
    "a half is returned": half_is_returned,
    "they never meet": lambda x: [half.relu() for half in x.chunk(2, -1)],
    "overlapping": lambda x: x[..., :12] * x[..., 6:18],
    "interleaved": lambda x: x[..., ::2] * x[..., 1::2],
    "one half twice": lambda x: x[..., :12] * x[..., :12].relu(),
}


def widths(reports):
    names = (kernel.workload.name for kernel, _ in reports[0].taken)
    return [word for name in names for word in name.split() if word.startswith("n=")]


@pytest.mark.parametrize(("shape", "has_bias", "dynamic"), [((4, 8), True, False), ((2, 3, 8), False, True)])
@pytest.mark.parametrize("name", [*GATED, *OTHERS])
@torch.no_grad()
def test_only_halves_that_meet_are_separated(name, shape, has_bias, dynamic):
    layer = torch.nn.Linear(8, 24, has_bias)

    def function(x):
        return (GATED | OTHERS)[name](layer(x))

    torch._dynamo.mark_dynamic(x := torch.randn(shape), [1] * dynamic)
    fast, reports = compiled(function)
    for _ in range(2):
        assert_agree(fast(x), function(x))
        layer.weight.mul_(2)
    assert {*widths(reports)} == {"n=12" if name in GATED else "n=24"} and not reports[0].left
    assert name in OTHERS or len(steps(reports)) == 1


@pytest.mark.parametrize("name", GATED)
def test_gradients_are_eagers(name):
    layer, x = torch.nn.Linear(8, 24), torch.randn(2, 3, 8)

    def function(x):
        return GATED[name](layer(x))

    found, expected = (with_gradients(each, [x], layer.parameters()) for each in (compiled(function)[0], function))
    assert_agree(found, expected)
